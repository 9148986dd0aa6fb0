"""Decide the task, hold out a test set, sample the clients, then fit and apply the encoder."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.encoder import Arrays, Characters, Columns, Encoder
from fewsync.data.files import check_memory
from fewsync.data.holdout import held_out, sample_clients
from fewsync.data.notes import counted, listing
from fewsync.data.options import ReadOptions
from fewsync.data.pictures import decode_pictures
from fewsync.data.preprocessing.arrays import scale_of, take_rows
from fewsync.data.preprocessing.targets import fit_target, interpret
from fewsync.data.preprocessing.text import cut_into_windows, overlap_notes
from fewsync.data.raw import (
    Cells,
    Indices,
    Labels,
    Mask,
    Numbers,
    Pictures,
    RawData,
    RunningText,
    Targets,
    Windows,
)
from fewsync.data.splits import Owners, Splits

_SMALLEST_FOR_CNN = 16


class _Inputs(NamedTuple):
    train: Tensor
    test: Tensor
    encoded_as: Columns | Arrays | Characters
    notes: list[str]


def preprocess(raw: RawData | RunningText, options: ReadOptions) -> Splits:
    if isinstance(raw, RunningText):
        return cut_into_windows(raw, options)
    targets = interpret(raw, options.task)
    values, names = (targets.codes, targets.names) if isinstance(targets, Labels) else (targets, ())

    is_test, origin = _test_rows(raw, values, bool(names), options)
    all_train, all_test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    if not len(all_train) or not len(all_test):
        raise InputError(f"The data has no {'test' if len(all_train) else 'training'} examples.")
    owners, train, test, about_clients = None, all_train, all_test, []
    if raw.clients is None:
        options.refuse("max_clients", because="the data has no natural clients")
    else:
        owners, train, test = sample_clients(raw.clients, train, test, options.max_clients)
        about_clients = [f"{raw.clients_name}: {_about(owners, raw.clients, all_train)}"]

    # A table is scaled by all its clients. Other data may be too large to decode for that.
    target, about_target = fit_target(
        raw, targets, all_train if raw.is_table else train, options.task
    )
    if isinstance(raw.inputs, Cells):
        inputs = _from_cells(raw, raw.inputs, ~is_test, train, test, options.columns)
    else:
        inputs = _from_arrays(raw.inputs, train, test)
        sizes = f"{len(train):,} for training and {len(test):,} for testing"
        inputs.notes.append(f"Examples: {sizes}, {origin}.")
    if isinstance(raw.inputs, Windows):
        inputs.notes.extend(overlap_notes(inputs.train.numpy(), inputs.test.numpy(), owners))
    notes = (*raw.notes, about_target, *about_clients, *inputs.notes)
    if not inputs.train.shape[1]:
        raise InputError("\n".join(["No column is left to learn from.", *notes]))
    return Splits(
        train=(inputs.train, target.targets(values[train])),
        test=(inputs.test, target.targets(values[test])),
        classes=len(names) or None,
        model=_suitable_model(inputs.encoded_as),
        class_names=names,
        owners=owners,
        notes=notes,
        encoder=Encoder(inputs.encoded_as, target),
    )


def _test_rows(
    raw: RawData, targets: NDArray[Any], are_classes: bool, options: ReadOptions
) -> tuple[Mask, str]:
    if raw.is_test is not None:
        options.refuse("test_share", because="the data has a test set of its own")
        return raw.is_test, "as the source divides them"
    size, share = len(targets), options.test_share
    if raw.clients is not None:
        return held_out(size, share, raw.clients.codes), "held out from each client"
    # Stored runs on tables were split with no regard to class, and must find the same rows.
    if are_classes and not raw.is_table:
        return held_out(size, share, targets), "held out from each class"
    return held_out(size, share), "held out at random"


def _about(owners: Owners, clients: Labels, all_train: Indices) -> str:
    kept, available = int(owners.train.max()) + 1, len(np.unique(clients.codes[all_train]))
    note = counted(kept, "client")
    if kept < available:
        note += f", sampled from {available:,}"
    if only_test := len(owners.names) - kept:
        note += f", and {only_test:,} more with only test examples"
    return f"{note}: {listing(owners.names)}{clients.remark}"


def _from_cells(
    raw: RawData, cells: Cells, fit: Mask, train: Indices, test: Indices, known: Columns | None
) -> _Inputs:
    from fewsync.data.preprocessing import columns  # Imports pyarrow.

    if known is None:
        assert isinstance(raw.targets, Targets)
        features = columns.fit_columns(cells, fit, raw.targets.numbers)
        known = Columns(tuple(f.encoding for f in features.values() if f.encoding), cells.unnamed)
    else:
        examples = [column.take(cells.rows) for column in cells.columns]
        features = columns.encode_columns(examples, known, cells.reader)
    training, testing = (columns.stack(features, rows) for rows in (train, test))
    return _Inputs(training, testing, known, columns.describe(features))


def _from_arrays(inputs: Numbers | Pictures | Windows, train: Indices, test: Indices) -> _Inputs:
    if isinstance(inputs, Windows):
        length = inputs.tokens.shape[1]
        check_memory((len(train) + len(test), length), inputs.tokens.itemsize)
        windows = [torch.from_numpy(inputs.tokens[rows]) for rows in (train, test)]
        note = f"Inputs: windows of {length:,} characters; the target is the next one."
        return _Inputs(windows[0], windows[1], Characters((length,)), [note])
    if isinstance(inputs, Numbers):
        training, testing = take_rows(inputs.values, train, test)
        scale = replace(scale_of(training, testing), first_index=inputs.first_index)
        kind = "images of {}" if training.ndim == 4 else "{} features"
    else:
        training, testing = decode_pictures(inputs, train, test)
        as_bytes = Arrays(training.shape[1:], (), (), brightest=255)
        scale = as_bytes if inputs.stay_bytes else scale_of(training, testing)
        kind = "pictures, turned upright and resized to {}"
    scaled = "each channel standardised" if training.ndim == 4 else "each standardised"
    kind = kind.format("×".join(map(str, scale.shape)))
    note = f"Inputs: {kind}, {scaled if scale.mean else 'as bytes'}."
    return _Inputs(scale.encode(training), scale.encode(testing), scale, [note])


def _suitable_model(inputs: Columns | Arrays | Characters) -> str:
    if isinstance(inputs, Characters):
        return "lstm"
    return "cnn" if len(inputs.shape) == 3 and min(inputs.shape[1:]) >= _SMALLEST_FOR_CNN else "mlp"
