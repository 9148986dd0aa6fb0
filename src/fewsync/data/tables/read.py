"""Turns a table into `RawData`: its target, its clients and its remaining columns."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from fewsync.core.errors import InputError
from fewsync.data.encoder import Categories, Quantity
from fewsync.data.notes import counted, doubting
from fewsync.data.options import ReadOptions
from fewsync.data.raw import Cells, Labels, RawData, Targets, maybe_rounded
from fewsync.data.splits import Mask
from fewsync.data.tables.joining import join
from fewsync.data.tables.labels import aliases_for, read_labels
from fewsync.data.tables.numbers import NumberReader, are_padded, reader_for
from fewsync.data.tables.selection import select
from fewsync.data.tables.sources import check_options, open_table
from fewsync.data.tables.table import Column, Floats, matches


def read_table(source: Path | pd.DataFrame | dict[str, Path], options: ReadOptions) -> RawData:
    """Reads a table from a file, a DataFrame, or a dict from client names to files."""
    owners = None
    if isinstance(source, dict):
        check_options(source.values(), options)
        table, owners = join(source, options)
        width, options = len(table.columns) + len(options.ignore), replace(options, ignore=())
    else:
        if options.client_column is None:
            options.refuse("max_clients", because="no client_column is named")
        options.check_one_encoding()
        check_options([source], options)
        table = open_table(source, options)
        width = len(table.columns)

    with doubting(table.doubt):
        table, target, client = select(table, options)
        columns = {column.name: column for column in table.columns}
        reader = reader_for(table, options.known_inputs)
        notes = [table.doubt, *table.notes] if table.doubt else list(table.notes)
        targets, rows = _read_targets(columns[target], reader, options)
        if not rows.all():
            lacking, first = counted(int((~rows).sum()), "row"), columns[target].first(~rows)
            notes.append(f"Left out {lacking} with no target, first at {first}.")
        owners = owners if client is None else columns[client]
        clients = None
        if owners is not None:
            clients = _read_clients(owners.take(rows), NumberReader(table))
    features = [column for name, column in columns.items() if name not in (target, client)]
    return RawData(
        Cells(features, rows, reader, unnamed=0 if options.header else width),
        targets,
        clients=clients,
        notes=notes,
        target_name=target,
        clients_name=owners.name if owners else "",
        doubt=table.doubt,
        clients_are_files=owners is not None and client is None,
    )


def _read_targets(
    whole: Column, reader: NumberReader, options: ReadOptions
) -> tuple[Targets, Mask]:
    """Returns the targets of the rows that have one, and a mask of those rows."""
    task, known = (
        options.task or ("classification" if whole.categorical else None),
        options.known_target,
    )
    numbers: Floats | None
    if isinstance(known, Quantity):
        numbers = reader.read_as(whole, known)
    elif known is not None and all(isinstance(label, str) for label in known.labels):
        numbers = None
    else:
        numbers = reader.read(whole, required=task == "regression", labels=task == "classification")
    rows = whole.filled if numbers is None else ~np.isnan(numbers)
    if (size := int(rows.sum())) < 2:
        raise InputError(f"The table has {counted(size, 'row')} with a value for {whole.name!r}.")
    column, numbers = whole.take(rows), None if numbers is None else numbers[rows]
    digits = numbers is not None or (column.is_text and are_padded(column.cells.unique()))
    unit = reader.units.get(whole.name, "")
    classes = partial(_classes, column, numbers, known is not None)
    return Targets(numbers, classes, digits and task is None, unit), rows


def _classes(column: Column, numbers: Floats | None, are_known: bool) -> Labels:
    """Returns the target column as classes, whose values keep their type from the source."""
    _check_not_rounded(column)
    classes = read_labels(column, numbers, ids=are_known)
    if column.boolean:
        return classes._replace(values=tuple(name == "true" for name in classes.names))
    if numbers is not None:
        for kind in (int, float):
            with suppress(ValueError):
                if len(set(values := tuple(map(kind, classes.names)))) == len(values):
                    return classes._replace(values=values)
    if are_known:
        return classes
    found = Categories(column.name, classes.names)
    return classes._replace(aliases=aliases_for(column, found, classes.codes))


def _read_clients(column: Column, reader: NumberReader) -> Labels:
    _check_not_rounded(column)
    numbers = None
    with suppress(InputError):  # Any text can name a client.
        numbers = reader.read(column, labels=True) if not column.categorical else None
    # As numbers, the clients 1.1 and 1.10 would be one, and so would 1E3 and 1000.
    if numbers is not None and ((numbers % 1 > 0).any() or _ids_collide(column, numbers)):
        numbers = None
    clients = read_labels(column, numbers, ids=True)
    if (nobody := clients.codes == len(clients.names)).any():
        raise column.error(nobody, "names no client; fill it in, or delete the row")
    return clients


def _ids_collide(column: Column, numbers: Floats) -> bool:
    """Returns whether one number is spelt in two ways that may be different ids.

    The spellings that programs produce, such as 10, 10.0 and 1.0E+01, do not count as different.
    """
    if not column.is_text:
        return False
    rows = np.isin(numbers, numbers[~matches(column.cells, r"-?(0|[1-9]\d*)(\.\d+(E\+\d+)?)?")])
    names = read_labels(column.take(rows), ids=True).names if rows.any() else ()
    return len(names) > len(set(numbers[rows]))


def _check_not_rounded(column: Column) -> None:
    """Raises an error for long identifiers that another program has rounded to floating point."""
    if column.is_text:
        rounded = matches(column.cells, r"\d(\.\d+)?[eE]\+(1[1-9]|[2-9]\d)")
    else:
        is_float = pa.types.is_floating(column.cells.type)
        rounded = maybe_rounded(np.asarray(column.cells)) & is_float
    if rounded.any():
        raise column.error(
            rounded, "has lost its last digits, so it may stand for several; export it as text"
        )
