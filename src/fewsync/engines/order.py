"""Which examples each client sees at each step of a round."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fewsync.core.seeding import Purpose, scramble
from fewsync.engines.engine import Task

MOST_DRAWS = 1 << 22
"""Examples in one `Order`, which takes about 60 bytes for each."""


class Order:
    """The steps of some tasks, one task after another, with the examples of each.

    A pass sorts the examples by a hash of (seed, pass, position). That shuffles a whole cohort in
    one sort, where a generator for each client would cost as much as a small client's training.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        sets = [task.examples for task in tasks]
        sizes, widths, per_pass, shuffles = np.array(
            [(e.size, e.batch_size, e.batches, e.batching.shuffle) for e in sets]
        ).T
        steps = np.array([task.steps for task in tasks])
        totals = -(-steps // per_pass) * sizes
        starts = np.cumsum(totals) - totals

        position = np.arange(totals.sum()) - starts.repeat(totals)
        example = position % sizes.repeat(totals)
        self._seeds = seeds = np.array([task.seed for task in tasks], dtype=np.uint64)
        streams = scramble(seeds ^ np.uint64(Purpose.SHUFFLE))
        hashes = scramble(streams.repeat(totals) + position.astype(np.uint64)) >> np.uint64(28)
        # One batch that holds everything keeps its order, which a graph's rows need.
        hashes *= ((shuffles > 0) & (widths < sizes)).repeat(totals)
        # High bits keep each pass in its place, and low bits shuffle within it.
        keys = np.cumsum(example == 0, dtype=np.uint64) << np.uint64(36) | hashes
        places = np.argsort(keys)
        # Only ties need the stable sort, which takes several times as long.
        if not np.diff(keys[places]).all():
            places = np.argsort(keys, kind="stable")
        self.examples = example[places]

        self.first = np.concatenate([[0], np.cumsum(steps)])
        """Where each task's steps begin, and where the last one's end."""
        self.owners = owner = np.arange(len(tasks)).repeat(steps)
        self.numbers = np.arange(len(owner)) - self.first[owner]
        """Each step's number within its task."""
        passes, batch = np.divmod(self.numbers, per_pass[owner])
        before = batch * widths[owner]
        self.counts = np.minimum(sizes[owner] - before, widths[owner])
        """The size of each step's batch."""
        self.places = starts[owner] + passes * sizes[owner] + before
        """Where it begins in `examples`."""

    def indices(self, task: int, step: int) -> Tensor:
        at = self.first[task] + step
        return torch.from_numpy(self.examples[self.places[at] : self.places[at] + self.counts[at]])

    def forward_seeds(self, span: slice) -> np.ndarray:
        """Returns the `forward_seed` of each of these steps, as uint64."""
        streams = scramble(scramble(self._seeds[self.owners[span]]) ^ np.uint64(Purpose.FORWARD))
        return np.asarray(scramble(streams ^ self.numbers[span].astype(np.uint64)))

    def counts_of(self, task: int) -> np.ndarray:
        return np.asarray(self.counts[self.first[task] : self.first[task + 1]])
