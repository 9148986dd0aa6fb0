"""Each setting is declared once, as a dataclass field with its type, default and `Help`.

The signatures and docstrings of `simulate` and `compare`, the command's flags, the keys of a TOML
file and `fewsync list` are all made from those declarations.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from difflib import get_close_matches
from functools import cache, reduce, wraps
from operator import or_
from types import UnionType
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar, Union, cast, get_args, get_origin

from fewsync.core.errors import InputError, unknown_name
from fewsync.core.settings import Settings, annotations_of

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")
Declared = TypeVar("Declared", bound=Settings)


@dataclass(frozen=True)
class Help:
    """What users are told of a setting, and where they may give it.

    Attributes:
        text: Whole sentences that describe the setting.
        flag: Give this to make a flag for the setting, such as `--clients-per-round`. It is not the
            flag's name, but the placeholder for its value in the help, such as "N" or "PATH". Give
            "" for a setting that is true or false. `--set` reaches a setting that has no flag.
        free_on_resume: Whether the setting may change when a run resumes, because it affects the
            result by rounding at most.
        per_method: Whether the methods of one comparison may differ in the setting.
    """

    text: str
    flag: str | None = None
    free_on_resume: bool = False
    per_method: bool = False


class Declaration(NamedTuple):
    """One setting's plain type, default and help. A required setting's default is `MISSING`."""

    type: Any
    default: Any
    help: Help


@cache
def declarations(cls: type) -> dict[str, Declaration]:
    """Returns the dataclass's fields that have `Help`, by name."""
    found: dict[str, Declaration] = {}
    for field in fields(cls):
        kind, *notes = get_args(annotations_of(cls)[field.name]) or [None]
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if help := next((note for note in notes if isinstance(note, Help)), None):
            found[field.name] = Declaration(_plain(kind), default, help)
    return found


def _plain(kind: Any) -> Any:
    """Returns a type without its annotations, such as ``int | None`` for ``Count | None``."""
    if get_origin(kind) is Annotated:
        return _plain(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return reduce(or_, map(_plain, get_args(kind)))
    return kind


def built(cls: type[Declared], values: Mapping[str, Any]) -> Declared:
    """Builds `cls` from the `values` of a file or of flags, in which None means the default."""
    known = {field.name for field in fields(cls)}
    for name in values.keys() - known:
        raise unknown_name("setting", name, known)
    return cls(**{name: value for name, value in values.items() if value is not None})


def documented_arguments(thing: object) -> dict[str, str]:
    """Returns the description of each argument in the Args section of `thing`'s docstring."""
    # An entry is indented by four spaces, and its further lines by eight.
    section = (inspect.getdoc(thing) or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section, re.M)
    return {name: " ".join(words.split()) for name, words in entries}


def text(name: str, value: Any) -> str | None:
    """Parses a setting that is text. A whole number is text too, such as a column called 2024."""
    if value is not None and type(value) not in (str, int):
        raise InputError(f"{name} must be text, not {value!r}.")
    return None if value is None else str(value)


def declared_by(
    cls: Callable[Parameters, object],
) -> Callable[[Callable[[dict[str, Any]], Returned]], Callable[Parameters, Returned]]:
    """Gives a function the dataclass's fields as its arguments, for editors and at run time.

    The function itself receives a dict of only the arguments that its caller gave. Their help
    becomes the Args section of its docstring.
    """
    settings = declarations(cast(type, cls))
    parameters = inspect.signature(cls).parameters.values()
    signature = inspect.Signature([p.replace(annotation=settings[p.name].type) for p in parameters])
    entries = (f"{name}: {settings[name].help.text}" for name in signature.parameters)
    section = "Args:\n" + "\n".join(
        textwrap.fill(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for entry in entries
    )

    def decorate(function: Callable[[dict[str, Any]], Returned]) -> Callable[Parameters, Returned]:
        @wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
            for name in kwargs.keys() - signature.parameters.keys():
                if get_close_matches(name, signature.parameters, cutoff=0.75):
                    raise unknown_name("argument", name, signature.parameters)
                raise InputError(
                    f"{function.__name__} has no argument {name!r}. A hyperparameter belongs to "
                    "the algorithm, as in fewsync.FedAvg(lr=0.1). For the arguments, see "
                    f"help(fewsync.{function.__name__})."
                )
            return function(dict(signature.bind(*args, **kwargs).arguments))

        returned = function.__annotations__["return"]
        vars(call)["__signature__"] = signature.replace(return_annotation=returned)
        described = inspect.getdoc(function) or ""
        call.__doc__ = re.sub("^(?=Returns:)", lambda _: f"{section}\n\n", described, flags=re.M)
        return call

    return decorate
