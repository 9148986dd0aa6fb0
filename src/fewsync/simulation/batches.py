"""The batches of a round: which examples each client sees at each step, and fetching them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewsync.core.seeding import Purpose, derive, scramble
from fewsync.simulation.examples import Batch, Examples, TensorExamples, moved
from fewsync.simulation.options import Augment

# A stack's examples are gathered for several steps at once, up to this many bytes.
_WINDOW_BYTES = 16 << 20


class Job(NamedTuple):
    """One client's work in one round."""

    row: int
    """Its place in the cohort."""
    client: int
    sent_in: int
    weight: float
    examples: Examples
    batch_size: int
    steps: int
    seed: int
    """Derived from the run's seed, the round and the client."""


@dataclass(frozen=True)
class Step:
    """One step's batch for each of some clients."""

    batch: Batch
    """For a stack, tensors are ``[clients, examples, ...]``, short batches padded with repeats."""
    counts: list[int]
    """Each client's number of real examples."""
    seeds: Sequence[int]
    """Each client's `Job.seed`."""
    index: int

    def forward_seeds(self) -> list[int]:
        return [derive(seed, Purpose.FORWARD, self.index) for seed in self.seeds]


class Order:
    """The shuffled passes of some jobs, cut into batches.

    A pass sorts the examples by a hash of (seed, pass, position). That shuffles a whole stack in
    one sort, where a generator for each client would cost as much as a small client's training.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        table = np.array([(job.examples.size, job.batch_size, job.steps) for job in jobs])
        self._sizes, self._widths, steps = table.T[:, :, None]
        self._per_pass = -(-self._sizes // self._widths)
        passes = -(-steps // self._per_pass)
        totals = (passes * self._sizes).ravel()
        self._starts = (np.cumsum(totals) - totals)[:, None]

        owner = np.repeat(np.arange(len(jobs)), totals)
        position = np.arange(totals.sum()) - self._starts[owner, 0]
        example = position % self._sizes[owner, 0]
        seeds = np.array([job.seed for job in jobs], dtype=np.uint64)
        streams = scramble(seeds ^ np.uint64(Purpose.SHUFFLE))
        hashes = scramble(streams[owner] + position.astype(np.uint64))
        # High bits keep each pass in its place, and low bits shuffle within it.
        keys = np.cumsum(example == 0, dtype=np.uint64) << np.uint64(36) | hashes >> np.uint64(28)
        self._shuffled = example[np.argsort(keys, kind="stable")]

        step = np.arange(steps.max())
        left = self._sizes - step % self._per_pass * self._widths
        self.counts = np.where(step < steps, np.minimum(left, self._widths), 0)
        """``[jobs, steps]``: the examples in each batch, and 0 once a job is over."""

    def indices(self, steps: range) -> Tensor:
        """``[jobs, steps, widest batch]``. A short batch repeats its last example."""
        step = np.arange(steps.start, steps.stop)
        counts = self.counts[:, steps.start : steps.stop]
        offsets = step // self._per_pass * self._sizes + step % self._per_pass * self._widths
        within = np.minimum(np.arange(counts.max()), np.maximum(counts - 1, 0)[..., None])
        places = (self._starts + np.where(counts > 0, offsets, 0))[..., None] + within
        return torch.from_numpy(self._shuffled[places])


def load(
    job: Job, indices: Tensor, step: int, augment: Augment | None, device: torch.device
) -> Batch:
    """One client's batch, augmented."""
    batch = job.examples.take(indices, derive(job.seed, Purpose.LOADING, step)).to(device)
    if augment is None:
        return batch
    inputs, targets = batch.pair()
    random = torch.Generator().manual_seed(derive(job.seed, Purpose.AUGMENT, step))
    return Batch.of(augment(inputs, random), targets)


def single_steps(
    job: Job, order: Order, augment: Augment | None, device: torch.device
) -> Iterator[Step]:
    indices = order.indices(range(job.steps))[0]
    for step, count in enumerate(order.counts[0].tolist()):
        yield Step(
            load(job, indices[step, :count], step, augment, device), [count], [job.seed], step
        )


def stack(batches: Sequence[Batch]) -> Batch:
    """Batches of several clients as one, the short ones padded with their last example."""
    width = max(len(batch) for batch in batches)

    def padded(leaf: Tensor) -> Tensor:
        missing = width - leaf.shape[0]
        return torch.cat([leaf, leaf[-1:].expand(missing, *leaf.shape[1:])]) if missing else leaf

    columns = zip(*(batch.leaves for batch in batches), strict=True)
    return batches[0].holding([torch.stack([padded(x) for x in column]) for column in columns])


def stacked_steps(
    jobs: Sequence[Job], order: Order, augment: Augment | None, device: torch.device
) -> Iterator[Step]:
    """The steps of `jobs`, which come longest first, so those still at work are always a prefix."""
    wholes = [job.examples.whole for job in jobs if isinstance(job.examples, TensorExamples)]
    gathers = len(wholes) == len(jobs) and augment is None
    seeds = [job.seed for job in jobs]
    counts = [[count for count in step if count] for step in order.counts.T.tolist()]
    example_bytes = (
        sum(leaf.nbytes for leaf in wholes[0].leaves) // len(wholes[0]) if gathers else 0
    )

    first = 0
    while first < len(counts):
        step_bytes = len(counts[first]) * max(job.batch_size for job in jobs) * example_bytes
        window = range(first, min(first + max(1, _WINDOW_BYTES // (step_bytes or 1)), len(counts)))
        indices = order.indices(window)
        if gathers:
            lengths = [min(job.steps, window.stop) - first for job in jobs[: len(counts[first])]]
            gathered = _gather(wholes, indices, lengths).to(device)
        for step in window:
            active, at = len(counts[step]), step - first
            if gathers:
                width = max(counts[step])
                batch = gathered.holding([leaf[:active, at, :width] for leaf in gathered.leaves])
            else:
                rows = enumerate(counts[step])
                batch = stack(
                    [load(jobs[i], indices[i, at, :n], step, augment, device) for i, n in rows]
                )
            yield Step(batch, counts[step], seeds[:active], step)
        first = window.stop


def _gather(wholes: Sequence[Batch], indices: Tensor, lengths: Sequence[int]) -> Batch:
    """``[clients, steps, examples, ...]``, with one copy for each client and tensor."""
    _, steps, width = indices.shape
    rows = moved(indices, wholes[0].leaves[0].device).flatten(1).unbind()
    leaves = []
    for position, like in enumerate(wholes[0].leaves):
        gathered = like.new_empty(len(lengths), steps * width, *like.shape[1:])
        for whole, row, out, length in zip(wholes, rows, gathered.unbind(), lengths, strict=False):
            if length < steps:
                row, out = row[: length * width], out[: length * width]
            torch.index_select(whole.leaves[position], 0, row, out=out)
        leaves.append(gathered.unflatten(1, (steps, width)))
    return wholes[0].holding(leaves)
