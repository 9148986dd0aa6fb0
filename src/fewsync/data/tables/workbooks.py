"""Reads a sheet of an Excel or OpenDocument workbook, like a CSV file with the same rows."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.notes import listing
from fewsync.data.options import ReadOptions
from fewsync.data.spellings import fold
from fewsync.data.tables.records import HEADER_ROWS, Record, from_records
from fewsync.data.tables.table import UNCALCULATED, Column, Table, check_limit

Range = tuple[tuple[int, int], tuple[int, int]]
"""The first and the last cell, each as its row and column from 0."""

_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
# Calamine gives an error, or a formula with no saved value, as an empty cell. These edits of the
# sheets' XML turn them into text, as in a CSV file.
_ERRORS_AS_TEXT = (
    (rb"""(<(?:\w+:)?c\s[^<>]*?\bt=)["']e["']""", rb'\1"str"'),
    (
        rb"""<((?:\w+:)?)c((?:\s+(?!t=)[\w:]+="[^"<]*")*)(?:\s+t="n")?\s*>\s*"""
        rb"<\1f\b[^<>]*(?:/>|>[^<]*</\1f>)\s*(?:<\1v\s*/>|<\1v></\1v>)?\s*</\1c>",
        rb'<\1c\2 t="str"><\1v>%b</\1v></\1c>' % UNCALCULATED.encode(),
    ),
    (rb'office:string-value=""([^<>]*)calcext:value-type="error"', rb"\1"),
)
# The binary formats cannot be edited in that way, so they are searched for these codes, which stand
# for every error but #N/A.
_ERROR_CODES = b"\x00\x07\x0f\x17\x1d\x24"
# BIFF8's BoolErr and Formula records, when they hold an error.
_XLS_ERROR = re.compile(
    rb"(?s)\x05\x02\x08\x00.{3}\x00..[%b]\x01|\x06\x00.{5}\x00..\x02\x00[%b]\x00{3}\xff\xff"
    % (_ERROR_CODES, _ERROR_CODES)
)
_XLSB_ERRORS, _XLSB_MERGE = (3, 11), 176


def read_workbook(path: Path, options: ReadOptions) -> Table:
    target, sheet = options.target, options.sheet
    source: Path | io.BytesIO = path
    if zipfile.is_zipfile(path):
        source = _with_errors_as_text(path)
    elif _XLS_ERROR.search(path.read_bytes()):
        raise _hidden("an error such as #DIV/0!")
    try:
        with pd.ExcelFile(source, engine="calamine") as book:
            names = list(map(str, book.sheet_names))
            name = _only_sheet(book, names, target) if sheet is None else _named(str(sheet), names)
            cells = _cells(book, name)
            engine: Any = book.book
            merged = engine.get_sheet_by_name(name).merged_cell_ranges
    except CalamineError as error:
        raise InputError(f"it does not open as a workbook ({error})") from None
    _fill(cells, _merged_in_ods(path, name) if merged is None else merged)
    table = from_records(_records(cells), "row", options)
    columns = [_typed(column, cells[:, at]) for at, column in enumerate(table.columns)]
    others = [other for other in names if other != name]
    notes = [f"Sheet {name!r} is read, and not {listing(others)}."] if others else []
    return replace(table, columns=columns, notes=[*notes, *table.notes])


def _with_errors_as_text(path: Path) -> Path | io.BytesIO:
    with zipfile.ZipFile(path) as archive:
        check_limit(sum(member.file_size for member in archive.infolist()), "bytes")
        edited = {}
        for name in archive.namelist():
            if re.fullmatch(r".*worksheets/sheet\d+\.bin", name):
                _check_xlsb(archive.read(name))
            elif re.fullmatch(r"content\.xml|.*worksheets/[^/]*\.xml", name):
                content = original = archive.read(name)
                for pattern, replacement in _ERRORS_AS_TEXT:
                    content = re.sub(pattern, replacement, content)
                if content != original:
                    edited[name] = content
        if not edited:
            return path
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as target:
            for name in archive.namelist():
                target.writestr(name, edited.get(name) or archive.read(name))
    copy.seek(0)
    return copy


