"""A path or a DataFrame, as a `Table`."""

import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fewsync.core.errors import InputError
from fewsync.data.files import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, reading
from fewsync.data.tables.delimited import read_delimited
from fewsync.data.tables.limits import check_limit
from fewsync.data.tables.table import Column, Table, clean_name, clean_text
from fewsync.data.tables.workbooks import read_workbook

Source = str | os.PathLike[str] | pd.DataFrame


@dataclass(frozen=True)
class Opening:
    """What the caller has said of how a table is stored."""

    target: str | None
    sheet: str | None
    encoding: str | None
    header: bool
    categories: frozenset[str] = frozenset()
    """Known ones, by `label_key`. A last row that starts with "average" may then be data."""

    def check_applies(self, sources: Sequence[Source]) -> None:
        """Refuse an option that every one of the sources would ignore."""
        kinds = set(map(_kind, sources))
        if self.sheet is not None and "workbook" not in kinds:
            raise InputError("sheet does not apply, because the data is not a workbook.")
        if self.encoding is not None and "text" not in kinds:
            raise InputError("encoding does not apply, because the data is not a text file.")
        if not self.header and not kinds & {"text", "workbook"}:
            raise InputError("header does not apply, because the data names its own columns.")


def open_table(source: Source, how: Opening) -> Table:
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    path = Path(source).expanduser()
    with reading(path):
        if not path.is_file():
            raise InputError("it is not a file" if path.exists() else "there is no such file")
        check_limit(path.stat().st_size, "bytes")
        match _kind(path):
            case "parquet":
                return _from_parquet(path)
            case "workbook":
                return read_workbook(path, how.target, how.header, how.sheet, how.categories)
        return read_delimited(path, how.target, how.header, how.encoding, how.categories)


def has_own_names(source: Source) -> bool:
    return _kind(source) in ("frame", "parquet")


def _kind(source: Source) -> str:
    if isinstance(source, pd.DataFrame):
        return "frame"
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A table is a path or a pandas DataFrame, not {type(source).__name__}.")
    suffix = Path(source).suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return "workbook"
    return "parquet" if suffix in PARQUET_SUFFIXES else "text"


def _from_frame(frame: pd.DataFrame) -> Table:
    check_limit(frame.shape[1], "columns")
    check_limit(frame.size, "cells")
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        unnamed: list[Hashable] = [
            level for level, name in enumerate(frame.index.names) if name is None
        ]
        frame = frame.droplevel(unnamed).reset_index(allow_duplicates=True)
    arrays = []
    for _, series in frame.items():
        if (
            isinstance(series.dtype, pd.CategoricalDtype)
            and series.dtype.categories.dtype == "interval"
        ):
            series = series.cat.rename_categories(str)  # What `pd.cut` gives.
        try:
            arrays.append(pa.array(series, from_pandas=True))
        except (pa.ArrowException, OverflowError):  # Objects of several types.
            arrays.append(pa.array(series.astype(object).map(str, na_action="ignore")))
    categorical = [isinstance(dtype, pd.CategoricalDtype) for dtype in frame.dtypes]
    return _from_arrays(list(frame.columns), arrays, categorical)


def _from_parquet(path: Path) -> Table:
    metadata = pq.read_metadata(path)
    check_limit(metadata.num_columns, "columns")
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    chunks = [group.column(column) for group in groups for column in range(group.num_columns)]
    check_limit(sum(chunk.num_values for chunk in chunks), "cells")
    check_limit(sum(chunk.total_uncompressed_size for chunk in chunks), "bytes")
    # Repeated text stays in its dictionary until its full size has been checked.
    with pq.ParquetFile(path, read_dictionary={chunk.path_in_schema for chunk in chunks}) as file:
        table = file.read()
    names = [re.sub(r"^__index_level_\d+__$", "", name) for name in table.column_names]
    categorical = [pa.types.is_dictionary(kind) for kind in pq.read_schema(path).types]
    return _from_arrays(names, table.columns, categorical)


def _from_arrays(
    names: Sequence[object], arrays: Sequence[pa.Array], categorical: Sequence[bool]
) -> Table:
    places = np.arange(1, len(arrays[0]) + 1 if arrays else 0)
    columns, size = [], 0
    for name, array, declared in zip(names, arrays, categorical, strict=True):
        cells = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        boolean = pa.types.is_boolean(cells.type)
        if pa.types.is_dictionary(cells.type):
            values = _plain(cells.dictionary)
            if pa.types.is_large_string(values.type):
                size += pc.sum(pc.binary_length(values).take(cells.indices), min_count=0).as_py()
                check_limit(size, "bytes")
            cells = values.take(cells.indices)
        else:
            cells = _plain(cells)
        columns.append(Column(clean_name(name), cells, places, ("row",), declared, None, boolean))
    return Table(columns)


def _plain(cells: pa.Array) -> pa.Array:
    """Numbers and text in the forms that a CSV file gives. Dates and lists are left alone."""
    kind = cells.type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        numbers = cells.cast(pa.float64())
        return pc.if_else(pc.is_nan(numbers), None, numbers)
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return pa.nulls(len(cells), pa.binary())
    if str(kind) in ("string", "large_string", "string_view", "bool", "null"):
        return clean_text(cells)
    return cells
