"""Rows that describe the data and are not part of it: totals, averages and remarks."""

import re
from collections.abc import Sequence, Set

import numpy as np
import pyarrow.compute as pc

from fewsync.core.errors import InputError
from fewsync.data.tables.labels import label_key
from fewsync.data.tables.table import Column, Floats, Mask, matches

_TOTAL = r"(?:\S+ )?(?:sub-?)?totals?:?"
_SUMMARY = re.compile(rf"{_TOTAL}|(?:sum|mean|average|avg|median|min|max|count):?", re.IGNORECASE)
_FOOTER_ROWS = 20


def rows_above_footer(columns: Sequence[Column], short: Mask, categories: Set[str]) -> Mask:
    """Which rows are data. `short` marks those that the file gave too few cells."""
    kept = np.ones(len(short), dtype=bool)
    for row in reversed(range(len(short))[-_FOOTER_ROWS:]):
        if not _is_footer(columns, row, short[row], categories):
            break
        kept[row] = False

    # Higher up, "total" may be a category. It is taken for one if any of its rows is complete.
    totals = kept & matches(columns[0].cells, f"(?i){_TOTAL}")
    if totals.any() and not np.all([column.filled[totals] for column in columns], axis=0).any():
        raise InputError(f"{columns[0].first(totals)} looks like a row of totals; delete it")
    return kept


def _is_footer(columns: Sequence[Column], row: int, short: bool, categories: Set[str]) -> bool:
    filled = [column for column in columns if column.cells[row].is_valid]
    if not filled:
        return False
    cells = filled[0].cells
    label = cells[row].as_py()
    if not short and label_key(label) in categories:
        return False
    alone = len(filled) == 1 and (short or len(columns) > 2)
    remark = alone and filled[0] is columns[0] and any(map(str.isalpha, label))
    return bool(remark or _SUMMARY.fullmatch(label)) and pc.equal(cells, label).true_count == 1


def ends_in_sum(values: Floats) -> bool:
    """Whether the last number is the sum of the rest, and hardly by chance."""
    rest = values[:-1][~np.isnan(values[:-1])]
    return bool(
        np.count_nonzero(rest) >= 5
        and abs(values[-1]) > np.abs(rest).max()
        and np.isclose(values[-1], rest.sum(), rtol=1e-3, atol=0)
    )
