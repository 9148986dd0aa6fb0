"""Dividing a source's examples into training and test, and making tensors of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewsync.core.errors import InputError
from fewsync.data.assembly.characters import overlap_notes
from fewsync.data.assembly.clients import Clients, Mask, sample
from fewsync.data.assembly.inputs import MakeInputs, scale_of
from fewsync.data.assembly.request import Request
from fewsync.data.assembly.targets import Targets, about_guess
from fewsync.data.encoder import Categories, Encoder, Number
from fewsync.data.holdout import held_out
from fewsync.data.partition import Indices
from fewsync.data.splits import Owners, Splits


class Rows(NamedTuple):
    """A source's examples, in its own order."""

    inputs: MakeInputs
    targets: Targets
    is_test: Mask | None = None
    """None if the source has no test set of its own."""
    clients: Clients | None = None
    notes: Sequence[str] = ()


def assemble(rows: Rows, request: Request) -> Splits:
    is_test, origin = _test_rows(rows, request)
    train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    if not len(train) or not len(test):
        raise InputError(f"The data has no {'test' if len(train) else 'training'} examples.")
    owners, about_clients = None, []
    if rows.clients is None:
        request.refuse("max_clients", because="the data has no natural clients")
    else:
        names, of_row = tuple(rows.clients.names), rows.clients.of_row.astype(np.int64)
        kept = sample(Owners(names, of_row[train], of_row[test]), request.max_clients)
        train, test = train[kept.train], test[kept.test]
        owners, about_clients = kept.owners, [kept.note]

    inputs, class_names = rows.inputs(train, test), rows.targets.class_names
    target = _encoding(rows.targets, request.target or "", train, test)
    task = f"{len(class_names):,} classes" if class_names else "regression, standardised"
    if rows.targets.guessed:
        task += f" (task inferred){about_guess(bool(class_names))}"
    is_text = inputs.model == "lstm"
    return Splits(
        train=(inputs.train, target.targets(rows.targets.values[train])),
        test=(inputs.test, target.targets(rows.targets.values[test])),
        classes=len(class_names) or None,
        model=inputs.model,
        class_names=class_names,
        owners=owners,
        notes=(
            *rows.notes,
            f"Inputs: {inputs.note}",
            f"Targets: {task}.",
            f"Examples: {len(train):,} for training and {len(test):,} for testing, {origin}.",
            *about_clients,
            *(overlap_notes(inputs.train.numpy(), inputs.test.numpy(), owners) if is_text else ()),
        ),
        encoder=Encoder(inputs.encoding, target),
    )


def _test_rows(rows: Rows, request: Request) -> tuple[Mask, str]:
    if rows.is_test is not None:
        request.refuse("test_share", because="the data has a test set of its own")
        return rows.is_test, "as the source divides them"
    values, share = rows.targets.values, request.test_share
    if rows.clients is not None:
        return held_out(len(values), share, rows.clients.of_row), "held out from each client"
    if rows.targets.class_names:
        return held_out(len(values), share, values), "held out from each class"
    return held_out(len(values), share), "held out at random"


def _encoding(targets: Targets, name: str, train: Indices, test: Indices) -> Number | Categories:
    if targets.class_names:
        return Categories(name, targets.labels or targets.class_names)
    column = targets.values.reshape(-1, 1)
    scale = scale_of(column[train], column[test], "targets")
    return Number(name, scale.mean[0], scale.deviation[0])
