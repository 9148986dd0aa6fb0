"""What each column contributes to the inputs. Only training rows set a scale or a category."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.data.encoder import Categories, Number
from fewsync.data.tables.labels import read_labels
from fewsync.data.tables.numbers import all_whole, are_padded, unit_of, varies
from fewsync.data.tables.table import Column, Floats, Mask, listing, matches

MAX_CATEGORIES = 100
# Fewer distinct values than this do not show that a column is an identifier.
_MANY = 20

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|index|unnamed: \d+)|.*[a-z](Id|ID)")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = rf"\d+[-/.]\d\d?[-/.]\d+|\d+[-/. ]+{_MONTH}[-/., ]+\d+|{_MONTH}\.? \d\d?,? \d{{4}}"
_DATE = rf"(?i)({_DAY})([ T,]+\d.*)?|\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?"


@dataclass(frozen=True)
class Feature:
    """A scaled number, then indicators. A column that is left out has neither."""

    kind: str
    detail: str = ""
    encoding: Number | Categories | None = None
    number: NDArray[np.float32] | None = None
    slot: NDArray[np.int8] | None = None
    """For each row, the indicator that is set, or -1."""
    remark: str = ""

    @property
    def width(self) -> int:
        return self.encoding.width if self.encoding else 0


def unusable(column: Column) -> Feature | None:
    """The reason to leave out a column that is neither numbers nor categories."""
    if pa.types.is_temporal(column.cells.type):
        return Feature("left out (dates or times)")
    if not (column.is_text or column.is_numeric):
        return Feature("left out (neither numbers nor text)")
    filled = column.cells.drop_null()
    if not len(filled):
        return Feature("left out (empty)")
    if column.is_text and not column.categorical and matches(filled, _DATE).mean() > 0.5:
        return Feature("left out (dates or times)")
    return None


def is_named_as_id(column: Column) -> bool:
    return bool(_ID_NAME.fullmatch(column.name))


def are_row_numbers(values: Floats, column: Column, whole: Column) -> bool:
    """In each file. `whole` has the rows without a target too, which leave gaps in the numbers."""
    if whole.files is None or column.files is None:
        return _numbers_the_rows(values, len(whole.places))
    sizes = np.bincount(whole.files)
    return _numbers_the_rows(values, len(whole.places)) or all(
        _numbers_the_rows(values[span], sizes[column.files[span.start]]) for span in column.spans()
    )


def from_numbers(column: Column, values: Floats, train: Mask) -> Feature:
    empty = np.isnan(values)
    known = values[train & ~empty]
    informative, marked = varies(known), 0 < known.size < train.sum()
    if not (informative or marked):
        return Feature("left out (constant)")
    mean, deviation = float(known.mean()), float(known.std()) if informative else 0.0
    detail = f", mean {mean:.4g}, deviation {deviation:.4g}" if informative else ""
    if empty.any():
        detail += f"; {empty.sum():,} empty, filled{' and marked' if marked else ''}"
    encoding = Number(column.name, mean, deviation, bool(marked), unit_of(column))
    return replace(of_number(encoding, values), detail=detail)


def of_number(encoding: Number, values: Floats) -> Feature:
    number = encoding.scaled(values) if encoding.deviation else None
    marker = np.isnan(values).astype(np.int8) - 1 if encoding.marked else None
    return Feature("number", "", encoding, number, marker)


def _numbers_the_rows(values: Floats, table_rows: int) -> bool:
    enough = len(values) >= max(_MANY, table_rows / 2)
    dense = enough and np.ptp(values) < table_rows and all_whole(values)
    return bool(dense and len(np.unique(values)) == len(values))


def from_categories(column: Column, train: Mask) -> Feature:
    feature = _from_categories(column, train)
    if column.is_text and not column.categorical and are_padded(column.cells.unique()):
        guess = "; guessed to be codes, so remove the leading zeros if they are quantities"
        return replace(feature, remark=feature.remark + guess)
    return feature


def _from_categories(column: Column, train: Mask) -> Feature:
    known = column.cells.filter(train).drop_null()
    distinct = len(known.unique())
    # Each site may count its patients from 1.
    within_files = sum(pc.count_distinct(column.cells[span]).as_py() for span in column.spans())
    never_repeats = 1 < distinct == len(known) or (
        distinct > _MANY and within_files == column.filled.sum()
    )
    seldom_repeats = distinct > max(_MANY, len(known) / 2)
    if not column.categorical and (never_repeats or seldom_repeats):
        return Feature("left out (identifiers or free text)")
    names, codes, remark = read_labels(column)
    counts = np.bincount(codes[train], minlength=len(names) + 1)
    seen = np.count_nonzero(counts)
    if seen < 2:
        return Feature("left out (constant)")
    kept = np.sort(np.argsort(-counts, kind="stable")[: min(seen, MAX_CATEGORIES)])
    slot_of = np.full(len(counts), -1, dtype=np.int8)
    slot_of[kept] = np.arange(len(kept))
    slot = slot_of[codes]

    detail = " " + listing([names[code] for code in kept if code < len(names)])
    if column.cells.null_count:
        detail += f"; {column.cells.null_count:,} empty"
    if others := np.count_nonzero(slot < 0):
        detail += f"; {others:,} rare or unseen in training, as zeros"
    labels = tuple(names[code] if code < len(names) else None for code in kept)
    return Feature("categories", detail, Categories(column.name, labels), slot=slot, remark=remark)


def assemble(features: Sequence[Feature], rows: Mask) -> Tensor:
    inputs = np.zeros((rows.sum(), sum(feature.width for feature in features)), dtype=np.float32)
    at = 0
    for feature in features:
        if feature.number is not None:
            inputs[:, at] = feature.number[rows]
        if feature.slot is not None:
            slot = feature.slot[rows].astype(np.intp)
            inputs[slot >= 0, at + (feature.number is not None) + slot[slot >= 0]] = 1
        at += feature.width
    return torch.from_numpy(inputs)
