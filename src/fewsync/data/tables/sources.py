"""Opens a file or a DataFrame as a `Table`."""

import re
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fewsync.core.errors import InputError
from fewsync.data.files import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, reading
from fewsync.data.options import ReadOptions
from fewsync.data.raw import maybe_rounded
from fewsync.data.spellings import clean_name
from fewsync.data.tables.delimited import read_delimited
from fewsync.data.tables.table import Column, Table, check_limit, clean_text
from fewsync.data.tables.workbooks import read_workbook


def open_table(source: Path | pd.DataFrame, options: ReadOptions) -> Table:
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    with reading(source):
        if not source.is_file():
            raise InputError("it is not a file")
        check_limit(source.stat().st_size, "bytes")
        match _kind(source):
            case "typed":
                return _from_parquet(source)
            case "workbook":
                return read_workbook(source, options)
        return read_delimited(source, options)


def check_options(sources: Iterable[Path | pd.DataFrame], options: ReadOptions) -> None:
    """Raises an error for an option that every one of the sources would ignore."""
    kinds = set(map(_kind, sources))
    if "workbook" not in kinds:
        options.refuse("sheet", because="the data is not a workbook")
    if "text" not in kinds:
        options.refuse("encoding", because="the data is not a text file")
    if kinds == {"typed"}:
        options.refuse("header", because="the data names its own columns")


def has_own_names(source: Path | pd.DataFrame) -> bool:
    """Returns whether the source always names its columns, as DataFrames and Parquet files do."""
    return _kind(source) == "typed"


def _kind(source: Path | pd.DataFrame) -> str:
    if isinstance(source, pd.DataFrame) or source.suffix.lower() in PARQUET_SUFFIXES:
        return "typed"
    return "workbook" if source.suffix.lower() in WORKBOOK_SUFFIXES else "text"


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
    """Converts numbers and text to the forms that a CSV file gives, but not dates or lists."""
    kind = cells.type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        numbers = cells.cast(pa.float64())
        if pa.types.is_decimal(kind) and maybe_rounded(np.asarray(numbers)).any():
            return clean_text(cells)  # Databases export long identifiers as decimals.
        return pc.if_else(pc.is_nan(numbers), None, numbers)
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return pa.nulls(len(cells), pa.binary())
    if str(kind) in ("string", "large_string", "string_view", "bool", "null"):
        return clean_text(cells)
    return cells
