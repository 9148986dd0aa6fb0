"""A sheet of an Excel or OpenDocument workbook, read as the same rows in a CSV file would be."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.notes import listing
from fewsync.data.options import ReadOptions
from fewsync.data.tables.records import HEADER_ROWS, Record, from_records
from fewsync.data.tables.table import Column, Table, check_limit, fold


def read_workbook(path: Path, options: ReadOptions) -> Table:
    target, sheet = options.target, options.sheet
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_limit(sum(member.file_size for member in archive.infolist()), "bytes")
    try:
        with pd.ExcelFile(path, engine="calamine") as book:
            names = list(map(str, book.sheet_names))
            name = _only_sheet(book, names, target) if sheet is None else _named(str(sheet), names)
            cells = _cells(book, name)
    except CalamineError as error:
        raise InputError(f"it does not open as a workbook ({error})") from None
    table = from_records(_records(cells), "row", options)
    columns = [_typed(column, cells[:, at]) for at, column in enumerate(table.columns)]
    others = [other for other in names if other != name]
    notes = [f"Sheet {name!r} is read, and not {listing(others)}."] if others else []
    return replace(table, columns=columns, notes=[*notes, *table.notes])


def _named(sheet: str, names: list[str]) -> str:
    # Excel keeps the names in a workbook distinct in more than case.
    for name in (sheet, *names):
        if name in names and fold(name) == fold(sheet):
            return name
    raise unknown_name("sheet", sheet, names)


def _only_sheet(book: pd.ExcelFile, names: list[str], target: str | None) -> str:
    """The only one with anything in it, or else the only one that names the target."""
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
    """From A1 on, each of the type that it has in the sheet."""
    frame = pd.read_excel(book, name, header=None, nrows=rows, dtype=object, na_filter=False)
    return frame.to_numpy()


def _records(cells: np.ndarray) -> Iterator[Record]:
    for number, values in enumerate(cells, 1):
        row = list(map(_text, values))
        if any(map(str.strip, row)):
            yield number, row


def _text(value: object) -> str:
    text = str(value)
    # Among cells of text, 1.234 could be read as a thousand and more.
    return (
        f"{text}0" if type(value) is float and re.fullmatch(r"-?[1-9]\d?\d?\.\d{3}", text) else text
    )


def _typed(column: Column, values: np.ndarray) -> Column:
    """Numbers of the sheet as numbers, so that they say nothing of the decimal mark in text."""
    own = values[column.places - 1]
    own[~column.filled] = None
    kinds = set(map(type, own)) - {type(None)}
    if float not in kinds or not kinds <= {int, float}:
        return column
    return replace(column, cells=pa.array(own.astype(np.float64), from_pandas=True))
