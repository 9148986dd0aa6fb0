"""Decides which examples each client sees at each step of a round."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fewsync.core.seeding import Purpose, scramble
from fewsync.engines.engine import Task

MAX_DRAWS = 1 << 22
"""The most examples that one `Order` should list. Each takes about 60 bytes."""
_HASH_BITS = 36


class Order:
    """Lists the steps of some tasks, one task after another, with the examples of each step.

    Each epoch sorts its examples by a hash of the seed, the epoch and the position. That shuffles a
    whole cohort in one sort. A random generator for each client would cost as much as a small
    client's training.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        _, _, sets, counts, seeds, *_ = zip(*tasks, strict=True)
        self._seeds = np.array(seeds, np.uint64)
        self.steps = steps = np.array(counts, np.int64)
        """The number of steps that each task takes."""
        cuts = [n for e in sets for n in (e.size, e.batch_size, e.batches, e.is_shuffled)]
        sizes, widths, per_epoch, shuffles = np.array(cuts, np.int64).reshape(-1, 4).T
        epochs = (steps + per_epoch - 1) // per_epoch
        totals = epochs * sizes
        starts = totals.cumsum() - totals

        counters = scramble(self._seeds ^ np.uint64(Purpose.SHUFFLE)) - starts.view(np.uint64)
        counters = counters.repeat(totals)
        hashes = scramble(counters + np.arange(len(counters), dtype=np.uint64))
        hashes *= shuffles.view(np.uint64).repeat(totals)
        self.examples = _ranked(hashes, sizes.repeat(epochs))
        """The shuffled indices of the examples, for every epoch of every task."""

        self.first = np.zeros(len(tasks) + 1, np.int64)
        """The position of each task's first step, followed by the total number of steps."""
        steps.cumsum(out=self.first[1:])
        self.owners = owner = np.arange(len(tasks)).repeat(steps)
        """The task that each step belongs to."""
        self.numbers = np.arange(len(owner)) - self.first[owner]
        """Each step's number within its task."""
        size, width, batches = sizes[owner], widths[owner], per_epoch[owner]
        done = self.numbers // batches
        before = (self.numbers - done * batches) * width
        self.counts = np.minimum(size - before, width)
        """The size of each step's batch."""
        self.offsets = starts[owner] + done * size + before
        """The position in `examples` at which each step's batch begins."""

    def indices(self, task: int, step: int) -> Tensor:
        """Returns the indices of the examples in the batch of one step of one task."""
        at = self.first[task] + step
        return torch.from_numpy(
            self.examples[self.offsets[at] : self.offsets[at] + self.counts[at]]
        )

    def forward_seeds(self, span: slice) -> np.ndarray:
        """Returns the `forward_seed` of each of these steps, as uint64."""
        streams = scramble(scramble(self._seeds[self.owners[span]]) ^ np.uint64(Purpose.FORWARD))
        return np.asarray(scramble(streams ^ self.numbers[span].astype(np.uint64)))


def _ranked(hashes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the stable argsort of each epoch by its hashes' high bits, given the epochs' lengths.

    Sorting values is several times as fast as sorting indices. Each key therefore packs the epoch,
    the hash and the index into one integer, and one sort covers as many epochs as the spare bits
    can tell apart.
    """
    low = int(lengths.max() - 1).bit_length()
    middle = min(_HASH_BITS, 64 - low)
    starts = lengths.cumsum() - lengths
    keys = ((np.arange(len(lengths), dtype=np.int64) << (middle + low)) - starts).repeat(lengths)
    keys = (keys + np.arange(len(keys))).view(np.uint64)
    keys += hashes >> (64 - middle) << low
    for begin, end in pairwise([*starts[:: 1 << (64 - middle - low)].tolist(), len(keys)]):
        keys[begin:end].sort()
    keys &= (1 << low) - 1
    return np.asarray(keys.view(np.int64))
