"""Turns a table into `RawData`: its target, its clients and its remaining columns.

If each client has its own file, the tables are first joined into one, so that each column is
encoded alike for all clients.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.encoder import Categories, Columns, Quantity
from fewsync.data.files import WrongEncodingError, reading, wrong_encoding
from fewsync.data.notes import counted, listing, with_warning
from fewsync.data.options import ReadOptions
from fewsync.data.raw import Cells, Labels, RawData, Targets, maybe_rounded
from fewsync.data.spellings import clean_name, fold
from fewsync.data.splits import Mask
from fewsync.data.tables.labels import aliases_for, read_labels
from fewsync.data.tables.numbers import NumberReader, are_padded, reader_for
from fewsync.data.tables.sources import check_options, has_own_names, open_table
from fewsync.data.tables.table import Column, Floats, Table, check_limit, matches

_MAX_NOTES = 20
_T = TypeVar("_T")


def read_table(source: Path | pd.DataFrame | dict[str, Path], options: ReadOptions) -> RawData:
    """Reads a table from a file, a DataFrame, or a dict from client names to files."""
    owners = None
    if isinstance(source, dict):
        check_options(source.values(), options)
        table, owners = join(source, options)
        width, options = len(table.columns) + len(options.ignore), replace(options, ignore=())
    elif options.site is not None:
        table = _open_site_table(source, options)
        width, options = len(table.columns), _for_columns(table, options)
    else:
        if options.client_column is None:
            options.refuse("max_clients", because="no client_column is named")
        options.check_one_encoding()
        check_options([source], options)
        table = open_table(source, options)
        width = len(table.columns)

    with with_warning(table.warning):
        table, target, client = select(table, options)
        columns = {column.name: column for column in table.columns}
        reader = reader_for(table, options.known_inputs)
        notes = [table.warning, *table.notes] if table.warning else list(table.notes)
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
        Cells(features, rows, reader, 0 if options.header else width, options.ignore),
        targets,
        clients=clients,
        notes=notes,
        target_name=target,
        clients_name=owners.name if owners else "",
        warning=table.warning,
        clients_are_files=owners is not None and client is None,
    )


def _open_site_table(source: Path | pd.DataFrame, options: ReadOptions) -> Table:
    """Opens a site's table. An option about another format is no error: other sites may need it."""
    table, known = open_table(source, options), options.known_inputs
    width = known.unnamed if isinstance(known, Columns) and not options.header else 0
    if width and not has_own_names(source) and len(table.columns) != width:
        raise InputError(
            f"With no header, the rows need all {width} columns of the study, including any client "
            f"column. These have {len(table.columns)}."
        )
    return table


def _check_columns(present: Collection[str], needed: Iterable[str]) -> None:
    """Raises an error that names all the `needed` columns that a site's table lacks."""
    own = set(map(fold, present))
    if missing := [name for name in dict.fromkeys(needed) if fold(name) not in own]:
        raise InputError(
            f"The table lacks {counted(len(missing), 'column')} that the study needs: "
            f"{listing(missing, 100)}. It has {listing(list(present), 100)}."
        )


def _for_columns(table: Table, options: ReadOptions) -> ReadOptions:
    """Checks a site's columns, and returns `options` without those that the site need not have."""
    names = [column.name for column in table.columns if column.name]
    known = options.known_inputs.columns if isinstance(options.known_inputs, Columns) else ()
    needed = [options.target, *(column.name for column in known)]
    with with_warning(table.warning):
        _check_columns(names, filter(None, needed))
    own = set(map(fold, names))
    client = options.client_column
    return replace(
        options,
        client_column=client if client is not None and fold(client) in own else None,
        ignore=tuple(name for name in options.ignore if fold(name) in own),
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
    classes = partial(read_classes, column, numbers, known is not None)
    return Targets(numbers, classes, digits and task is None, unit), rows


def read_classes(column: Column, numbers: Floats | None, are_known: bool) -> Labels:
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
        with reading(path), with_warning(table.warning):
            table, _, _ = select(table, replace(options, ignore=own))
            if not len(table.columns[0].places):
                raise InputError("it has no rows")
            # Each site has its own way to write a number.
            columns = _with_points(table, options)
            tables.append(aligned(columns, tables[0], labels[0]) if tables else columns)
        cells += len(columns) * len(table.columns[0].places)
        check_limit(cells, "cells")
        for note in filter(None, (table.warning, *table.notes)):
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
    known = options.known_inputs
    reader = reader_for(table, known)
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


def aligned(columns: dict[str, _T], first: Collection[str], label: str) -> dict[str, _T]:
    """Returns `columns` under their names in the first file, whatever their order and case."""
    spelt = {fold(name): name for name in first if name not in columns}
    renamed = {
        name if name in first else spelt.pop(fold(name), name): column
        for name, column in columns.items()
    }
    lacking = [name for name in first if name not in renamed]
    extra = [name for name in renamed if name not in first]
    if lacking or extra:
        differences = [f"lacks {listing(lacking)}"] * bool(lacking)
        differences += [f"has {listing(extra)}"] * bool(extra)
        raise InputError(
            f"unlike {label}, it {' and '.join(differences)}; give every client's file the same "
            "columns, or ignore those"
        )
    return renamed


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
