"""Rows that a model has not seen, encoded as its training rows were."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.encoder import Categories, Columns, Number
from fewsync.data.tables import features
from fewsync.data.tables.features import Feature
from fewsync.data.tables.labels import label_key, read_labels
from fewsync.data.tables.limits import check_limit
from fewsync.data.tables.numbers import NumberReader, unit_of
from fewsync.data.tables.selection import doubting
from fewsync.data.tables.sources import Opening, open_table
from fewsync.data.tables.table import MAYBE_EMPTY, Column, Mask, Table, counted, fold, listing

# In deviations from the training mean. Most of a column that is further out is in another unit.
FAR = 10

logger = logging.getLogger("fewsync")


def read_new_rows(
    source: Path | pd.DataFrame, known: Columns, target: str, how: Opening
) -> tuple[Tensor, "pd.Index[int]"]:
    """The inputs, and the line or row that each is on."""
    how.check_applies([source])
    names = tuple(column.name for column in known.columns)
    categories = {
        label_key(str(label))
        for column in known.columns
        for label in (column.labels if isinstance(column, Categories) else ())
    }
    table = open_table(source, replace(how, target=names[0], categories=frozenset(categories)))
    if not how.header and known.unnamed:
        table = _renumbered(table, known.unnamed, target)
    with doubting(table):
        encoded = encode_columns(table.columns, known, NumberReader(table))
    remarks = [f"{name}{feature.remark}" for name, feature in encoded.items() if feature.remark]
    for note in (*(table.notes if how.header else table.notes[1:]), *remarks):
        logger.warning(note)
    first = table.columns[0]
    if not len(first.places):
        raise InputError("The table has no rows.")
    check_limit(len(first.places) * known.shape[0], "encoded values (rows × features)")
    inputs = features.assemble(list(encoded.values()), np.ones(len(first.places), np.bool_))
    return inputs, pd.Index(first.places, name=first.units[0])


def encode_columns(
    columns: Iterable[Column], known: Columns, reader: NumberReader
) -> dict[str, Feature]:
    found = _find(list(columns), [column.name for column in known.columns])
    encoded = {}
    for column, was in zip(found, known.columns, strict=True):
        if not column.filled.any():  # Of whatever type.
            column = replace(column, cells=pa.nulls(len(column.places), pa.large_string()))
        elif not (column.is_text or column.is_numeric):
            raise InputError(f"Column {column.name!r} must hold numbers or text.")
        encoded[was.name] = (
            _number(column, was, reader) if isinstance(was, Number) else _categories(column, was)
        )
    return encoded


def _renumbered(table: Table, width: int, target: str) -> Table:
    """Without a header only its place names a column, so the target's must be counted."""
    names = [f"c{number}" for number in range(1, width + 1)]
    if len(table.columns) == width - 1:
        names.remove(target)
    elif len(table.columns) != width:
        raise InputError(
            f"With no header, the rows need the {width} columns that the training rows had, or "
            f"all of those but the target. These have {len(table.columns)}."
        )
    named = zip(table.columns, names, strict=True)
    return replace(table, columns=[replace(column, name=name) for column, name in named])


def _find(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """By name, or else by a name that differs only in case and is not another column's."""
    matching: dict[str, list[Column]] = {name: [] for name in names}
    spare: dict[str, list[Column]] = {}
    for column in columns:
        own = matching.get(column.name)
        (spare.setdefault(fold(column.name), []) if own is None else own).append(column)
    matching = {name: own or spare.pop(fold(name), []) for name, own in matching.items()}
    if missing := [name for name, own in matching.items() if not own]:
        others = [own[0].name for own in spare.values() if own[0].name]
        raise InputError(
            f"The table lacks {counted(len(missing), 'column')} that the model needs: "
            f"{listing(missing, 20)}." + f" It has no use for {listing(others)}." * bool(others)
        )
    if twice := [name for name, own in matching.items() if len(own) > 1]:
        raise InputError(f"Several columns are named {twice[0]!r}. Rename or delete all but one.")
    return [own[0] for own in matching.values()]


def _number(column: Column, was: Number, reader: NumberReader) -> Feature:
    values = reader.read(column, required=True)
    assert values is not None
    empty, unit = np.isnan(values), unit_of(column)
    if unit and was.unit and unit != was.unit:
        raise column.error(~empty, f"is in {unit}, but the training rows were in {was.unit}")
    feature = features.of_number(was, values)
    remark = ""
    if empty.any() and not was.marked:
        remark += _remark(column, empty, "empty, which no training row was, and takes the mean")
    if not empty.all() and feature.number is not None:
        if (unit == "%") != (was.unit == "%"):
            remark += ": only the training rows, or only these, have a % sign; 12% is read as 12."
        elif np.median(np.abs(feature.number[~empty])) > FAR:
            remark += f": far from the training mean of {was.mean:.4g}; is the unit the same?"
    return replace(feature, remark=remark)


def _categories(column: Column, was: Categories) -> Feature:
    names, codes, _ = read_labels(column)
    slots = {label_key(str(label)): at for at, label in enumerate(was.labels) if label is not None}
    gaps = [at for at, label in enumerate(was.labels) if _is_gap(label)]

    def slot_of(name: str | None) -> int:
        if name is None and None in was.labels:
            return was.labels.index(None)
        if name is not None and label_key(name) in slots:
            return slots[label_key(name)]
        # pandas reads "NA" as empty and the code 007 as 7, and writes 7.0 in a column with gaps.
        if name is None or _is_gap(name):
            alike = gaps
        else:
            bare = _bare(name, column.is_numeric)
            alike = [at for key, at in slots.items() if _bare(key, column.is_numeric) == bare]
        return alike[0] if len(alike) == 1 else -1

    slot = np.array([slot_of(name) for name in (*names, None)], np.int8)[codes]
    unseen = slot < 0
    said = "none of the training categories, and counts as zeros"
    remark = _remark(column, unseen, said) if unseen.any() else ""
    return Feature("categories", encoding=was, slot=slot, remark=remark)


def _is_gap(label: object) -> bool:
    return label is None or str(label).lower() in MAYBE_EMPTY


def _bare(code: str, unpadded: bool) -> str:
    whole = code.removesuffix(".0")
    return whole.lstrip("0") if unpadded and whole.isdecimal() else whole


def _remark(column: Column, rows: Mask, said: str) -> str:
    more = f"; so for {counted(int(rows.sum()) - 1, 'more row')}" if rows.sum() > 1 else ""
    return f", {column.first(rows)}: {column.quote(rows)} is {said}{more}."
