"""Summarises a site's column, and encodes the column from the summaries of all the sites.

The decisions are those of `columns.fit_columns`, made from statistics instead of rows.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fewsync.core.errors import InputError
from fewsync.data.encoder import Categories, Quantity
from fewsync.data.notes import listing
from fewsync.data.preprocessing.columns import (
    MANY,
    fit_categories,
    numbers_the_rows,
    quantities,
    why_unusable,
)
from fewsync.data.splits import Mask
from fewsync.data.statistics import ColumnSummary, common, moments_of, pooled
from fewsync.data.tables.labels import read_labels
from fewsync.data.tables.numbers import NumberReader, unit_keys
from fewsync.data.tables.table import Column, Floats, check_limit

_IDENTIFIERS = "identifiers or free text"


class Outcome(NamedTuple):
    """A column's encoding, or else the reason why it is left out."""

    encoding: Quantity | Categories | None
    why_left_out: str = ""
    withheld_by: Sequence[str] = ()


class MixedColumnError(InputError):
    """Raised for a column of codes that some sites have taken for quantities."""


def summarise_column(
    column: Column, reader: NumberReader, train: Mask, table_rows: int, min_rows: int
) -> ColumnSummary:
    empty = _empty(train & ~column.filled, min_rows)
    if reason := why_unusable(column):
        return ColumnSummary.model_validate({"kind": reason, "empty": empty})
    if (numbers := quantities(column, reader)) is None:
        return _text(column, reader, train, min_rows)
    return _numbers(numbers, reader.units.get(column.name, ""), train, table_rows, min_rows)


def _empty(rows: Mask, min_rows: int) -> int:
    return max(int(rows.sum()), min_rows) if rows.any() else 0


def _numbers(values: Floats, unit: str, train: Mask, rows: int, min_rows: int) -> ColumnSummary:
    filled = ~np.isnan(values)
    empty = _empty(train & ~filled, min_rows)
    if not unit and numbers_the_rows(values, rows):  # Their sums would give the first and the last.
        return ColumnSummary(kind="row numbers")
    if filled.sum() < min_rows:
        return ColumnSummary(kind="withheld" if filled.any() else "empty", empty=empty)
    return ColumnSummary(
        kind="numbers",
        empty=empty,
        moments=moments_of(values[train & filled, None, None], min_rows),
        unit=unit,
        whole=not unit and not (values[filled] % 1).any(),
        unique=bool(filled.all()) and len(np.unique(values)) == len(values),
    )


def _text(column: Column, reader: NumberReader, train: Mask, min_rows: int) -> ColumnSummary:
    names, codes, *_ = read_labels(column, ids=True)
    counts, training = (np.bincount(c, minlength=len(names) + 1) for c in (codes, codes[train]))
    distinct, empty = np.count_nonzero(training[:-1]), _empty(train & ~column.filled, min_rows)
    if column.filled.sum() < min_rows:
        return ColumnSummary(kind="withheld", empty=empty)
    # An identifier or a remark stays at the site even if it happens to recur.
    is_free = not column.categorical and distinct > max(MANY, training[:-1].sum() / 2)
    # A category counts as common by all its rows, although only its training rows rank it.
    ranks = np.where((counts >= min_rows) & (training > 0), training.clip(min_rows), training)[:-1]
    sent = zip(names, common(ranks, min_rows), strict=True)
    categories = {name: count for name, count in sent if count and not is_free}
    summary = ColumnSummary(
        kind="text",
        empty=empty,
        unique=bool(counts[:-1].max() == 1),
        categories=categories,
        withheld=bool(distinct > len(categories)),
    )
    # Beside a list of some categories, the sums would give away the others.
    if column.is_text and not column.categorical and not (categories and summary.withheld):
        with suppress(InputError):
            values = reader.read(column, required=True)
            if values is not None and (unit := reader.units.get(column.name)):
                summary.moments = moments_of(
                    values[train & ~np.isnan(values), None, None], min_rows
                )
                summary.unit = unit
    return summary


def column_from(name: str, sites: Mapping[str, ColumnSummary], rows: int) -> Outcome:
    """Returns the encoding of the column `name`, given that the sites have `rows` rows in all."""
    kinds = {site: s.kind for site, s in sites.items() if s.kind not in ("empty", "withheld")}
    silent = [site for site, summary in sites.items() if summary.kind == "withheld"]
    if not kinds:
        return Outcome(None, "too few values" if silent else "empty", silent)
    if "row numbers" in kinds.values():
        return Outcome(None, "row numbers")
    if set(kinds.values()) == {"dates or times", "numbers"}:  # Spreadsheets count dates in days.
        return Outcome(None, "dates or times")
    if "numbers" in kinds.values() and all(sites[site].moments for site in kinds):
        return _quantity(name, sites, rows)
    if len(set(kinds.values())) > 1:
        raise _mixed(name, {site: sites[site] for site in kinds})
    kind = next(iter(kinds.values()))
    return _categories(name, sites) if kind == "text" else Outcome(None, kind)


