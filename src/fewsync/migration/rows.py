"""How runs of format 1 chose their rows, so that they resume on the very same tensors.

An upgraded configuration selects this behaviour with `data_version = 1`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, generator
from fewsync.data.encoder import Arrays, Categories, Characters, Columns, Encoder, Quantity
from fewsync.data.holdout import SEED, Holdout, held_out
from fewsync.data.options import ReadOptions
from fewsync.data.raw import Labels, RawData
from fewsync.data.spellings import label_name
from fewsync.data.splits import Indices, Mask, Owners, Splits


class PooledHoldout(Holdout):
    """Holds rows out in one draw over all clients, so each client's rows depend on the others."""

    def test_rows(self, raw: RawData, share: float, classes: NDArray[Any] | None) -> Mask:
        assert raw.clients is not None
        return held_out(len(raw.clients.codes), share, raw.clients.codes)

    def validation_rows(self, owners: Owners, share: float, seed: int) -> Indices:
        size = len(owners.train)
        return generator(seed, Purpose.VALIDATION).permutation(size)[: round(share * size)]

    def passages(self, splits: Splits) -> list[Indices]:
        return []

    def client_order(self, names: Sequence[str]) -> Indices:
        return np.random.default_rng(SEED).permutation(len(names))

    def renumbered(self, clients: Labels) -> Labels:
        return clients


def started_from(
    start: Encoder, read: Callable[[ReadOptions], Splits], options: ReadOptions
) -> Splits:
    """Reads the data for a run that starts from another run's encoder, as format 1 did.

    The data is scaled by its own statistics, and then converted to the scales of `start`. That
    rounds differently from scaling once.
    """
    columns = start.inputs if isinstance(start.inputs, Columns) else None
    return _reencoded(read(replace(options, known_inputs=columns)), start)


def _reencoded(splits: Splits, wanted: Encoder) -> Splits:
    """Converts `splits` to the `wanted` encoder.

    A table cannot be converted, so it must already have been read with the wanted columns.
    """
    own = splits.encoder
    assert own is not None
    if own == wanted:
        return splits
    if own.inputs.kind != wanted.inputs.kind or own.inputs.shape != wanted.inputs.shape:
        raise InputError(
            f"it takes {wanted.inputs.kind} of shape {wanted.inputs.shape}, but this data is "
            f"{own.inputs.kind} of shape {own.inputs.shape}"
        )
    if own.target.kind != wanted.target.kind:
        task = "regression" if isinstance(wanted.target, Quantity) else "classification"
        raise InputError(f"its task is {task}, and this data's is not")
    train, test = (
        (_inputs(inputs, own, wanted), _targets(targets, own, wanted))
        for inputs, targets in (splits.train, splits.test)
    )
    names = () if isinstance(wanted.target, Quantity) else map(label_name, wanted.target.labels)
    return replace(
        splits,
        train=train,
        test=test,
        classes=splits.classes and wanted.outputs,
        class_names=tuple(names),
        notes=(*splits.notes, "The scales and classes are then made those of start_from."),
        encoder=wanted,
    )


def _inputs(inputs: Tensor, own: Encoder, wanted: Encoder) -> Tensor:
    if isinstance(own.inputs, Characters):
        narrowest = np.min_scalar_type(-wanted.outputs)
        return torch.from_numpy(_indices(own, wanted).numpy().astype(narrowest)[inputs.numpy()])
    if not (isinstance(own.inputs, Arrays) and isinstance(wanted.inputs, Arrays)):
        return inputs
    if bool(own.inputs.mean) != bool(wanted.inputs.mean):
        raise InputError("only one of its data and this data is standardised")
    if not own.inputs.mean:
        return inputs
    (mean, deviation), (new_mean, new_deviation) = own.inputs.moments(), wanted.inputs.moments()
    factor, shift = deviation / new_deviation, (mean - new_mean) / new_deviation
    return torch.addcmul(torch.from_numpy(shift).float(), inputs, torch.from_numpy(factor).float())


def _targets(targets: Tensor, own: Encoder, wanted: Encoder) -> Tensor:
    if isinstance(own.target, Quantity):
        return wanted.target.targets(own.target.decode(targets))
    return _indices(own, wanted)[targets]


def _indices(own: Encoder, wanted: Encoder) -> Tensor:
    """Returns, for each of the data's classes, its index among the wanted classes."""
    assert isinstance(own.target, Categories)
    assert isinstance(wanted.target, Categories)
    if own.target.labels == wanted.target.labels:  # Two classes may share a name.
        return torch.arange(own.outputs)
    index_of = {label_name(label): at for at, label in enumerate(wanted.target.labels)}
    names = list(map(label_name, own.target.labels))
    if unknown := [name for name in names if name not in index_of]:
        raise InputError(f"it has no class {unknown[0]!r}")
    return torch.tensor([index_of[name] for name in names])
