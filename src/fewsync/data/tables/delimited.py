"""Reads CSV and similar files, by finding the separator and cutting the lines into cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from fewsync.core.errors import InputError
from fewsync.data.files import WrongEncodingError, open_plain, wrong_encoding
from fewsync.data.options import ReadOptions
from fewsync.data.tables.records import Record, from_records
from fewsync.data.tables.table import LIMITS, Table, check_limit

# In a tie the earlier separator wins, because commas are common inside cells and tabs are not.
_SEPARATORS = "\t;,|"
_SAMPLE_LINES = 200


def read_delimited(path: Path, options: ReadOptions) -> Table:
    with open_plain(path) as stream:
        # Seeking measures a compressed file's full size without keeping its content.
        stream.seek(LIMITS["bytes"])
        check_limit(LIMITS["bytes"] + len(stream.read(1)), "bytes")
    with io.TextIOWrapper(open_plain(path), options.encoding or "utf-8") as file:
        lines = _lines(file, options.encoding)
        sample = [next(lines, "").removeprefix("\ufeff"), *islice(lines, _SAMPLE_LINES - 1)]
        if declared := re.match(r'"?sep=(.)', sample[0], re.IGNORECASE):
            separator, sample[0] = declared[1], "\n"
        else:
            separator = max(_SEPARATORS, key=lambda each: _regularity(_preview(sample, each)))
        if options.header and _has_row_names(sample, separator):
            sample[0] = f'""{separator}{sample[0]}'
        table = from_records(_records(chain(sample, lines), separator), "line", options)
    return replace(table, semicolons=separator == ";")


def _lines(file: TextIO, encoding: str | None) -> Iterator[str]:
    try:
        while line := file.readline(LIMITS["characters in a line"] + 1):
            check_limit(len(line), "characters in a line")
            if "\0" in line:
                raise WrongEncodingError(
                    f"it holds a NUL character, so {wrong_encoding(encoding, 'CSV UTF-8')}"
                )
            yield line
    except UnicodeError:
        raise wrong_encoding(encoding, "CSV UTF-8") from None


def _records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """Yields each row that is not blank, with the number of the line on which it starts."""
    # Without `strict`, an unclosed quote swallows the rows below it. With `strict`, the reader
    # rejects spaces after a closing quote, so those are removed first.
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


def _has_row_names(sample: list[str], separator: str) -> bool:
    """Returns whether each row starts with a quoted name that the header has no cell for.

    R's `write.table` writes such files.
    """
    header, *rows = [row for row in _preview(sample, separator) if row] or [[]]
    lines = [line for line in sample if line.strip()]
    return (
        len(rows) > 0
        and all(len(row) == len(header) + 1 for row in rows)
        and any(row[-1].strip() for row in rows)
        and len({row[0] for row in rows}) == len(rows)
        and all(line.startswith('"') for line in lines)
    )


def _between_dittos(cell: str, separator: str) -> bool:
    """Returns whether `cell` is really several rows, enclosed by two lone quotes (ditto marks)."""
    return "\n" in cell and separator in cell and {cell[0], cell[-1]} <= {separator, "\n"}


def _preview(sample: list[str], separator: str) -> list[list[str]]:
    rows = []
    with suppress(csv.Error):
        for row in csv.reader(sample, delimiter=separator, skipinitialspace=True):
            rows.append(row)
    return rows


def _regularity(rows: list[list[str]]) -> int:
    """Returns the largest number of rows that have the same width, of two cells or more."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
