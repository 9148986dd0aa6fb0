"""Validation data for trials, taken from clients of any form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fewsync.adapters.examples import DatasetExamples, Examples, Reader, TensorExamples, joined
from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, generator
from fewsync.experiments.prepared import opened

_MAX_LOADED = 100
_REMEDY = "Give validation, to judge the trials on, or trials=0."


class HeldOut(NamedTuple):
    """The clients without their held-out examples, and those examples."""

    clients: Sequence[Any]
    parts: list[Examples | None]
    """Each client's held-out examples, or None if it has none."""


class _Patched(Sequence[Any]):
    """Lazy clients, with some of them replaced."""

    def __init__(self, clients: Sequence[Any], replaced: dict[int, Examples]) -> None:
        self._clients, self._replaced = clients, replaced

    def __len__(self) -> int:
        return len(self._clients)

    def __getitem__(self, index: Any) -> Any:
        return self._replaced[index] if index in self._replaced else self._clients[index]


def hold_out(clients: Sequence[Any], read: Reader, share: float, seed: int) -> HeldOut:
    """Holds out `share` of each client's examples, rounded up or down at random.

    Each client keeps at least one example, or a full batch under `drop_last`.
    """
    random = generator(seed, Purpose.VALIDATION)
    kept = opened(clients, read, seed, _MAX_LOADED)
    parts: list[Examples | None] = [None] * len(clients)
    for index, examples in kept.items():
        if isinstance(examples, TensorExamples) and examples.is_one_graph:
            raise InputError(f"The rows of {examples.name} make one graph. {_REMEDY}")
        least = examples.batch_size if examples.batching.drop_last else 1
        count = min(int(share * examples.size + random.random()), examples.size - least)
        if count > 0:
            held, rest = np.split(random.permutation(examples.size), [count])
            assert isinstance(examples, TensorExamples | DatasetExamples)
            parts[index] = examples.subset(np.sort(held).tolist())
            kept[index] = examples.subset(np.sort(rest).tolist())
    if not any(parts):
        raise InputError("tuning_share leaves no example to judge the trials on.")
    is_lazy = not isinstance(clients, list | tuple)
    return HeldOut(_Patched(clients, kept) if is_lazy else list(kept.values()), parts)


def pooled(parts: Sequence[Examples | None]) -> Examples:
    """Joins the clients' held-out examples into one validation set."""
    return joined("the validation set", [part for part in parts if part is not None], _REMEDY)
