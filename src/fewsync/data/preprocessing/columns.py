"""Turns a table's columns into features, by fitting an encoding or by applying a known one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.encoder import FAR, Categories, Columns, Quantity
from fewsync.data.notes import counted, listing
from fewsync.data.raw import Cells, Labels, maybe_rounded
from fewsync.data.spellings import MAYBE_EMPTY, fold, label_key, match, names_of
from fewsync.data.splits import Indices, Mask
from fewsync.data.tables.labels import aliases_for, read_labels
from fewsync.data.tables.numbers import NumberReader, are_padded
from fewsync.data.tables.table import Column, Floats, check_limit, matches

Use = Literal["training", "site", "prediction"]
"""What a table is read for. Only a table for "training" holds the rows of all the clients."""

MAX_CATEGORIES = 100
_MAX_NOTES = 40
# Fewer distinct values than this do not show that a column is an identifier.
MANY = 20
# A table with fewer rows than this may hold only unknown categories by chance. Half as many rows
# are enough if they hold two or more different values.
_MANY_UNKNOWN = 10

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|index|unnamed: \d+)|.*[a-z](Id|ID)")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = rf"\d+[-/.]\d\d?[-/.]\d+|\d+[-/. ]+{_MONTH}[-/., ]+\d+|{_MONTH}\.? \d\d?,? \d{{4}}"
_DATE = rf"(?i)({_DAY})([ T,]+\d.*)?|\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?"


@dataclass(frozen=True)
class Feature:
    """One encoded column: a scaled number, one-hot indicators, or a number and then an indicator.

    A column that is left out has neither.
    """

    kind: str
    detail: str = ""
    encoding: Quantity | Categories | None = None
    number: NDArray[np.float32] | None = None
    slot: NDArray[np.signedinteger] | None = None
    """For each row, the index of the indicator that is 1, or -1 if none is."""
    remark: str = ""
    why_left_out: str = ""
    ends_in_sum: dict[int, bool] = field(default_factory=dict)
    """For each file whose last cell is a number, whether that number is the sum of the rest."""

    @property
    def width(self) -> int:
        return self.encoding.width if self.encoding else 0


def fit_columns(cells: Cells, train: Mask, listed: Mask) -> dict[str, Feature]:
    """Decides whether each column holds numbers or categories or is left out, and encodes it.

    Scales come from the `train` rows, and the lists of categories come from the `listed` rows.
    """
    features, width = {}, 0
    for whole in cells.columns:
        column = whole.take(cells.rows)
        if reason := why_unusable(column):
            feature = _left_out(reason)
        elif (numbers := quantities(column, cells.reader)) is None:
            feature = _noting_codes(column, fit_categories(column, listed))
        else:
            unit = cells.reader.units.get(column.name, "")
            if not unit and _are_row_numbers(numbers, column, whole):
                feature = _left_out("row numbers")
            else:
                feature = _fit_number(column, numbers, unit, train, listed)
            feature = replace(feature, ends_in_sum=_ends_in_sums(column, numbers))
        features[column.name] = feature
        width += feature.width
        check_limit(width * len(train), "encoded values (rows × features)")
    return features


def check_no_totals(cells: Cells, features: dict[str, Feature], targets: Floats | None) -> None:
    """Raises an error if a file's last row is the sum of the other rows in most numeric columns."""
    if not cells.columns:
        return
    column = cells.columns[0].take(cells.rows)
    sums = [feature.ends_in_sum for feature in features.values()]
    sums += [] if targets is None else [_ends_in_sums(column, targets)]
    for file, span in enumerate(column.spans()):
        found = [each[file] for each in sums if file in each]
        if 2 * sum(found) > len(found):
            last = column.place(span.stop - 1)
            raise InputError(f"The numbers in {last} are the totals of those above. Delete it.")


def encode_columns(
    columns: Sequence[Column], known: Columns, reader: NumberReader, *, use: Use = "training"
) -> dict[str, Feature]:
    """Encodes the columns with the `known` encoding, and adds a remark wherever they do not fit."""
    found = _find(columns, [column.name for column in known.columns])
    encoded = {}
    for column, was in zip(found, known.columns, strict=True):
        if not column.filled.any():  # Of whatever type.
            column = replace(column, cells=pa.nulls(len(column.places), pa.large_string()))
        elif not (column.is_text or column.is_numeric):
            raise InputError(f"Column {column.name!r} must hold numbers or text.")
        encoded[was.name] = (
            _as_number(column, was, reader)
            if isinstance(was, Quantity)
            else _as_categories(column, was, use)
        )
    return encoded


