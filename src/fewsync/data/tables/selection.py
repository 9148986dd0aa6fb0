"""Finds the columns that the caller has named, and drops those that are not wanted."""

from collections.abc import Collection
from dataclasses import replace

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.encoder import Columns
from fewsync.data.notes import listing
from fewsync.data.options import ReadOptions
from fewsync.data.spellings import clean_name, fold
from fewsync.data.tables.table import Table


def select(table: Table, options: ReadOptions) -> tuple[Table, str, str | None]:
    """Returns the table without ignored or unnamed columns, and two of its column names.

    The names are those of the target and of the client column, as the table spells them.
    """
    names = dict.fromkeys(column.name for column in table.columns if column.name)
    if options.target is None:
        raise InputError(
            f"Name the target, the column to predict: one of {listing([*names], 100)}."
        )
    target = _find(options.target, names)
    client = None if options.client_column is None else _find(options.client_column, names)
    if target == client:
        raise InputError(f"{target!r} cannot be both the target and the client column.")
    ignored = {_find(name, names) for name in options.ignore}
    if isinstance(known := options.known_inputs, Columns):
        features = {fold(column.name) for column in known.columns}
        exact = {column.name for column in known.columns}
        for name in (target, client, *ignored):
            if name in exact:
                raise InputError(
                    f"{name!r} is encoded as a feature, so it cannot be the target, the client "
                    "column or ignored. Leave that setting out, or edit the schema."
                )
        ignored |= {name for name in names if fold(name) not in features}
    declared = {_find(name, names) for name in options.categorical}
    columns = [replace(c, categorical=True) if c.name in declared else c for c in table.columns]
    return _without(replace(table, columns=columns), {target, client}, ignored), target, client


def _find(wanted: str, names: Collection[str]) -> str:
    """Returns `wanted` if it is among `names`, or else the one name that differs only in case."""
    wanted = clean_name(wanted)
    if wanted in names:
        return wanted
    alike = {name for name in names if fold(name) == fold(wanted)}
    if len(alike) != 1:
        raise unknown_name("column", wanted, names)
    return alike.pop()


def _without(table: Table, roles: set[str | None], ignored: set[str]) -> Table:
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
