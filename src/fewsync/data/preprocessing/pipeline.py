"""Decides the task, holds out a test set, samples clients, and fits and applies the encoder."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.encoder import Arrays, Categories, Characters, Columns, Encoder
from fewsync.data.files import check_memory
from fewsync.data.holdout import held_out, sample_clients
from fewsync.data.images import decode_images
from fewsync.data.notes import counted, listing
from fewsync.data.options import ReadOptions
from fewsync.data.preprocessing.arrays import as_taken_by, scale_of, take_rows
from fewsync.data.preprocessing.targets import as_known, class_names, fit_target, interpret
from fewsync.data.raw import (
    Cells,
    Images,
    Labels,
    Numbers,
    RawData,
    RunningText,
    Targets,
    Windows,
)
from fewsync.data.splits import Indices, Mask, Owners, Splits
from fewsync.data.text import cut_into_windows, overlap_notes, symbol_indices

_MIN_CNN_SIDE = 16


class _Inputs(NamedTuple):
    train: Tensor
    test: Tensor
    encoded_as: Columns | Arrays | Characters
    notes: list[str]
    left_out: tuple[tuple[str, str], ...] = ()
    warnings: tuple[str, ...] = ()


def preprocess(raw: RawData | RunningText, options: ReadOptions) -> Splits:
    """Turns a reader's examples into training and test tensors, with notes on each decision."""
    _check_kind(raw, options)
    if isinstance(raw, RunningText):
        return cut_into_windows(raw, options)
    known = options.known_target
    targets: Labels | NDArray[Any]
    if isinstance(raw.inputs, Windows) and isinstance(known, Categories):
        assert isinstance(raw.targets, Labels)
        indices = symbol_indices(raw.targets.names, known)
        windows, following = indices[raw.inputs.tokens], indices[raw.targets.codes]
        if known.partial:  # A window with an unlisted character is left out, as such a class is.
            following = np.where((windows.min(1) < 0) | (following < 0), known.width, following)
        targets = Labels(class_names(known), following)
        raw = replace(raw, inputs=Windows(windows), targets=targets)
    else:
        targets = interpret(raw, options.task) if known is None else as_known(raw, known)
    values, names = (targets.codes, targets.names) if isinstance(targets, Labels) else (targets, ())

    is_test, origin = choose_test_rows(raw, values if names else None, len(values), options)
    # Examples of withheld classes go only now, so that the other rows stay on their side.
    is_listed = values < len(names) if names else np.ones_like(is_test)
    all_train, all_test = (np.flatnonzero(side & is_listed) for side in (~is_test, is_test))
    if not len(all_train) or not (len(all_test) or options.site is not None):
        raise InputError(f"The data has no {'test' if len(all_train) else 'training'} examples.")
    owners, train, test, about_clients = None, all_train, all_test, []
    if raw.clients is None:
        options.refuse("max_clients", because="the data has no natural clients")
    elif options.site is not None:
        owners = Owners(raw.clients.names, raw.clients.codes[train], raw.clients.codes[test])
    else:
        order = options.holdout.client_order(raw.clients.names)
        owners, train, test = sample_clients(raw.clients, order, train, test, options.max_clients)
        about_clients = [f"{raw.clients_name}: {_about(owners, raw.clients, all_train)}"]

    if known is None:
        # A table is scaled by all its clients, sampled or not. Other data is scaled by the sample,
        # because decoding every client may take too much memory.
        fit = all_train if raw.is_table else train
        target, about_target = fit_target(raw, targets, fit, options.task)
    else:
        kind = f"{len(names):,} classes: {listing(names)}" if names else "regression"
        target, about_target = known, f"{raw.target_name or 'Targets'}: as given, {kind}"
    if isinstance(raw.inputs, Cells):
        inputs = _from_cells(raw, raw.inputs, ~is_test, train, test, options)
    else:
        inputs = _from_arrays(raw.inputs, train, test, options.known_inputs)
        sizes = f"{len(train):,} for training and {len(test):,} for testing"
        inputs.notes.append(f"Examples: {sizes}, {origin}.")
    if isinstance(raw.inputs, Windows):
        inputs.notes.extend(overlap_notes(inputs.train.numpy(), inputs.test.numpy(), owners))
    unlisted = []
    if count := int(np.count_nonzero(~is_listed)):
        unlisted = [f"Left out {counted(count, 'example')} whose class the schema does not list."]
    notes = (*raw.notes, about_target, *unlisted, *about_clients, *inputs.notes)
    if not inputs.train.shape[1]:
        raise InputError("\n".join(["No column is left to learn from.", *notes]))
    return Splits(
        train=(inputs.train, target.targets(values[train])),
        test=(inputs.test, target.targets(values[test])),
        classes=len(names) or None,
        model=suitable_model(inputs.encoded_as),
        class_names=names,
        owners=owners,
        notes=notes,
        encoder=Encoder(inputs.encoded_as, target),
        left_out=dict(inputs.left_out),
        warnings=(*unlisted, *inputs.warnings),
    )


