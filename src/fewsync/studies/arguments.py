"""Checks a study's arguments against their annotations, in the same way as settings."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

from fewsync.core.errors import InputError
from fewsync.core.settings import Range, checked

P = ParamSpec("P")
T = TypeVar("T")

Runs = Annotated[int, Range(10, 10**9, "[]")]
Steps = Annotated[int, Range(1, 10**6, "[]")]

_MAX_LIST_LENGTH = 32


def checks_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function so that each argument is checked against its annotation.

    A `Sequence` argument reaches the function as a sorted tuple without duplicates.
    """
    signature = inspect.signature(function)
    annotations = get_type_hints(function, include_extras=True)

    @wraps(function)
    def checking(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            check = _checked_list if get_origin(annotations[name]) is Sequence else checked
            bound.arguments[name] = check(name, value, annotations[name])
        return function(*bound.args, **bound.kwargs)

    return checking


def _checked_list(name: str, given: Any, annotation: Any) -> tuple[Any, ...]:
    values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    distinct = set()
    for value in values:
        distinct.add(checked(name, value, get_args(annotation)[0]))
        if len(distinct) > _MAX_LIST_LENGTH:
            raise InputError(f"{name} takes at most {_MAX_LIST_LENGTH} values.")
    if not distinct:
        raise InputError(f"{name} needs at least one value.")
    return tuple(sorted(distinct))


def check_size(product: str, size: float, most: float) -> None:
    """Raises an error for a study that would take hours, or more memory than a laptop has.

    `product` tells the user which settings were multiplied to give `size`.
    """
    if size > most:
        raise InputError(f"Too large a study: {product} is {size:,.0f}. The most is {most:,.0f}.")
