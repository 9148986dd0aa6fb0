"""Finds the data in the rows of a CSV file or a sheet, between the header and any totals."""

import re
import statistics
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fewsync.core.errors import InputError
from fewsync.data.encoder import Categories, Columns
from fewsync.data.notes import counted
from fewsync.data.options import ReadOptions
from fewsync.data.spellings import MAYBE_EMPTY, clean_name, fold, match
from fewsync.data.splits import Mask
from fewsync.data.tables.numbers import are_numbers, as_numbers
from fewsync.data.tables.table import (
    Column,
    Floats,
    Table,
    check_limit,
    clean_text,
    matches,
)

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

HEADER_ROWS = 50
"""The header is among this many rows from the top."""

_BATCH_CELLS = 2**18
_COMPARED_ROWS, _COMPARED_COLUMNS = 1000, 100
_TOTAL = r"(?:\S+ )?(?:sub-?)?totals?:?"
_STATISTICS: dict[str, Callable[[Floats], float]] = {
    **dict.fromkeys(("mean", "average", "avg"), np.mean),
    "sum": np.sum,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "count": len,
}
_SUMMARY = re.compile(rf"{_TOTAL}|({'|'.join(_STATISTICS)}):?", re.IGNORECASE)
_FOOTER_ROWS = 20


def from_records(records: Iterator[Record], unit: str, options: ReadOptions) -> Table:
    """Builds a table from rows of text, leaving out titles above it and totals below it.

    `unit` is the word for a position in messages, "line" or "row".
    """
    start = list(islice(records, HEADER_ROWS))
    if not start:
        raise InputError("it is empty")
    titles = _find_header(start, options.target)
    if not options.header:
        line, first = start[0]
        names = [f"c{number}" for number in range(1, len(first) + 1)]
        body = chain(start, records)
        columns, notes = _gather((line, names), body, unit, "the first row", options)
        return Table(columns, [f"With no header, the columns are c1 to c{len(names)}.", *notes])
    body = chain(start[titles + 1 :], records)
    columns, notes = _gather(start[titles], body, unit, "the header", options)
    place = f"{unit.capitalize()} {start[titles][0]}"
    if titles:
        notes.insert(0, f"{place} is the header; the text above it is left out.")
    if not _named_by_data(columns):
        return Table(columns, notes)
    warning = (
        f"{place} is read as the header, but looks like data. If there is no header, set "
        f"header=False (--no-header): the columns are then c1 to c{len(start[titles][1])}."
    )
    return Table(columns, notes, warning=warning)


def _named_by_data(columns: Sequence[Column]) -> bool:
    """Returns whether the header looks like a row of data.

    It does if numeric columns have numbers as names, and other columns are named by their own
    values.
    """
    columns = columns[:_COMPARED_COLUMNS]
    names = [column.name for column in columns]
    numbered = [int(name) for name in names if name.isdecimal() and len(name) < 10]
    # pandas numbers the columns that it has no names for.
    if len(numbered) > 1 and numbered[0] < 2 and (np.diff(numbered) == 1).all():
        return False
    titles, alike = clean_text(pa.array(names, pa.string())), []
    for column, title, is_number in zip(columns, titles, are_numbers(titles), strict=True):
        cells = column.cells[:_COMPARED_ROWS].drop_null()
        if not (title.is_valid and len(cells)) or column.name.lower() in MAYBE_EMPTY:
            continue
        if are_numbers(cells).mean() > 0.5:
            alike.append(bool(is_number))
        elif pc.min(cells.value_counts().field("counts")).as_py() > 1:  # No value is rare.
            alike.append(pc.equal(cells, title).true_count > 0)
    return bool(alike) and all(alike)


def _find_header(records: list[Record], target: str | None) -> int:
    """Returns the header's index in `records`.

    Rows with few filled cells are titles, and are skipped. The header is the first other row that
    names the target or, if none does, the first other row.
    """
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in records]
    enough = max(statistics.median(filled) / 2, 1)
    wide = [index for index, count in enumerate(filled) if count > enough]
    # New rows for a model of one feature have a single column.
    wide = wide or [i for i, (_, row) in enumerate(records) if [fold(target)] == [*map(fold, row)]]
    if not wide:
        raise InputError("it has no columns separated by commas, semicolons, tabs or bars")
    naming = (i for i in wide if target and fold(target) in map(fold, records[i][1]))
    return next(naming, wide[0])