def _mixed(name: str, sites: Mapping[str, ColumnSummary]) -> InputError:
    first, *others = sites
    second = next(site for site in others if sites[site].kind != sites[first].kind)
    are_codes = all(s.kind == "text" or s.whole for s in sites.values())
    have_names = all(s.categories for s in sites.values() if s.kind == "text")
    return (MixedColumnError if are_codes and have_names else InputError)(
        f"The column {name!r} holds {sites[first].kind} at {first}, but {sites[second].kind} at "
        f"{second}. Write it alike at every site, ignore it, or state its kind in a schema."
    )


def one_unit(name: str, units: Mapping[str, str]) -> str:
    """Returns the unit in which the sites write a column, or raises an error if they differ."""
    (first, unit), *_ = units.items()
    keys = unit_keys(pa.array(list(units.values()))).to_pylist()
    for (site, own), key in zip(units.items(), keys, strict=True):
        if key != keys[0]:
            raise InputError(
                f"The column {name!r} has the unit {unit or None} at {first}, but {own or None} "
                f"at {site}. Use one unit."
            )
    return unit


def _quantity(name: str, sites: Mapping[str, ColumnSummary], rows: int) -> Outcome:
    parts = {site: summary.moments for site, summary in sites.items() if summary.moments}
    unit = one_unit(name, {site: sites[site].unit for site in parts})
    count, mean, deviation = (float(each[0]) for each in pooled(list(parts.values())))
    withheld = [
        site
        for site, summary in sites.items()
        if summary.kind == "withheld" or (summary.moments and summary.moments.withheld)
    ]
    if all(s.whole and s.unique for s in sites.values()) and _is_spread_like_rows(deviation, rows):
        return Outcome(None, "row numbers")
    marked = any(summary.empty for summary in sites.values())
    if not count or not (deviation or marked):
        return Outcome(None, "too few values" if withheld else "constant", withheld)
    return Outcome(Quantity(name, mean, deviation, marked, unit), withheld_by=withheld)


def _is_spread_like_rows(deviation: float, rows: int) -> bool:
    """Returns whether a deviation is that of a sample from the numbers 1 to `rows`.

    Distinct whole numbers cannot lie closer together than consecutive ones do.
    """
    return rows >= MANY and abs(deviation * math.sqrt(12) / rows - 1) < 1 / math.sqrt(rows)


def _categories(name: str, sites: Mapping[str, ColumnSummary]) -> Outcome:
    withheld = [site for site, s in sites.items() if s.withheld or s.kind == "withheld"]
    if not any(summary.categories for summary in sites.values()):
        are_unique = all(summary.unique for summary in sites.values() if summary.kind == "text")
        return Outcome(None, _IDENTIFIERS, () if are_unique else withheld)
    column = column_of(name, {site: s.categories | {"": s.empty} for site, s in sites.items()})
    feature = fit_categories(column, np.ones(len(column.places), np.bool_))
    if not isinstance(feature.encoding, Categories):
        if not withheld:
            return Outcome(None, feature.why_left_out)
        # The one category that was sent still differs from the withheld ones.
        return Outcome(Categories(name, read_labels(column).names, partial=True), "", withheld)
    # A site that sent no category may have none of the listed ones, which is otherwise an error.
    partial = any(not sites[site].categories for site in withheld)
    return Outcome(replace(feature.encoding, partial=partial), withheld_by=withheld)


def column_of(name: str, sites: Mapping[str, Mapping[str, int]]) -> Column:
    """Returns a column in which each site has each of its labels as often as it has said.

    The code that merges and orders the spellings of real files then serves for summaries too. The
    label "" stands for an empty cell.
    """
    sizes = [sum(counts.values()) for counts in sites.values()]
    check_limit(sum(sizes), "cells")
    labels = pa.array(
        [label or None for counts in sites.values() for label in counts], pa.large_string()
    )
    repeats = np.array([count for counts in sites.values() for count in counts.values()], np.int64)
    cells = labels.take(np.repeat(np.arange(len(labels)), repeats))
    files = np.repeat(np.arange(len(sites)), sizes)
    return Column(name, cells, np.ones_like(files), tuple(sites), categorical=True, files=files)


def describe(name: str, outcome: Outcome) -> str:
    match outcome.encoding:
        case Quantity(mean=mean, deviation=deviation):
            return f"{name}: number, mean {mean:.4g}, deviation {deviation:.4g}"
        case Categories(labels=labels):
            return f"{name}: categories {listing([str(x) for x in labels if x is not None])}"
    return f"{name}: left out ({outcome.why_left_out})"
