"""Tables and columns whose cells remember their position in the source, for error messages."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.splits import Mask

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

LIMITS = {
    "bytes": 2_000_000_000,
    "characters in a line": 10_000_000,
    "columns": 50_000,
    "cells": 200_000_000,
    "encoded values (rows × features)": 500_000_000,
}

# These are never real values, so they mean an empty cell in any column.
EMPTY = ("", "?", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", r"\N")
UNCALCULATED = "#UNCALCULATED"
"""Stands for a workbook's formula that has no saved value."""
_ERROR = rf"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!)|Err:5\d\d|{UNCALCULATED}"


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.Array
    """The values, with null for an empty cell. Text has no spaces around it."""
    places: Integers
    """The number of each cell's line or row, from 1."""
    units: tuple[str, ...] = ("line",)
    """What `places` counts in each source file, such as "line", or "cork.csv, line"."""
    categorical: bool = False
    """Whether the source declares the values to be categories, even if they look numeric."""
    files: Integers | None = None
    """Each cell's index into `units`, if the rows come from several files."""
    boolean: bool = False
    """Whether the source had booleans, which are the text "true" and "false" here."""
    written: pa.Array | None = None
    """The cells as their files have them, if joining the files has rewritten any."""

    @property
    def is_text(self) -> bool:
        return bool(pa.types.is_large_string(self.cells.type))

    @property
    def is_numeric(self) -> bool:
        return bool(pa.types.is_integer(self.cells.type) or pa.types.is_floating(self.cells.type))

    @property
    def filled(self) -> Mask:
        return np.asarray(self.cells.is_valid())

    def take(self, rows: Mask) -> Self:
        if rows.all():
            return self
        files = None if self.files is None else self.files[rows]
        written = None if self.written is None else self.written.filter(rows)
        cells, places = self.cells.filter(rows), self.places[rows]
        return replace(self, cells=cells, places=places, files=files, written=written)

    def spans(self) -> list[slice]:
        """Returns a slice of rows for each source file."""
        ends = [] if self.files is None else (np.flatnonzero(np.diff(self.files)) + 1).tolist()
        return [slice(*pair) for pair in pairwise([0, *ends, len(self.places)])]

    def place(self, row: int) -> str:
        return f"{self.units[0 if self.files is None else self.files[row]]} {self.places[row]}"

    def first(self, rows: Mask) -> str:
        """Returns the position of the first of these rows, such as "line 12"."""
        return self.place(int(rows.argmax()))

    def quote(self, rows: Mask) -> str:
        """Returns the first of these cells, quoted and shortened for a message."""
        cell = self.cells[int(rows.argmax())].as_py()
        return "the cell" if cell is None else reprlib.repr(cell)

    def error(self, rows: Mask, problem: str) -> InputError:
        """Returns an error that names the column, and the first of these rows and its value."""
        place = f"Column {self.name!r}, {self.first(rows)}"
        return InputError(f"{place}: {self.quote(rows)} {problem}.")

    def check_no_errors(self) -> None:
        """Raises an error if a cell holds what a spreadsheet writes for a failed formula."""
        if self.is_text and (failed := matches(self.cells, _ERROR)).any():
            if self.cells[int(failed.argmax())].as_py() == UNCALCULATED:
                problem = "is a formula with no value; open the workbook, and save it again"
                raise self.error(failed, problem)
            raise self.error(failed, "is not a number but a formula's error; correct or empty it")


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    notes: Sequence[str] = ()
    semicolons: bool = False
    """Whether the separator was a semicolon, which suggests that the decimal mark is a comma."""
    warning: str = ""
    """A warning that the header may be data. It is added to the notes and to any error."""


def check_limit(count: int, what: str) -> None:
    if count > LIMITS[what]:
        raise InputError(f"The table is past the limit of {LIMITS[what]:,} {what}.")


def clean_text(cells: pa.Array) -> pa.Array:
    """Returns the cells as trimmed text, with null for those that `EMPTY` lists."""
    trimmed = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    return pc.if_else(pc.is_in(trimmed, pa.array(EMPTY)), None, trimmed)


def matches(text: pa.Array, pattern: str) -> Mask:
    """Returns a mask of the cells that match in full. Arrow takes linear time on any input."""
    return np.asarray(pc.match_substring_regex(text, f"^(?:{pattern})$").fill_null(False))
