"""Frozen settings that check themselves against their annotations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin, get_type_hints

from fewsync.core.errors import InputError, unknown_name


@dataclass(frozen=True)
class Range:
    """An interval, with its brackets written as in mathematics: ``Range(0, 1, "[)")``."""

    low: float
    high: float = math.inf
    brackets: str = "[)"

    def __contains__(self, value: float) -> bool:
        above = value >= self.low if self.brackets[0] == "[" else value > self.low
        below = value <= self.high if self.brackets[1] == "]" else value < self.high
        return above and below

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"in {self.brackets[0]}{self.low}, {self.high}{self.brackets[1]}"
        return f"{'at least' if self.brackets[0] == '[' else 'above'} {self.low}"


@dataclass(frozen=True)
class Parsed:
    """Converts a value as users write it into one standard form, as ``parse(name, value)``."""

    parse: Callable[[str, Any], Any]


Positive = Annotated[float, Range(0, brackets="()")]
NonNegative = Annotated[float, Range(0)]
Decay = Annotated[float, Range(0, 1, "[)")]
Fraction = Annotated[float, Range(0, 1, "[]")]
Count = Annotated[int, Range(1)]
Seed = Annotated[int, Range(0, 2**63)]
EngineName: TypeAlias = Literal["auto", "loop", "tuned", "batched", "compiled"]
Compression: TypeAlias = Literal["bf16", "int8"]

_SCALARS: dict[type, tuple[type, str]] = {
    float: (Real, "a number"),
    int: (Integral, "a whole number"),
    bool: (bool, "true or false"),
}


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value` as the plain type that `annotation` names, or raises `InputError`.

    Numbers, booleans, literals, their optional forms, and a choice of a number or some words are
    checked. Any other value is returned as it is.
    """
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        options = [option for option in arguments if option is not NoneType]
        if value is None and NoneType in arguments:
            return value
        if len(options) == 2 and get_origin(options[1]) is Literal and options[0] is not str:
            return checked(name, value, options[isinstance(value, str)])
        return value if options[1:] else checked(name, value, options[0])
    if origin is Literal and value not in arguments:
        raise unknown_name(name, str(value), arguments)
    if origin is Annotated:
        value = checked(name, value, arguments[0])
        for note in arguments[1:]:
            if isinstance(note, Parsed):
                value = note.parse(name, value)
            elif isinstance(note, Range) and value not in note:
                raise InputError(f"{name} must be {note}, not {value}.")
    if annotation in _SCALARS:
        kind, description = _SCALARS[annotation]
        if not isinstance(value, kind) or isinstance(value, bool) != (annotation is bool):
            is_list = isinstance(value, str) and "," in value
            hint = " Write decimals with a point, and values to search in brackets." * is_list
            raise InputError(f"{name} must be {description}, not {value!r}.{hint}")
        return annotation(value)
    return value


@cache
def annotations_of(cls: type) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A frozen dataclass whose fields are checked when it is made."""

    def __post_init__(self) -> None:
        cls: type = type(self)
        for field in fields(self):
            value = checked(field.name, getattr(self, field.name), annotations_of(cls)[field.name])
            object.__setattr__(self, field.name, value)


def settings_of(name: str, value: Any) -> dict[str, Any]:
    """Describes a value, such as an algorithm, as flat JSON with keys like ``algorithm.lr``."""
    if not is_dataclass(value):
        plain = value is None or isinstance(value, bool | int | float | str)
        return {name: value if plain else type(value).__name__}
    described = {name: type(value).__name__}
    for field in fields(value):
        described |= settings_of(f"{name}.{field.name}", getattr(value, field.name))
    return described


def check_same(saved: Mapping[str, Any], now: Mapping[str, Any], place: object) -> None:
    """Refuses to resume the work in `place` if a `saved` setting has another value `now`.

    Only the saved settings are compared. Work that was saved before a setting existed therefore
    resumes with any value of that setting.
    """
    for name, value in saved.items():
        if now.get(name) != value:
            shown = (
                "" if name.startswith("the ") else f" (it was {value}, and is now {now.get(name)})"
            )
            raise InputError(f"Cannot resume {place}: {name} changed since the run began{shown}.")