def stack(features: dict[str, Feature], rows: Indices) -> Tensor:
    """Returns the given rows of all the features as one float32 matrix."""
    inputs = np.zeros((len(rows), sum(f.width for f in features.values())), dtype=np.float32)
    at = 0
    for feature in features.values():
        if feature.number is not None:
            inputs[:, at] = feature.number[rows]
        if feature.slot is not None:
            slot = feature.slot[rows].astype(np.intp)
            inputs[slot >= 0, at + (feature.number is not None) + slot[slot >= 0]] = 1
        at += feature.width
    return torch.from_numpy(inputs)


def describe(features: dict[str, Feature]) -> list[str]:
    """Returns a note for each column or, if the table is wide, for each kind of column."""
    lines = {name: f"{name}: {f.kind}{f.detail}{f.remark}" for name, f in features.items()}
    if len(lines) <= _MAX_NOTES:
        return list(lines.values())
    kinds = defaultdict(list)
    for name, feature in features.items():
        kinds[feature.kind].append(name)
    remarks = [lines[name] for name, feature in features.items() if feature.remark]
    return [f"{listing(names)}: {kind}" for kind, names in kinds.items()] + remarks[:_MAX_NOTES]


def warnings(features: dict[str, Feature], are_known: bool) -> tuple[str, ...]:
    """Returns warnings about columns that did not fit a known encoding.

    If the encoding was fitted instead, the warnings are about columns left out on a guess.
    """
    if are_known:
        return tuple(f"{name}{f.remark}" for name, f in features.items() if f.remark)
    return tuple(
        f"The column {name!r} is left out: {f.why_left_out}. Ignore it, or state it in a schema."
        for name, f in features.items()
        if f.why_left_out not in ("", "constant", "empty") and not _ID_NAME.fullmatch(name)
    )[:_MAX_NOTES]


def _left_out(reason: str) -> Feature:
    return Feature(f"left out ({reason})", why_left_out=reason)


def why_unusable(column: Column) -> str | None:
    if pa.types.is_temporal(column.cells.type):
        return "dates or times"
    if not (column.is_text or column.is_numeric):
        return "neither numbers nor text"
    if not len(filled := column.cells.drop_null()):
        return "empty"
    are_dates = column.is_text and not column.categorical and matches(filled, _DATE).mean() > 0.5
    return "dates or times" if are_dates else None


def quantities(column: Column, reader: NumberReader) -> Floats | None:
    """Returns the column's numbers, or None if it holds names or identifiers."""
    if _ID_NAME.fullmatch(column.name) or (numbers := reader.read(column)) is None:
        return None
    long = maybe_rounded(numbers)
    merged = long.any() and len(column.cells.filter(long).unique()) > len(set(numbers[long]))
    return None if merged else numbers


def _are_row_numbers(values: Floats, column: Column, whole: Column) -> bool:
    """Returns whether the values only number the rows, across the table or within each file.

    `whole` also includes the rows without a target, whose removal leaves gaps in the numbers.
    """
    if whole.files is None or column.files is None:
        return numbers_the_rows(values, len(whole.places))
    sizes = np.bincount(whole.files)
    return numbers_the_rows(values, len(whole.places)) or all(
        numbers_the_rows(values[span], sizes[column.files[span.start]]) for span in column.spans()
    )


def numbers_the_rows(values: Floats, table_rows: int) -> bool:
    enough = len(values) >= max(MANY, table_rows / 2)
    dense = enough and np.ptp(values) < table_rows and np.array_equal(values, values.round())
    return bool(dense and len(np.unique(values)) == len(values))


def _ends_in_sums(column: Column, values: Floats) -> dict[int, bool]:
    own = (values[span] for span in column.spans())
    return {file: _ends_in_sum(x) for file, x in enumerate(own) if len(x) and not np.isnan(x[-1])}


def _ends_in_sum(values: Floats) -> bool:
    """Returns whether the last number is the sum of the rest, and is unlikely to be by chance."""
    rest = values[:-1][~np.isnan(values[:-1])]
    return bool(
        np.count_nonzero(rest) >= 5
        and abs(values[-1]) > np.abs(rest).max()
        and np.isclose(values[-1], rest.sum(), rtol=1e-3, atol=0)
    )


def _fit_number(column: Column, values: Floats, unit: str, train: Mask, listed: Mask) -> Feature:
    empty = np.isnan(values)
    known = values[train & ~empty]
    # Test both: rounding can give equal values a deviation, and underflow can make the deviation of
    # tiny values zero.
    informative = known.size and np.ptp(known) > 0 and known.std() > 0
    marked = known.size and empty[listed].any()
    if not (informative or marked):
        return _left_out("constant")
    mean, deviation = float(known.mean()), float(known.std()) if informative else 0.0
    detail = f", mean {mean:.4g}, deviation {deviation:.4g}" if informative else ""
    detail += f", in {unit}" if unit else ""
    if empty.any():
        detail += f"; {empty.sum():,} empty, filled{' and marked' if marked else ''}"
    encoding = Quantity(column.name, mean, deviation, bool(marked), unit)
    return replace(_scaled(encoding, values), detail=detail)


