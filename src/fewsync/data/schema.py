"""Reads and writes schemas. A schema is an `Encoder` in TOML, which users can edit and share."""

import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fewsync.core.errors import InputError
from fewsync.data.encoder import (
    MAX_CLASSES,
    Arrays,
    Categories,
    Characters,
    Columns,
    Encoder,
    Label,
    Quantity,
    check_features,
)
from fewsync.data.files import existing, read_plain, reading
from fewsync.data.spellings import clean_name, label_key, label_name, names_of

_PREFACE = """\
# How fewsync turns examples into numbers. Read it, and edit what is wrong.
# A number x becomes (x - mean) / scale. Each category gets a feature, and "" is an empty cell.
# A private run publishes all of this, so it must not come from the private data.
"""
_Positive = Annotated[float, Field(gt=0)]
_Count = Annotated[int, Field(gt=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Number(_Section):
    kind: Literal["number"]
    mean: float
    scale: float = Field(ge=0)
    unit: str = ""
    mark_empty: bool = False


class _Categories(_Section):
    kind: Literal["categories"]
    categories: list[Label] = Field(min_length=1)
    aliases: dict[str, Label] = {}
    partial: bool = False


class _NumberTarget(_Section):
    kind: Literal["number"]
    name: str = ""
    mean: float
    scale: _Positive
    unit: str = ""


class _ClassTarget(_Section):
    kind: Literal["classes"]
    name: str = ""
    classes: list[Label] = Field(min_length=2, max_length=MAX_CLASSES)
    aliases: dict[str, Label] = {}
    partial: bool = False


class _Arrays(_Section):
    shape: list[_Count] = Field(min_length=1)
    mean: float | list[float]
    scale: _Positive | list[_Positive]
    brightest: Annotated[int, Field(ge=0, le=255)] | None = None
    first_index: Literal[0, 1] | None = None


class _Text(_Section):
    window: _Count


class _Schema(_Section):
    decimal_mark: Literal[".", ",", ""] = ""
    unnamed_columns: int = Field(0, ge=0)
    target: Annotated[_NumberTarget | _ClassTarget, Field(discriminator="kind")]
    columns: dict[str, Annotated[_Number | _Categories, Field(discriminator="kind")]] = {}
    arrays: _Arrays | None = None
    text: _Text | None = None


def read_schema(path: str | os.PathLike[str]) -> Encoder:
    """Returns the encoder that the schema file at `path` describes."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"schema must be the path of a TOML file, not {type(path).__name__}.")
    file = existing(path)
    with reading(file):
        try:
            schema = _Schema.model_validate(tomllib.loads(read_plain(file).decode("utf-8-sig")))
        except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
            raise InputError(f"it is not TOML in UTF-8 ({error})") from None
        except ValidationError as error:
            raise InputError("; ".join(map(_problem, error.errors()[:3]))) from None
        target = _target(schema.target)
        inputs = _inputs(schema, target)
        check_features(math.prod(inputs.shape))
        return Encoder(inputs, target)


def schema_text(encoder: Encoder, left_out: Mapping[str, str], preface: str = _PREFACE) -> str:
    """Returns the text of a schema file for `encoder`.

    `left_out` maps each unused column to the reason, which is written as a comment.
    """
    inputs, target = encoder.inputs, encoder.target
    values: dict[str, Any] = {"target": {"name": target.name or None, **_entry(target, "classes")}}
    if isinstance(inputs, Columns):
        values["decimal_mark"] = inputs.decimal_mark or None
        values["unnamed_columns"] = inputs.unnamed or None
        values["columns"] = {each.name: _entry(each, "categories") for each in inputs.columns}
    elif isinstance(inputs, Arrays):
        values["arrays"] = {
            "shape": inputs.shape,
            "brightest": inputs.brightest,
            "first_index": inputs.first_index,
            "mean": inputs.mean,
            "scale": inputs.deviation,
        }
    else:
        values["text"] = {"window": inputs.shape[0]}
    unused = "".join(
        f"# The column {name!r} is left out: {why}.\n" for name, why in left_out.items()
    )
    return f"{preface}{unused}\n{tomli_w.dumps(_without_none(values))}"


def _entry(encoding: Quantity | Categories, plural: str) -> dict[str, Any]:
    if isinstance(encoding, Categories):
        labels = ["" if each is None else each for each in encoding.labels]
        aliases, partial = dict(encoding.aliases) or None, encoding.partial or None
        return {"kind": plural, plural: labels, "partial": partial, "aliases": aliases}
    return {
        "kind": "number",
        "mean": encoding.mean,
        "scale": encoding.deviation,
        "unit": encoding.unit or None,
        "mark_empty": encoding.marked or None,
    }


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_none(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None
    }


def _problem(error: Mapping[str, Any]) -> str:
    """Rewords a pydantic error, so that it names the key as the schema file has it."""
    location = list(map(str, error["loc"]))
    # Pydantic puts the kind of a section, and the types of a union, among the keys.
    kind_at = {"target": 1, "columns": 2}.get(location[0], 2)
    place = ".".join(location[:kind_at] + location[kind_at + 1 : kind_at + 2])
    said = {
        "missing": "is missing",
        "extra_forbidden": "is not a key of a schema",
        "union_tag_not_found": "needs a kind",
        "union_tag_invalid": f"must be of the kinds {error.get('ctx', {}).get('expected_tags')}",
    }
    return f"{place} {said.get(error['type'], error['msg'].removeprefix('Input '))}"


def _target(section: _NumberTarget | _ClassTarget) -> Quantity | Categories:
    if isinstance(section, _ClassTarget):
        labels = _distinct(section.classes, "the target")
        classes = Categories(section.name, labels, partial=section.partial)
        return _with_aliases(classes, section.aliases, "the target")
    return Quantity(section.name, section.mean, section.scale, unit=section.unit)


def _inputs(schema: _Schema, target: Quantity | Categories) -> Columns | Arrays | Characters:
    if sum(map(bool, (schema.columns, schema.arrays, schema.text))) != 1:
        raise InputError("it needs exactly one of [columns.NAME] sections, [arrays] and [text]")
    if schema.text:
        symbols = target.labels if isinstance(target, Categories) else (None,)
        if not all(isinstance(symbol, str) and len(symbol) == 1 for symbol in symbols):
            raise InputError("the classes of text must be single characters")
        return Characters((schema.text.window,))
    if arrays := schema.arrays:
        count = arrays.shape[0] if len(arrays.shape) == 3 else math.prod(arrays.shape)
        check_features(count)
        mean, scale = (
            x if isinstance(x, list) else [x] * count for x in (arrays.mean, arrays.scale)
        )
        shape = tuple(arrays.shape)
        return Arrays(shape, tuple(mean), tuple(scale), arrays.brightest, arrays.first_index)
    columns = tuple(_column(clean_name(name), each) for name, each in schema.columns.items())
    _distinct([column.name for column in columns], "[columns]")
    return Columns(columns, schema.unnamed_columns, schema.decimal_mark)


def _column(name: str, section: _Number | _Categories) -> Quantity | Categories:
    if isinstance(section, _Categories):
        labels = _distinct(section.categories, f"the column {name!r}")
        with_empty = tuple(None if label == "" else label for label in labels)
        known = Categories(name, with_empty, partial=section.partial)
        return _with_aliases(known, section.aliases, f"the column {name!r}")
    if not (section.scale or section.mark_empty):
        raise InputError(f"the scale of the column {name!r} must be above 0")
    return Quantity(name, section.mean, section.scale, section.mark_empty, section.unit)


def _with_aliases(known: Categories, given: Mapping[str, Label], owner: str) -> Categories:
    aliases = tuple((clean_name(alias), label_name(label)) for alias, label in given.items())
    names = names_of(known)
    meanings = {label_key(name): name for name in names}
    for alias, name in aliases:
        if name != alias and name not in names:
            raise InputError(
                f"{owner} has {alias!r} as an alias of {name!r}, which it does not list"
            )
        if (other := meanings.setdefault(label_key(alias), name)) != name:
            raise InputError(f"{owner} reads {alias!r} both as {other!r} and as {name!r}")
    return replace(known, aliases=aliases)


def _distinct(labels: list[Label], owner: str) -> tuple[Label, ...]:
    seen = set()
    for name in map(label_name, labels):
        if name in seen:
            raise InputError(f"{owner} lists {name!r} twice")
        seen.add(name)
    return tuple(labels)
