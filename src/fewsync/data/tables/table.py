"""Named columns of cells, each of which remembers where it stood in the source."""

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
from fewsync.data.raw import Mask

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

LIMITS = {
    "bytes": 2_000_000_000,
    "characters in a line": 10_000_000,
    "columns": 50_000,
    "cells": 200_000_000,
    "encoded values (rows × features)": 500_000_000,
}

# These never name anything, so they are empty in any column.
EMPTY = ("", "?", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", r"\N")
UNCALCULATED = "#UNCALCULATED"
"""Stands for a workbook's formula that has no saved value."""
_ERROR = rf"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!)|Err:5\d\d|{UNCALCULATED}"


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.Array
    """Null where empty. Text has no spaces around it."""
    places: Integers
    """The number of each cell's line or row, from 1."""
    units: tuple[str, ...] = ("line",)
    """What `places` count, for each file that the rows come from."""
    categorical: bool = False
    """Whether the source says that these are categories, even if they look like numbers."""
    files: Integers | None = None
    """For each cell an index into `units`, if there are several."""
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
        """The rows of each file."""
        ends = [] if self.files is None else (np.flatnonzero(np.diff(self.files)) + 1).tolist()
        return [slice(*pair) for pair in pairwise([0, *ends, len(self.places)])]

    def place(self, row: int) -> str:
        return f"{self.units[0 if self.files is None else self.files[row]]} {self.places[row]}"

    def first(self, rows: Mask) -> str:
        """Where the first of these rows is, such as "line 12"."""
        return self.place(int(rows.argmax()))

    def quote(self, rows: Mask) -> str:
        """The first of these cells, shortened."""
        cell = self.cells[int(rows.argmax())].as_py()
        return "the cell" if cell is None else reprlib.repr(cell)

    def error(self, rows: Mask, problem: str) -> InputError:
        place = f"Column {self.name!r}, {self.first(rows)}"
        return InputError(f"{place}: {self.quote(rows)} {problem}.")

    def check_no_errors(self) -> None:
        """Refuse what a spreadsheet writes where a formula has failed."""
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
    """Spreadsheets separate with semicolons where the decimal mark is a comma."""
    doubt: str = ""
    """A sentence on why the columns' names may be wrong, for a note and for any error."""


def check_limit(count: int, what: str) -> None:
    if count > LIMITS[what]:
        raise InputError(f"The table is past the limit of {LIMITS[what]:,} {what}.")


def clean_text(cells: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    return pc.if_else(pc.is_in(trimmed, pa.array(EMPTY)), None, trimmed)


def matches(text: pa.Array, pattern: str) -> Mask:
    """Which cells match as a whole. Arrow's engine takes linear time on any input."""
    return np.asarray(pc.match_substring_regex(text, f"^(?:{pattern})$").fill_null(False))