def _check_kind(raw: RawData | RunningText, options: ReadOptions) -> None:
    kinds = {"columns": "a table", "arrays": "arrays or pictures", "characters": "text"}
    if isinstance(raw, RunningText) or isinstance(raw.inputs, Windows):
        own = "characters"
    else:
        own = "columns" if raw.is_table else "arrays"
    if (known := options.known_inputs) is not None and known.kind != own:
        raise InputError(f"The encoding is for {kinds[known.kind]}, but this is {kinds[own]}.")


def choose_test_rows(
    raw: RawData, classes: NDArray[Any] | None, size: int, options: ReadOptions
) -> tuple[Mask, str]:
    """Returns a mask of the test rows, and a phrase for the notes on how they were chosen."""
    if raw.is_test is not None:
        options.refuse("test_share", because="the data has a test set of its own")
        return raw.is_test, "as the source divides them"
    classes = classes if options.holdout.reads_classes else None
    if raw.clients is not None:
        is_test = options.holdout.test_rows(raw, options.test_share, classes)
        if not is_test.any() and options.site is None:
            # One draw over all clients makes each client's rows depend on the others, which a
            # private run must avoid. A schema may mean that the run is private.
            if options.known_inputs is not None:
                raise InputError("No client is large enough to give a test row. Raise test_share.")
            is_test = held_out(size, options.test_share, raw.clients.codes)
        return is_test, "held out from each client"
    classes = None if raw.is_table else classes
    origin = "held out at random" if classes is None else "held out from each class"
    return held_out(size, options.test_share, classes), origin


def _about(owners: Owners, clients: Labels, all_train: Indices) -> str:
    kept, available = int(owners.train.max()) + 1, len(np.unique(clients.codes[all_train]))
    note = counted(kept, "client")
    if kept < available:
        note += f", sampled from {available:,}"
    if only_test := len(owners.names) - kept:
        note += f", and {only_test:,} more with only test examples"
    return f"{note}: {listing(owners.names)}{clients.remark}"


def _from_cells(
    raw: RawData, cells: Cells, fit: Mask, train: Indices, test: Indices, options: ReadOptions
) -> _Inputs:
    from fewsync.data.preprocessing import columns  # Imports pyarrow.

    if isinstance(known := options.known_inputs, Columns):
        examples = [column.take(cells.rows) for column in cells.columns]
        use: columns.Use = "training" if options.site is None else "site"
        features = columns.encode_columns(examples, known, cells.reader, use=use)
    else:
        # A schema must list a category even if only test rows have it.
        listed = np.ones_like(fit) if options.purpose == "schema" else fit
        features = columns.fit_columns(cells, fit, listed)
        used = tuple(feature.encoding for feature in features.values() if feature.encoding)
        known = Columns(used, cells.unnamed, cells.reader.decimal_mark())
    assert isinstance(raw.targets, Targets)
    columns.check_no_totals(cells, features, raw.targets.numbers)
    training, testing = (columns.stack(features, rows) for rows in (train, test))
    left_out = tuple((name, f.why_left_out) for name, f in features.items() if f.why_left_out)
    warnings = columns.warnings(features, options.known_inputs is not None)
    return _Inputs(training, testing, known, columns.describe(features), left_out, warnings)


def _from_arrays(
    inputs: Numbers | Images | Windows,
    train: Indices,
    test: Indices,
    known: Columns | Arrays | Characters | None,
) -> _Inputs:
    if isinstance(inputs, Windows):
        length = inputs.tokens.shape[1]
        if known is not None and known.shape != (length,):
            raise InputError(f"The windows have {length} characters, and not {known.shape[0]}.")
        check_memory((len(train) + len(test), length), inputs.tokens.itemsize)
        windows = [torch.from_numpy(inputs.tokens[rows]) for rows in (train, test)]
        note = f"Inputs: windows of {length:,} characters; the target is the next one."
        return _Inputs(windows[0], windows[1], Characters((length,)), [note])
    given = known if isinstance(known, Arrays) else None
    if isinstance(inputs, Numbers):
        training, testing = take_rows(inputs.values, train, test)
        if given:
            training = as_taken_by(given, training)
            testing = as_taken_by(given, testing) if len(testing) else training[:0]
        scale = given or replace(scale_of(training, testing), first_index=inputs.first_index)
        kind = "images of {}" if training.ndim == 4 else "{} features"
    else:
        training, testing = decode_images(inputs, train, test, given)
        as_bytes = Arrays(training.shape[1:], (), (), brightest=255)
        scale = given or (as_bytes if inputs.stay_bytes else scale_of(training, testing))
        kind = "pictures, turned upright and resized to {}"
    scaled = "each channel standardised" if training.ndim == 4 else "each standardised"
    kind = kind.format("×".join(map(str, scale.shape)))
    note = f"Inputs: {kind}, {scaled if scale.mean else 'as bytes'}."
    return _Inputs(scale.encode(training), scale.encode(testing), scale, [note])


def suitable_model(inputs: Columns | Arrays | Characters) -> str:
    """Returns the name of a built-in model that suits such inputs."""
    if isinstance(inputs, Characters):
        return "lstm"
    return "cnn" if len(inputs.shape) == 3 and min(inputs.shape[1:]) >= _MIN_CNN_SIDE else "mlp"