def _gather(
    header: Record, body: Iterable[Record], unit: str, top: str, options: ReadOptions
) -> tuple[list[Column], list[str]]:
    header_line, titles = header
    names = [clean_name(title) for title in titles]
    # Only text files drop trailing unnamed columns. In a sheet every row is equally wide, and such
    # columns hold whatever stands beside the table.
    while unit == "line" and not names[-1]:
        names.pop()
    width = len(names)
    check_limit(width, "columns")

    def ragged(line: int, cells: int, expected: int) -> InputError:
        fix = (
            "quote any cell that holds the separator" if cells > expected else "add the empty cells"
        )
        if cells == expected + 1 and not lines[1:]:
            fix = f"if each row starts with a row name, add a cell above those; else {fix}"
        return InputError(
            f"{unit} {line} has {counted(cells, 'cell')}, but {top} on {unit} {header_line} has "
            f"{expected}; {fix}, or delete the {unit}"
        )

    lines, lengths, repeats = array("q"), array("q"), 0
    # Python's strings are large, so cells move to Arrow in batches.
    batches: list[pa.Array] = []
    batch: list[str] = []
    for line, row in body:
        if row == titles and not all(name.isdigit() for name in names):
            repeats += 1
            continue
        lines.append(line)
        lengths.append(len(row))
        check_limit(len(lines) * width, "cells")
        if len(row) != width:
            if any(map(str.strip, row[width:])):
                raise ragged(line, len(row), width)
            row = row[:width] + [""] * (width - len(row))
        batch += row
        if len(batch) >= _BATCH_CELLS:
            batches.append(clean_text(pa.array(batch, pa.large_string())))
            batch = []
    cells = pa.concat_arrays([*batches, clean_text(pa.array(batch, pa.large_string()))])
    batches.clear()

    places, starts = np.array(lines), np.arange(0, len(cells), width)
    columns = [
        Column(name, cells.take(starts + at), places, (unit,)) for at, name in enumerate(names)
    ]
    sizes = np.array(lengths)
    kept = _rows_above_footer(columns, sizes < width, options)
    # Extra empty cells are harmless if every row has them. If only a few rows do, a stray separator
    # may have shifted their cells.
    unusual = (sizes != len(titles)) & (sizes != np.bincount(sizes[kept], minlength=1).argmax())
    if (odd := kept & (unusual | (sizes < width))).any():
        raise ragged(lines[odd.argmax()], lengths[odd.argmax()], len(titles))

    notes = [f"Left out {counted(repeats, 'repeat')} of the header."] if repeats else []
    if not kept.all():
        notes.append(f"Totals or remarks from {columns[0].first(~kept)} on are left out.")
    return [column.take(kept) for column in columns], notes


def _rows_above_footer(columns: Sequence[Column], short: Mask, options: ReadOptions) -> Mask:
    """Returns a mask of the data rows. `short` marks the rows that have too few cells."""
    kept = np.ones(len(short), dtype=bool)
    labelled = []
    for row in reversed(range(len(short))[-_FOOTER_ROWS:]):
        if not _has_footer_label(columns, row, short[row]):
            break
        labelled.append(row)
    for row in labelled:
        if not (short[row] or _is_footer(columns, row, labelled[-1], options)):
            break
        kept[row] = False

    # Above the footer, "total" may be a category. It counts as one if any of its rows is complete.
    totals = kept & matches(columns[0].cells, f"(?i){_TOTAL}")
    if totals.any() and not np.all([column.filled[totals] for column in columns], axis=0).any():
        raise InputError(f"{columns[0].first(totals)} looks like a row of totals; delete it")
    return kept


def _has_footer_label(columns: Sequence[Column], row: int, short: bool) -> bool:
    """Returns whether the row is a lone remark or starts with a word such as "Total".

    The remark or word must occur only once in its column.
    """
    filled = [column for column in columns if column.cells[row].is_valid]
    if not filled:
        return False
    cells = filled[0].cells
    label = cells[row].as_py()
    alone = len(filled) == 1 and (short or len(columns) > 2)
    remark = alone and filled[0] is columns[0] and any(map(str.isalpha, label))
    return bool(remark or _SUMMARY.fullmatch(label)) and pc.equal(cells, label).true_count == 1


def _is_footer(columns: Sequence[Column], row: int, end: int, options: ReadOptions) -> bool:
    """Returns whether a row with a footer's label really summarises the rows above `end`.

    The label alone is not proof, since "Max" may also be the name of a dog.
    """
    first, *others = (column for column in columns if column.cells[row].is_valid)
    label, predicting = first.cells[row].as_py(), options.purpose == "prediction"
    for known in options.known_inputs.columns if isinstance(options.known_inputs, Columns) else ():
        if isinstance(known, Categories) and match([label], known) != [-1]:
            return False
    summary = _SUMMARY.fullmatch(label)
    if not (summary and others) or (end and are_numbers(first.cells[:end]).mean() > 0.5):
        return True
    word = (summary[1] or "total").lower()
    has_gaps = any(c.filled[:end].all() and not c.filled[row] for c in columns if end)
    if predicting and not has_gaps and (end < 2 or word in ("min", "max", "median", "count")):
        return False  # With few rows, these statistics can match by chance.
    if not predicting and (has_gaps or word == "total"):
        return True
    agreeing = []
    for column in others:
        values = as_numbers(column.cells[: row + 1])
        above = values[:end][~np.isnan(values[:end])]
        if len(above) and not np.isnan(values[row]):
            expected = _STATISTICS.get(word, np.sum)(above)
            is_rounded = word in ("mean", "average", "avg") and not values[row] % 1
            agreeing.append(np.isclose(values[row], expected, rtol=0.02, atol=0.5 * is_rounded))
    return bool(agreeing) and bool(
        all(agreeing) or (word not in ("min", "max") and np.mean(agreeing) > 0.5)
    )