def _check_xlsb(sheet: bytes) -> None:
    """Raises an error if an .xlsb sheet has error values, or cells merged across rows.

    Each record has a type, a size and its content. The type and the size use seven bits per byte.
    """
    stream = io.BytesIO(sheet)

    def number() -> int:
        value = 0
        for shift in range(0, 28, 7):
            byte = int.from_bytes(stream.read(1))
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    while stream.tell() < len(sheet):
        kind, content = number(), stream.read(number())
        if kind in _XLSB_ERRORS and content[8:9] in _ERROR_CODES:
            raise _hidden("an error such as #DIV/0!")
        if kind == _XLSB_MERGE and content[:4] != content[4:8]:
            raise _hidden("cells that are merged across rows")


def _hidden(what: str) -> InputError:
    return InputError(f"it has {what}, which this format would read as empty; save it as .xlsx")


def _merged_in_ods(path: Path, sheet: str) -> Iterator[Range]:
    """Yields the merged ranges of an .ods sheet. Calamine reports them only for Excel's formats."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read("content.xml") if "content.xml" in archive.namelist() else b""
    if b"-spanned" not in content:
        return

    def count(element: ElementTree.Element, what: str) -> int:
        return max(1, int(element.get(f"{_ODS_TABLE}number-{what}", 1)))  # pandas writes 0.

    for table in ElementTree.fromstring(content).iter(f"{_ODS_TABLE}table"):
        top = 0
        for row in (
            table.iter(f"{_ODS_TABLE}table-row") if table.get(f"{_ODS_TABLE}name") == sheet else ()
        ):
            left = 0
            for cell in row:
                height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
                if height * width > 1:
                    yield (top, left), (top + height - 1, left + width - 1)
                left += count(cell, "columns-repeated")
            top += count(row, "rows-repeated")


def _fill(cells: np.ndarray, merged: Iterable[Range]) -> None:
    """Copies each merged range's value to all its cells, except in a row with nothing else.

    Such a row is a title.
    """
    filled = cells != ""
    for (top, left), (bottom, right) in merged:
        if top < cells.shape[0] and left < cells.shape[1]:
            rows, columns = slice(top, bottom + 1), slice(left, right + 1)
            has_more = filled[rows].sum(1) > filled[rows, columns].sum(1)
            cells[rows, columns][has_more[:, None] & ~filled[rows, columns]] = cells[top, left]


def _named(sheet: str, names: list[str]) -> str:
    # Excel does not allow two sheet names that differ only in case.
    for name in (sheet, *names):
        if name in names and fold(name) == fold(sheet):
            return name
    raise unknown_name("sheet", sheet, names)


def _only_sheet(book: pd.ExcelFile, names: list[str], target: str | None) -> str:
    """Returns the only sheet that is not empty, or else the only one that names the target."""
    if len(names) == 1:
        return names[0]
    tops = {name: _cells(book, name, HEADER_ROWS) for name in names}
    filled = [name for name, top in tops.items() if top.size]
    naming = [name for name in filled if target and fold(target) in map(fold, tops[name].flat)]
    if not filled:
        raise InputError("it is empty")
    if len(naming or filled) > 1:
        raise InputError(
            f"it has the sheets {listing(filled, 20)}; name one, such as "
            f"sheet={(naming or filled)[0]!r} (--sheet)"
        )
    return (naming or filled)[0]


def _cells(book: pd.ExcelFile, name: str, rows: int | None = None) -> np.ndarray:
    """Returns the sheet's cells from A1 on, each with the type that it has in the sheet."""
    frame = pd.read_excel(book, name, header=None, nrows=rows, dtype=object, na_filter=False)
    return frame.to_numpy(copy=True)


def _records(cells: np.ndarray) -> Iterator[Record]:
    for number, values in enumerate(cells, 1):
        row = list(map(_text, values))
        if any(map(str.strip, row)):
            yield number, row


def _text(value: object) -> str:
    # A sheet holds every number as a float, so a longer one has lost its last digits.
    text = f"{value:.16e}" if type(value) is int and abs(value) >= 2**53 else str(value)
    # As text, 1.234 could be read as 1234. A trailing zero rules that out.
    return (
        f"{text}0" if type(value) is float and re.fullmatch(r"-?[1-9]\d?\d?\.\d{3}", text) else text
    )


def _typed(column: Column, values: np.ndarray) -> Column:
    """Restores a column of floats to numbers, so that it cannot sway the choice of decimal mark."""
    own = values[column.places - 1]
    own[~column.filled] = None
    kinds = set(map(type, own)) - {type(None)}
    if float not in kinds or not kinds <= {int, float}:
        return column
    return replace(column, cells=pa.array(own.astype(np.float64), from_pandas=True))
