"""From a table and the roles of its columns to `Splits`."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.holdout import held_out
from fewsync.data.splits import Owners, Splits
from fewsync.data.tables import features
from fewsync.data.tables.features import Feature
from fewsync.data.tables.labels import Labels, read_labels
from fewsync.data.tables.limits import check_limit
from fewsync.data.tables.numbers import NumberReader
from fewsync.data.tables.sources import Source, open_table
from fewsync.data.tables.summaries import ends_in_sum
from fewsync.data.tables.table import Column, Mask, Table, clean_name, counted, fold, listing
from fewsync.data.tables.targets import TASKS, Target

_MAX_COLUMN_NOTES = 40


def read_table(
    source: Source,
    *,
    target: str | None,
    client_column: str | None = None,
    ignore: Iterable[str] = (),
    task: str | None = None,
    test_share: float = 0.2,
) -> Splits:
    """Read a CSV, TSV or Parquet file, or a DataFrame. The result's `notes` say how.

    Args:
        source: A path or a pandas DataFrame.
        target: The column to predict. Rows where it is empty are left out.
        client_column: The column that says whose each row is.
        ignore: Columns that are not to be features.
        task: "classification" or "regression". By default it is inferred from the target.
        test_share: The share of the rows, or of each client's, to hold out.
    """
    if task is not None and task not in TASKS:
        raise unknown_name("task", task, TASKS)
    table = open_table(source, target)
    names = dict.fromkeys(column.name for column in table.columns if column.name)
    if target is None:
        raise InputError(
            f"Name the target, the column to predict: one of {listing([*names], 100)}."
        )
    target = _find(target, names)
    client = None if client_column is None else _find(client_column, names)
    if target == client:
        raise InputError(f"{target!r} cannot be both the target and the client column.")
    ignored = {_find(name, names) for name in ([ignore] if isinstance(ignore, str) else ignore)}
    table = _select(table, {target, client}, ignored)
    columns = {column.name: column for column in table.columns}
    reader = NumberReader(table)
    notes = list(table.notes)

    target_column = columns.pop(target)
    outcome, rows = Target.read(target_column, reader, task)
    size = int(rows.sum())
    if size < 2:
        raise InputError(f"The table has {counted(size, 'row')} with a value for {target!r}.")
    if not rows.all():
        lacking = counted(len(rows) - size, "row")
        notes.append(f"Left out {lacking} with no target, first at {target_column.first(~rows)}.")
    clients = None if client is None else _read_clients(columns.pop(client).take(rows), reader)
    test = held_out(size, test_share, None if clients is None else clients.codes)
    train = ~test

    inputs = _read_features(columns.values(), reader, rows, train, outcome)
    targets, class_names, target_note = outcome.encode(train)
    notes.append(f"{target}: {target_note}")
    if clients is not None:
        count = counted(len(clients.names), "client")
        notes.append(f"{client}: {count}: {listing(clients.names)}{clients.remark}")
    notes += _describe(inputs)
    if not any(feature.width for feature in inputs.values()):
        raise InputError("\n".join(["No column is left to learn from.", *notes]))

    training, testing = (
        (features.assemble(list(inputs.values()), part), targets[torch.from_numpy(part)])
        for part in (train, test)
    )
    return Splits(
        training,
        testing,
        classes=len(class_names) or None,
        class_names=class_names,
        owners=clients and Owners(clients.names, clients.codes[train], clients.codes[test]),
        notes=tuple(notes),
    )


def _find(wanted: str, names: Collection[str]) -> str:
    """The column of that name, or else the only one that differs from it just in case."""
    wanted = clean_name(wanted)
    if wanted in names:
        return wanted
    alike = {name for name in names if fold(name) == fold(wanted)}
    if len(alike) != 1:
        raise unknown_name("column", wanted, names)
    return alike.pop()


def _select(table: Table, roles: set[str | None], ignored: set[str]) -> Table:
    """Drop the columns that are ignored or have no name, and check the rest."""
    notes, dropped = list(table.notes), ignored - roles
    if dropped:
        notes.append(f"Ignored {listing(sorted(dropped))}.")
    positions: dict[str, int] = {}
    unnamed = []
    for position, column in enumerate(table.columns, 1):
        if not column.name:
            unnamed += [str(position)] if column.filled.any() else []
        elif column.name in positions:
            raise InputError(
                f"Columns {positions[column.name]} and {position} are both named "
                f"{column.name!r} in the header. Rename or delete one."
            )
        elif column.name not in dropped:
            positions[column.name] = position
        if column.name in roles and not (column.is_text or column.is_numeric):
            raise InputError(f"Column {column.name!r} must hold numbers or text.")
    if unnamed:
        notes.append(f"Left out for having no name: column {', '.join(unnamed[:10])}.")
    return replace(table, columns=[table.columns[at - 1] for at in positions.values()], notes=notes)


def _read_clients(column: Column, reader: NumberReader) -> Labels:
    numbers = None
    with suppress(InputError):  # Any text can name a client.
        numbers = reader.read(column)
    # As numbers, the clients 1.1 and 1.10 would be one.
    clients = read_labels(column, None if numbers is None or (numbers % 1 > 0).any() else numbers)
    if (nobody := clients.codes == len(clients.names)).any():
        raise column.error(nobody, "names no client; fill it in, or delete the row")
    return clients


def _read_features(
    columns: Iterable[Column], reader: NumberReader, rows: Mask, train: Mask, target: Target
) -> dict[str, Feature]:
    read, width = {}, 0
    sums = [] if target.numbers is None else [ends_in_sum(target.numbers)]
    for whole_column in columns:
        column = whole_column.take(rows)
        if (feature := features.unusable(column)) is None:
            numbers = None if features.is_named_as_id(column) else reader.read(column)
            if numbers is None:
                feature = features.from_categories(column, train)
            else:
                feature = features.from_numbers(numbers, train, len(rows))
                sums += [] if np.isnan(numbers[-1]) else [ends_in_sum(numbers)]
        read[column.name] = feature
        width += feature.width
        check_limit(width * len(train), "encoded values (rows × features)")
    if 2 * sum(sums) > len(sums):
        last = f"{target.column.unit} {target.column.places[-1]}"
        raise InputError(f"The numbers in {last} are the totals of those above. Delete it.")
    return read


def _describe(inputs: dict[str, Feature]) -> list[str]:
    lines = {name: f"{name}: {f.kind}{f.detail}{f.remark}" for name, f in inputs.items()}
    if len(lines) <= _MAX_COLUMN_NOTES:
        return list(lines.values())
    kinds = defaultdict(list)
    for name, feature in inputs.items():
        kinds[feature.kind].append(name)
    remarks = [lines[name] for name, feature in inputs.items() if feature.remark]
    return [f"{listing(names)}: {kind}" for kind, names in kinds.items()] + remarks[
        :_MAX_COLUMN_NOTES
    ]
