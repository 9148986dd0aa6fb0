"""CSV and its relatives: find the separator and the header, then gather the cells."""

import csv
import io
import re
import statistics
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa

from fewsync.core.errors import InputError
from fewsync.data.files import open_plain
from fewsync.data.tables.limits import LIMITS, check_limit
from fewsync.data.tables.summaries import rows_above_footer
from fewsync.data.tables.table import Column, Table, clean_name, clean_text, counted, fold

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

# Ties go to the earlier: commas are common inside cells, and tabs are not.
_SEPARATORS = "\t;,|"
_SAMPLE_LINES = 200
_BATCH_CELLS = 2**18


def read_delimited(path: Path, target: str | None) -> Table:
    with open_plain(path) as stream:
        # A pass that keeps nothing measures a compressed file.
        stream.seek(LIMITS["bytes"])
        check_limit(LIMITS["bytes"] + len(stream.read(1)), "bytes")
    with io.TextIOWrapper(open_plain(path), encoding="utf-8-sig") as file:
        lines = _lines(file)
        sample = list(islice(lines, _SAMPLE_LINES))
        if sample and (declared := re.match(r'"?sep=(.)', sample[0], re.IGNORECASE)):
            separator, sample[0] = declared[1], "\n"
        else:
            separator = max(_SEPARATORS, key=lambda each: _regularity(_preview(sample, each)))
        records = _records(chain(sample, lines), separator)
        start = list(islice(records, _SAMPLE_LINES // 4))
        if not start:
            raise InputError("it is empty")
        titles = _find_header(start, target)
        columns, notes = _gather(start[titles], chain(start[titles + 1 :], records))
    if titles:
        notes.insert(0, f"Line {start[titles][0]} is the header; the text above it is left out.")
    return Table(columns, notes, semicolons=separator == ";")


def _lines(file: TextIO) -> Iterator[str]:
    advice = "it is not plain UTF-8 text; save it as CSV UTF-8"
    try:
        while line := file.readline(LIMITS["characters in a line"] + 1):
            check_limit(len(line), "characters in a line")
            if "\0" in line:
                raise InputError(f"it holds a NUL character, so {advice}")
            yield line
    except UnicodeDecodeError:
        raise InputError(advice) from None


def _records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """The rows that are not blank."""
    # Unless it is strict, the reader lets an open quote swallow the rows below. Strict, it
    # takes no space after a closing quote.
    edge = f"[{re.escape(separator)}\n]"
    padding = re.compile(f'" +(?={edge}|$)')
    unpadded = (padding.sub('"', line) if '" ' in line else line for line in lines)
    reader = csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if reader.line_num > line and any(_between_dittos(cell, separator) for cell in row):
                raise csv.Error("it runs on to the next lone quote")
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} has a stray or unclosed quote ({error})") from None


def _between_dittos(cell: str, separator: str) -> bool:
    """Whether this is the rows between two cells that each hold a lone quote."""
    return "\n" in cell and separator in cell and {cell[0], cell[-1]} <= {separator, "\n"}


def _preview(sample: list[str], separator: str) -> list[list[str]]:
    rows = []
    with suppress(csv.Error):
        for row in csv.reader(sample, delimiter=separator, skipinitialspace=True):
            rows.append(row)
    return rows


def _regularity(rows: list[list[str]]) -> int:
    """How many rows agree on a width of two or more."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _find_header(records: list[Record], target: str | None) -> int:
    """Titles fill few cells. Of the other rows: the first that names the target, else the first."""
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in records]
    enough = max(statistics.median(filled) / 2, 1)
    wide = [index for index, count in enumerate(filled) if count > enough]
    if not wide:
        raise InputError("it has no columns separated by commas, semicolons, tabs or bars")
    naming = (i for i in wide if target and fold(target) in map(fold, records[i][1]))
    return next(naming, wide[0])


def _gather(header: Record, body: Iterable[Record]) -> tuple[list[Column], list[str]]:
    header_line, titles = header
    names = [clean_name(title) for title in titles]
    while not names[-1]:
        names.pop()
    width = len(names)
    check_limit(width, "columns")

    def ragged(line: int, cells: int, expected: int) -> InputError:
        fix = (
            "quote any cell that holds the separator" if cells > expected else "add the empty cells"
        )
        return InputError(
            f"line {line} has {counted(cells, 'cell')}, but the header on line {header_line} has "
            f"{expected}; {fix}, or delete the line"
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
    columns = [Column(name, cells.take(starts + at), places) for at, name in enumerate(names)]
    sizes = np.array(lengths)
    kept = rows_above_footer(columns, short=sizes < width)
    # Extra empty cells are harmless in every row. In a few, they may have been pushed there.
    unusual = (sizes != len(titles)) & (sizes != np.bincount(sizes[kept], minlength=1).argmax())
    if (odd := kept & (unusual | (sizes < width))).any():
        raise ragged(lines[odd.argmax()], lengths[odd.argmax()], len(titles))

    notes = [f"Left out {counted(repeats, 'repeat')} of the header."] if repeats else []
    if not kept.all():
        notes.append(f"Totals or remarks from {columns[0].first(~kept)} on are left out.")
    return [column.take(kept) for column in columns], notes