def _scaled(encoding: Quantity, values: Floats) -> Feature:
    number = encoding.scaled(values) if encoding.deviation else None
    marker = np.isnan(values).astype(np.int8) - 1 if encoding.marked else None
    return Feature("number", "", encoding, number, marker)


def fit_categories(column: Column, train: Mask) -> Feature:
    known = column.cells.filter(train).drop_null()
    distinct = len(known.unique())
    # Identifiers may repeat across files, since each site may number its patients from 1.
    within_files = sum(pc.count_distinct(column.cells[span]).as_py() for span in column.spans())
    never_repeats = 1 < distinct == len(known) or (
        distinct > MANY and within_files == column.filled.sum()
    )
    seldom_repeats = distinct > max(MANY, len(known) / 2)
    if not column.categorical and (never_repeats or seldom_repeats):
        return _left_out("identifiers or free text")
    names, codes, remark, *_ = read_labels(column)
    counts = np.bincount(codes[train], minlength=len(names) + 1)
    seen = np.count_nonzero(counts)
    if seen < 2:
        return _left_out("constant")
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
    encoding = Categories(column.name, labels)
    encoding = replace(encoding, aliases=aliases_for(column, encoding, slot))
    return Feature("categories", detail, encoding, slot=slot, remark=remark)


def _noting_codes(column: Column, feature: Feature) -> Feature:
    if column.is_text and not column.categorical and are_padded(column.cells.unique()):
        guess = "; guessed to be codes, so remove the leading zeros if they are quantities"
        return replace(feature, remark=feature.remark + guess)
    return feature


def _find(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """Returns the column for each name.

    Failing an exact match, a column may differ in case, provided that no other name claims it.
    """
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


def _as_number(column: Column, was: Quantity, reader: NumberReader) -> Feature:
    values = reader.read_as(column, was)
    empty, feature, remark = np.isnan(values), _scaled(was, values), ""
    if empty.any() and not was.marked:
        remark += _remark(column, empty, "empty, which no training row was, and takes the mean")
    is_scaled = not empty.all() and feature.number is not None
    if is_scaled and np.median(np.abs(values[~empty] - was.mean)) > FAR * was.deviation:
        remark += f": far from the training mean of {was.mean:.4g}; is the unit the same?"
    return replace(feature, remark=remark, ends_in_sum=_ends_in_sums(column, values))


def _as_categories(column: Column, was: Categories, use: Use) -> Feature:
    # Each row is matched by its own spelling, whatever the other rows or clients hold.
    own = read_labels(column, ids=True)
    slots = np.array(match([*own.names, ""], was), np.int32)
    if use == "prediction" or not was.partial:
        _check_some_match(column, own, slots >= 0, was, use)
    slot = slots[own.codes]
    unseen = slot < 0
    said = "none of the training categories, and counts as zeros"
    remark = _remark(column, unseen, said) if unseen.any() else ""
    return Feature("categories", encoding=was, slot=slot, remark=remark)


def _check_some_match(
    column: Column, own: Labels, matched: Mask, was: Categories, use: Use
) -> None:
    """Raises an error if no value in a file is a known category, which suggests other spellings."""
    names, aliases = [*own.names, ""], {label_key(alias) for alias, _ in was.aliases}
    is_known = matched | np.array([label_key(name) in aliases for name in names])
    is_value = np.array([fold(name) not in ("", *MAYBE_EMPTY) for name in names])
    spans = column.spans()
    # The list of categories was truncated, so one file may hold only the rare ones that were
    # dropped.
    if was.width >= MAX_CATEGORIES:
        spans = [slice(0, len(own.codes))] if use == "training" else []
    for span in spans:
        codes = own.codes[span]
        values = codes[is_value[codes]]
        if not len(values) or (matched & is_value)[values].any() or is_known[values].all():
            continue
        found = [names[code] for code in np.unique(values)]
        if use != "training" and len(values) * min(len(found), 2) < _MANY_UNKNOWN:
            continue
        start = column.place(span.start + int(is_value[codes].argmax()))
        remedy = (
            "Write them as training did. If they are new, train on data that has them."
            if use == "prediction"
            else "Write them alike, or add them to the column's categories or aliases in a schema."
        )
        raise InputError(
            f"Column {column.name!r}, from {start}: no value is one of the known categories. The "
            f"file has {listing(found)}, but those are {listing(names_of(was))}. {remedy}"
        )


def _remark(column: Column, rows: Mask, said: str) -> str:
    more = f"; so for {counted(int(rows.sum()) - 1, 'more row')}" if rows.sum() > 1 else ""
    return f", {column.first(rows)}: {column.quote(rows)} is {said}{more}."
