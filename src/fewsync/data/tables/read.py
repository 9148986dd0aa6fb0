"""A table as raw data: its target, its clients, and the columns that are left."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fewsync.core.errors import InputError
from fewsync.data.notes import counted, doubting
from fewsync.data.options import ReadOptions, TaskKind
from fewsync.data.raw import Cells, Labels, Mask, RawData, Targets
from fewsync.data.tables.joining import join
from fewsync.data.tables.labels import like_codes, read_labels
from fewsync.data.tables.numbers import NumberReader, are_padded
from fewsync.data.tables.selection import select
from fewsync.data.tables.sources import check_options, open_table
from fewsync.data.tables.table import Column, Floats


def read_table(source: Path | pd.DataFrame | dict[str, Path], options: ReadOptions) -> RawData:
    """From a file, a DataFrame, or each client's file by name."""
    owners = None
    if isinstance(source, dict):
        check_options(source.values(), options)
        table, owners = join(source, options)
        width, options = len(table.columns) + len(options.ignore), replace(options, ignore=())
    else:
        if options.client_column is None:
            options.refuse("max_clients", because="no client_column is named")
        check_options([source], options)
        table = open_table(source, options)
        width = len(table.columns)

    with doubting(table.doubt):
        table, target, client = select(table, options)
        columns, reader = {column.name: column for column in table.columns}, NumberReader(table)
        notes = [table.doubt, *table.notes] if table.doubt else list(table.notes)
        targets, rows = _read_targets(columns[target], reader, options.task)
        if not rows.all():
            lacking, first = counted(int((~rows).sum()), "row"), columns[target].first(~rows)
            notes.append(f"Left out {lacking} with no target, first at {first}.")
        owners = owners if client is None else columns[client]
        clients = None
        if owners is not None:
            clients = _read_clients(owners.take(rows), reader, options.merge_clients)
    features = [column for name, column in columns.items() if name not in (target, client)]
    return RawData(
        Cells(features, rows, reader, unnamed=0 if options.header else width),
        targets,
        clients=clients,
        notes=notes,
        target_name=target,
        clients_name=owners.name if owners else "",
        doubt=table.doubt,
    )


def _read_targets(
    whole: Column, reader: NumberReader, task: TaskKind | None
) -> tuple[Targets, Mask]:
    """Those of the rows that have one, and which rows those are."""
    task = task or ("classification" if whole.categorical else None)
    numbers = reader.read(whole, required=task == "regression", labels=task == "classification")
    rows = whole.filled if numbers is None else ~np.isnan(numbers)
    if (size := int(rows.sum())) < 2:
        raise InputError(f"The table has {counted(size, 'row')} with a value for {whole.name!r}.")
    column, numbers = whole.take(rows), None if numbers is None else numbers[rows]
    digits = numbers is not None or (column.is_text and are_padded(column.cells.unique()))
    return Targets(numbers, lambda: _classes(column, numbers), digits and task is None), rows


def _classes(column: Column, numbers: Floats | None) -> Labels:
    """With the type that they have in the source."""
    classes = read_labels(column, numbers)
    if column.boolean:
        return classes._replace(values=tuple(name == "true" for name in classes.names))
    if numbers is not None:
        for kind in (int, float):
            with suppress(ValueError):
                return classes._replace(values=tuple(map(kind, classes.names)))
    return classes


def _read_clients(column: Column, reader: NumberReader, merge: bool) -> Labels:
    numbers = None
    with suppress(InputError):  # Any text can name a client.
        numbers = reader.read(column)
    # As numbers, the clients 1.1 and 1.10 would be one, and so would 1E3 and 1000.
    if numbers is not None and (
        (numbers % 1 > 0).any() or (not merge and _codes_collide(column, numbers))
    ):
        numbers = None
    clients = read_labels(column, numbers)
    if (nobody := clients.codes == len(clients.names)).any():
        raise column.error(nobody, "names no client; fill it in, or delete the row")
    return clients


def _codes_collide(column: Column, numbers: Floats) -> bool:
    rows = np.isin(numbers, numbers[like_codes(column)])
    return bool(rows.any()) and len(read_labels(column.take(rows)).names) > len(set(numbers[rows]))
