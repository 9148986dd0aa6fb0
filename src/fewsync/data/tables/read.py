"""From a table and the roles of its columns to `Splits`."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.encoder import Columns, Encoder
from fewsync.data.holdout import held_out
from fewsync.data.splits import Owners, Splits
from fewsync.data.tables import features
from fewsync.data.tables.features import Feature
from fewsync.data.tables.joining import join
from fewsync.data.tables.labels import Labels, like_codes, read_labels
from fewsync.data.tables.limits import check_limit
from fewsync.data.tables.new_rows import encode_columns
from fewsync.data.tables.numbers import NumberReader
from fewsync.data.tables.selection import doubting, select
from fewsync.data.tables.sources import Opening, Source, open_table
from fewsync.data.tables.summaries import ends_in_sum
from fewsync.data.tables.table import Column, Floats, Mask, Table, counted, listing
from fewsync.data.tables.targets import TASKS, Target

_MAX_COLUMN_NOTES = 40


def read_table(
    source: Source | dict[str, Path],
    *,
    target: str | None,
    client_column: str | None = None,
    ignore: Iterable[str] = (),
    task: str | None = None,
    test_share: float = 0.2,
    sheet: str | None = None,
    encoding: str | None = None,
    header: bool = True,
    merge_clients: bool = False,
    known: Columns | None = None,
) -> Splits:
    """Read a table's file, a DataFrame, or each client's file by name. `data.read` has the rest."""
    if task is not None and task not in TASKS:
        raise unknown_name("task", task, TASKS)
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    how = Opening(target, sheet, encoding, header)
    owners = None
    if isinstance(source, dict):
        how.check_applies(list(source.values()))
        table, owners = join(source, how, client_column, ignored)
        width, ignored = len(table.columns) + len(ignored), []
    else:
        how.check_applies([source])
        table = open_table(source, how)
        width = len(table.columns)
    with doubting(table):
        table, target, client = select(table, target, client_column, ignored)
        columns = {column.name: column for column in table.columns}
        owners = owners if client is None else columns.pop(client)
        unnamed = 0 if header else width
        return _encode(
            table, columns, target, owners, task, test_share, merge_clients, known, unnamed
        )


def _encode(
    table: Table,
    columns: dict[str, Column],
    target: str,
    owners: Column | None,
    task: str | None,
    test_share: float,
    merge_clients: bool,
    known: Columns | None,
    unnamed: int,
) -> Splits:
    reader = NumberReader(table)
    notes = [table.doubt, *table.notes] if table.doubt else list(table.notes)

    target_column = columns.pop(target)
    outcome, rows = Target.read(target_column, reader, task)
    size = int(rows.sum())
    if size < 2:
        raise InputError(f"The table has {counted(size, 'row')} with a value for {target!r}.")
    if not rows.all():
        lacking = counted(len(rows) - size, "row")
        notes.append(f"Left out {lacking} with no target, first at {target_column.first(~rows)}.")
    clients = None if owners is None else _read_clients(owners.take(rows), reader, merge_clients)
    test = held_out(size, test_share, None if clients is None else clients.codes)
    train = ~test

    if known is None:
        inputs = _read_features(columns.values(), reader, rows, train, outcome)
        known = Columns(tuple(f.encoding for f in inputs.values() if f.encoding), unnamed)
    else:
        inputs = encode_columns((column.take(rows) for column in columns.values()), known, reader)
    targets, encoding, target_note = outcome.encode(train)
    notes.append(f"{target}: {target_note}")
    if owners is not None and clients is not None:
        count = counted(len(clients.names), "client")
        notes.append(f"{owners.name}: {count}: {listing(clients.names)}{clients.remark}")
    notes += _describe(inputs)
    if not any(feature.width for feature in inputs.values()):
        raise InputError("\n".join(["No column is left to learn from.", *notes]))

    training, testing = (
        (features.assemble(list(inputs.values()), part), encoding.targets(targets.values[part]))
        for part in (train, test)
    )
    return Splits(
        training,
        testing,
        classes=len(targets.class_names) or None,
        class_names=targets.class_names,
        owners=clients and Owners(clients.names, clients.codes[train], clients.codes[test]),
        notes=tuple(notes),
        encoder=Encoder(known, encoding),
    )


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


def _read_features(
    columns: Iterable[Column], reader: NumberReader, rows: Mask, train: Mask, target: Target
) -> dict[str, Feature]:
    read, width = {}, 0
    spans = target.column.spans()
    # For each file: whether each of its columns of numbers ends in a sum.
    sums = [[] if target.numbers is None else [ends_in_sum(target.numbers[s])] for s in spans]
    for whole_column in columns:
        column = whole_column.take(rows)
        if (feature := features.unusable(column)) is None:
            numbers = None if features.is_named_as_id(column) else reader.read(column)
            if numbers is None:
                feature = features.from_categories(column, train)
            else:
                if features.are_row_numbers(numbers, column, whole_column):
                    feature = Feature("left out (row numbers)")
                else:
                    feature = features.from_numbers(column, numbers, train)
                for span, found in zip(spans, sums, strict=True):
                    found += [] if np.isnan(numbers[span][-1]) else [ends_in_sum(numbers[span])]
        read[column.name] = feature
        width += feature.width
        check_limit(width * len(train), "encoded values (rows × features)")
    for span, found in zip(spans, sums, strict=True):
        if 2 * sum(found) > len(found):
            last = target.column.place(span.stop - 1)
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
