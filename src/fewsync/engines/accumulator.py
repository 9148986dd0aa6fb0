"""Accumulates the results of a cohort: the sum of its updates, and each client's statistics."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewsync.adapters.batch import moved
from fewsync.core.state import State
from fewsync.core.transport import Transport
from fewsync.rounds.aggregate import Total, check_same_shape


class Stat(IntEnum):
    """The statistics that are recorded for each client, as columns of `Accumulator.stats`."""

    WEIGHT = 0
    """The client's weight in the mean, or zero if its update was left out."""
    LOSS = 1
    SQUARED_DISTANCE = 2
    CLIPPED = 3
    GRADIENTS = 4
    BYTES = 5


class Steps:
    """Statistics of each step of some clients, as ``[clients, steps]``, kept on the device."""

    def __init__(self, counts: Tensor, device: torch.device) -> None:
        self._counts = moved(counts, device)
        self._steps = moved(torch.from_numpy(np.count_nonzero(counts.numpy(), 1)), device)
        self.losses = torch.zeros(counts.shape, dtype=torch.float64, device=device)
        self.clipped = torch.zeros_like(self.losses)
        self.gradients = torch.zeros(len(counts), dtype=torch.float64)

    def mean_losses(self) -> Tensor:
        # A batch with no label has a loss of NaN and a gradient of 0.
        counts = self._counts.where(self.losses == self.losses, 0)
        return (self.losses * counts).nansum(1) / counts.sum(1)

    def mean_clipped(self) -> Tensor:
        return self.clipped.sum(1) / self._steps


class ClientResult(NamedTuple):
    """The outcome of adding a client's update, or a stack of updates, to the sum."""

    accepted: Tensor
    """Whether the update was finite, and so was added."""
    squared_distance: Tensor | None
    """The squared norm of the change in the client's weights, if diagnostics are on."""
    nbytes: int
    """The bytes that each client uploaded."""
    kept: State
    """The tensors that go to `Accumulator.kept`."""


class Accumulator:
    """Collects the updates, the statistics and the kept state of one thread's clients."""

    def __init__(self, cohort: int, device: torch.device) -> None:
        self.total = Total()
        self.stats = torch.zeros(cohort, len(Stat), dtype=torch.float64, device=device)
        self.kept: dict[int, State] = {}
        """The state that each client keeps if its update counts, keyed by `Task.row`.

        If the uplink gathers updates instead of summing them, the client's update is here too,
        under "update/", and is not in `total`.
        """

    def note(
        self, rows: Sequence[int], weights: Tensor, steps: Steps, result: ClientResult
    ) -> None:
        """Records the statistics of the clients in `rows` of the cohort."""
        device, distances = self.stats.device, result.squared_distance
        columns = {
            Stat.WEIGHT: weights * result.accepted,
            Stat.LOSS: steps.mean_losses(),
            Stat.SQUARED_DISTANCE: torch.zeros_like(weights) if distances is None else distances,
            Stat.CLIPPED: steps.mean_clipped(),
            Stat.GRADIENTS: moved(steps.gradients, device),
            Stat.BYTES: torch.full_like(weights, result.nbytes),
        }
        stats = torch.column_stack([columns[stat] for stat in Stat])
        self.stats.index_copy_(0, moved(torch.from_numpy(np.array(rows)), device), stats)

    def merge(self, other: "Accumulator") -> None:
        """Adds the results of another thread, which trained other clients."""
        self.total.merge(other.total)
        self.stats += other.stats.to(self.stats.device)
        self.kept |= other.kept

    def all_reduce(self, ranks: Transport, dtype: torch.dtype) -> None:
        """Sums the updates and the statistics over the `ranks`, in one all-reduce."""
        if ranks.size == 1:
            return
        # A rank may have been idle, or its clients may have made a buffer that others have not.
        sums = self.total.tensors()
        for shapes in ranks.gather({name: part.shape for name, part in sums.items()}):
            for name, shape in shapes.items():
                if name not in sums:
                    sums[name] = self.stats.new_zeros(shape, dtype=dtype)
                check_same_shape(name, sums[name].shape, torch.Size(shape))
        sums = dict(sorted(sums.items()))
        # Only one rank fills each cell of the stats, so a rounded value and its remainder keep the
        # cell's precision through the sum.
        coarse = self.stats.to(dtype)
        parts = [*sums.values(), coarse, self.stats - coarse]
        message = torch.cat([part.flatten().to(dtype) for part in parts])
        pieces = ranks.all_reduce(message).split([part.numel() for part in parts])
        *summed, coarse, fine = (
            piece.view(p.shape) for piece, p in zip(pieces, parts, strict=True)
        )
        self.total.set_tensors(dict(zip(sums, summed, strict=True)))
        self.stats = coarse.double() + fine
