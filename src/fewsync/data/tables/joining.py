"""Joins the clients' tables into one, so that each column is encoded alike for all clients."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.encoder import Categories, Columns, Quantity
from fewsync.data.files import WrongEncodingError, reading, wrong_encoding
from fewsync.data.notes import doubting, listing
from fewsync.data.options import ReadOptions
from fewsync.data.raw import maybe_rounded
from fewsync.data.spellings import fold
from fewsync.data.tables.numbers import reader_for
from fewsync.data.tables.selection import select
from fewsync.data.tables.sources import open_table
from fewsync.data.tables.table import Column, Table, check_limit

_MAX_NOTES = 20


def join(sites: dict[str, Path], options: ReadOptions) -> tuple[Table, Column]:
    """Returns a table of every file's rows, without ignored columns, and each row's client."""
    labels = _labels(list(sites.values()))
    tables, cells = list[dict[str, Column]](), 0
    notes: dict[str, list[str]] = {}
    offered: set[str] = set()
    encodings = _encodings(sites, labels, options)
    for label, path, encoding in zip(labels, sites.values(), encodings, strict=True):
        try:
            table = open_table(path, replace(options, encoding=encoding))
        except InputError as error:
            if isinstance(error.__cause__, WrongEncodingError):
                with reading(path):
                    raise wrong_encoding(encoding, "CSV UTF-8", label) from None
            raise
        names = {column.name for column in table.columns if column.name}
        offered |= names
        # A column that only some of the files have can be ignored.
        own = tuple(name for name in options.ignore if fold(name) in map(fold, names))
        with reading(path), doubting(table.doubt):
            table, _, _ = select(table, replace(options, ignore=own))
            if not len(table.columns[0].places):
                raise InputError("it has no rows")
            # Each site has its own way to write a number.
            columns = _with_points(table, options)
            tables.append(_aligned(columns, tables[0], labels[0]) if tables else columns)
        cells += len(columns) * len(table.columns[0].places)
        check_limit(cells, "cells")
        for note in filter(None, (table.doubt, *table.notes)):
            notes.setdefault(note, []).append(label)
    for name in options.ignore:
        if fold(name) not in map(fold, offered):
            raise unknown_name("column", name, offered)

    firsts = [next(iter(table.values())) for table in tables]
    places = np.concatenate([column.places for column in firsts])
    files = np.repeat(np.arange(len(firsts)), [len(column.places) for column in firsts])
    units = tuple(f"{label}, {own.units[0]}" for label, own in zip(labels, firsts, strict=True))
    joined = []
    for name in list(tables[0]):
        parts = [table.pop(name) for table in tables]
        categorical = any(part.categorical for part in parts)
        boolean = all(part.boolean for part in parts)
        written = None
        if any(part.written is not None for part in parts):
            written = _stacked([replace(part, cells=part.written or part.cells) for part in parts])
        stacked = _stacked(parts)
        joined.append(Column(name, stacked, places, units, categorical, files, boolean, written))
    clients = pa.array(list(sites), pa.large_string()).take(files)
    said = [f"{listing(where, 3)}: {note}" for note, where in notes.items()]
    return Table(joined, said[:_MAX_NOTES]), Column("files", clients, places, units, True, files)


def _encodings(sites: dict[str, Path], labels: list[str], options: ReadOptions) -> list[str | None]:
    """Returns each file's encoding, which may be given under the client's name or the file's."""
    if not (given := options.encodings_by_file()):
        return [options.encoding] * len(sites)
    index_of = {name: at for names in (sites, labels) for at, name in enumerate(names)}
    encodings: list[str | None] = [None] * len(sites)
    for name, encoding in given.items():
        if name not in index_of:
            raise unknown_name("file", name, labels)
        encodings[index_of[name]] = encoding
    return encodings


def _with_points(table: Table, options: ReadOptions) -> dict[str, Column]:
    """Returns the table's columns by name, with numbers rewritten to use a decimal point."""
    reader, known = reader_for(table, options.known_inputs), options.known_inputs
    settled = {fold(c.name): c for c in known.columns} if isinstance(known, Columns) else {}
    if options.known_target is not None:
        settled[fold(options.target)] = options.known_target
    columns = {}
    for column in table.columns:
        was = settled.get(fold(column.name))
        is_number = was is None or isinstance(was, Quantity)
        if was is options.known_target and isinstance(was, Categories):
            is_number = not any(isinstance(label, str) for label in was.labels)
        quantity = was if isinstance(was, Quantity) else None
        columns[column.name] = reader.with_points(column, quantity) if is_number else column
    return columns


def _labels(paths: list[Path]) -> list[str]:
    """Returns each file's name for messages, with its folder if the files are in several."""
    apart = len({path.parent for path in paths}) > 1
    return [f"{path.parent.name}/{path.name}" if apart else path.name for path in paths]


def _aligned(columns: dict[str, Column], first: dict[str, Column], label: str) -> dict[str, Column]:
    """Returns `columns` under their names in the first file, whatever their order and case."""
    spelt = {fold(name): name for name in first if name not in columns}
    aligned = {
        name if name in first else spelt.pop(fold(name), name): column
        for name, column in columns.items()
    }
    lacking = [name for name in first if name not in aligned]
    extra = [name for name in aligned if name not in first]
    if lacking or extra:
        differences = [f"lacks {listing(lacking)}"] * bool(lacking)
        differences += [f"has {listing(extra)}"] * bool(extra)
        raise InputError(
            f"unlike {label}, it {' and '.join(differences)}; give every client's file the same "
            "columns, or ignore those"
        )
    return aligned


def _has_long_numbers(column: Column) -> bool:
    """Returns whether a cast to another numeric type could merge two of the column's values."""
    return bool(maybe_rounded(np.asarray(column.cells.cast(pa.float64(), safe=False))).any())


def _stacked(parts: list[Column]) -> pa.Array:
    kinds = {part.cells.type for part in parts}
    if len(kinds) == 1:
        kind = kinds.pop()
    elif all(part.is_numeric and not _has_long_numbers(part) for part in parts):
        kind = pa.int64() if all(map(pa.types.is_integer, kinds)) else pa.float64()
    elif all(p.is_numeric or p.is_text or pa.types.is_temporal(p.cells.type) for p in parts):
        kind = pa.large_string()
    else:
        return pa.nulls(sum(len(part.places) for part in parts), pa.binary())
    return pa.concat_arrays([part.cells.cast(kind, safe=False) for part in parts])
