"""What a cohort's training adds up to: the sum of its updates, and statistics of each client."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fewsync.core.state import State
from fewsync.engines.batch import moved
from fewsync.rounds.aggregate import Total


class Stat(IntEnum):
    """What is noted of each client of the cohort."""

    WEIGHT = 0
    """Zero for a client whose update was left out."""
    LOSS = 1
    SQUARED_DISTANCE = 2
    CLIPPED = 3
    GRADIENTS = 4
    BYTES = 5


class Steps:
    """Statistics of each step of some clients, ``[clients, steps]``, which stay on the device."""

    def __init__(self, counts: Tensor, device: torch.device) -> None:
        self._counts = moved(counts, device)
        self.losses = torch.zeros(counts.shape, dtype=torch.float64, device=device)
        self.clipped = torch.zeros_like(self.losses)
        self.gradients = torch.zeros(len(counts), dtype=torch.float64)

    def stats(self) -> Tensor:
        stats = self.losses.new_zeros(len(self.losses), len(Stat))
        # A batch with no label has a loss of NaN and a gradient of 0.
        counts = self._counts * ~self.losses.isnan()
        stats[:, Stat.LOSS] = (self.losses * counts).nansum(1) / counts.sum(1)
        stats[:, Stat.CLIPPED] = self.clipped.sum(1) / self._counts.count_nonzero(1)
        stats[:, Stat.GRADIENTS] = moved(self.gradients, stats.device)
        return stats


class Receipt(NamedTuple):
    """What became of a client's update, or of a stack of them."""

    accepted: Tensor
    """Whether its update was finite, and so was added."""
    squared_distance: Tensor | None
    nbytes: int
    kept: State


class Tally:
    """What one thread's clients add up to."""

    def __init__(self, cohort: int, device: torch.device) -> None:
        self.total = Total()
        self.stats = torch.zeros(cohort, len(Stat), dtype=torch.float64, device=device)
        self.kept: dict[int, State] = {}
        """By `Task.row`: what a client is to keep, if its update counts. Where the uplink
        gathers, that update is here too, under "update/", and not in `total`."""

    def note(self, rows: Sequence[int], weights: Tensor, steps: Steps, receipt: Receipt) -> None:
        stats = steps.stats()
        stats[:, Stat.WEIGHT] = weights * receipt.accepted
        stats[:, Stat.BYTES] = receipt.nbytes
        if receipt.squared_distance is not None:
            stats[:, Stat.SQUARED_DISTANCE] = receipt.squared_distance
        places = moved(torch.tensor(rows), stats.device)
        self.stats.index_copy_(0, places, stats)

    def merge(self, other: "Tally") -> None:
        self.total.merge(other.total)
        self.stats += other.stats.to(self.stats.device)
        self.kept |= other.kept
