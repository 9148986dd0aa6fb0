"""Lists the steps of some clients, shares the list among threads, and runs it in chunks."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fewsync.adapters.batch import CPU
from fewsync.core.state import State
from fewsync.engines.accumulator import Accumulator, Stat, Steps
from fewsync.engines.compiled import round_trace as columns
from fewsync.engines.compiled.executable import NUMBERS, Executable, PersistentBuffer
from fewsync.engines.compiled.feed import CallRows, Feed
from fewsync.engines.compiled.round_trace import RoundTrace, Sum
from fewsync.engines.compiled.runtime import Runtime
from fewsync.engines.engine import InThreads, Job, Task
from fewsync.engines.order import Order
from fewsync.engines.threads import balanced
from fewsync.engines.upload import finish_clients
from fewsync.rounds.aggregate import check_same_shape

Entry: TypeAlias = tuple[Task, State]
"""A client's task, and the memory that the client starts the round with."""

_CALL_BYTES = 256 << 20
"""The most bytes that the steps of one call of compiled code may touch.

Python handles Ctrl-C only between calls, so each call must be short.
"""
_LOADED_BYTES = 16 << 20
"""A lower limit on the activations of one call, for when Python loads its batches beforehand."""
_STEP_COST, _CLIENT_COST = 8, 16
"""The fixed costs of a step and of a client, in units of the time for one example."""
_EVEN = 1.03
"""Threads count as balanced if the busiest has at most this multiple of the mean cost."""


class Chunk(NamedTuple):
    """A range of consecutive steps that one thread takes."""

    begin: int
    end: int
    relay: int | None = None
    """For a client that two threads share, the thread that takes the client's first steps.

    The next thread takes the remaining steps. It is None for a chunk of whole clients.
    """


def chunks(costs: np.ndarray, first: np.ndarray, ends: Sequence[int]) -> list[list[Chunk]]:
    """Returns the chunks that each thread runs, in order.

    `costs` holds the cost of each step, and client n's steps begin at ``first[n]``. If no client is
    split, thread t's steps end at ``ends[t]``.

    Five equal clients would leave one of two cores idle for a third of the time. A client may
    therefore be relayed, by McNaughton's wrap-around rule: one thread runs the client's first steps
    before its other work, and the next thread runs the remaining steps after its other work.
    """
    spent = np.zeros(len(costs) + 1, costs.dtype)
    costs.cumsum(out=spent[1:])
    cuts = [0, *ends]
    marks = spent[cuts].tolist()
    share, longest = marks[-1] / len(ends), max(end - begin for begin, end in pairwise(marks))
    if longest <= _EVEN * share or np.diff(spent[first]).max() > share:
        return [[Chunk(*pair)] for pair in pairwise(cuts)]
    cuts = [0, *np.searchsorted(spent, share * np.arange(1, len(ends))).tolist(), len(costs)]
    plans = []
    for thread, (begin, end) in enumerate(pairwise(cuts)):
        after, before = first[first >= begin][0], first[first <= end][-1]
        if after > before:
            return [[Chunk(*pair)] for pair in pairwise([0, *ends])]
        parts = (
            Chunk(before, end, thread),
            Chunk(after, before),
            Chunk(begin, after, thread - 1),
        )
        plans.append([part for part in parts if part.begin < part.end])
    return plans


class Worklist:
    """The steps of clients that share one `RoundTrace`.

    The calling thread does as much as possible of the work that needs Python, once for all the
    threads. Threads that competed for the interpreter's lock would each be slower.
    """

    def __init__(
        self,
        job: Job,
        trace: RoundTrace,
        executable: Executable,
        feed: Feed,
        entries: Sequence[Entry],
        threads: int,
    ) -> None:
        self._job, self._trace, self._executable, self._feed = job, trace, executable, feed
        self._reports = bool(trace.structure.end)
        costs = [task.cost + _STEP_COST * task.steps + _CLIENT_COST for task, _ in entries]
        shares = balanced(costs, min(threads, len(entries)))
        tasks, self._memories = zip(*[entries[n] for share in shares for n in share], strict=True)
        self._tasks, self._order = tasks, (order := Order(tasks))
        ends = [int(order.first[end]) for end in accumulate(map(len, shares))]
        step_costs = order.counts + _STEP_COST
        step_costs[order.first[:-1]] += _CLIENT_COST
        self._chunks = chunks(step_costs, order.first, ends)

        self._counts, self._losses, self._clipped = np.zeros((3, len(tasks), order.steps.max()))
        self._counts[order.owners, order.numbers] = order.counts
        self._outcomes = np.zeros((len(tasks), columns.FIRST_MEMORY))
        self._outcomes[:, columns.WEIGHT] = [task.weight for task in tasks]
        self._clients = self._addresses()

        template, self._sources = job.template, feed.sources(tasks)
        touched = template.activation_bytes * int(order.counts.max()) + 4096
        reach = _CALL_BYTES // (touched + trace.broadcast.x.nbytes)
        self._reach = max(1, reach if self._sources else min(reach, _LOADED_BYTES // touched))

    def _addresses(self) -> np.ndarray:
        """Returns, for each client, the addresses that its start and end programs receive.

        The columns are those from `round_trace.WEIGHT` on. This also allocates the tensors that
        receive what each client keeps for its next round.
        """
        start, like = self._outcomes.ctypes.data, self._trace.kept
        places = np.arange(start, start + self._outcomes.nbytes, 8).reshape(self._outcomes.shape)
        if not (like or self._memories[0]):
            return places
        self._kept = [
            {n: torch.empty(x.shape, dtype=x.dtype) for n, x in like.items()} for _ in self._tasks
        ]
        tensors = (
            (*a.values(), *b.values()) for a, b in zip(self._memories, self._kept, strict=True)
        )
        return np.hstack([places, np.array([[*map(Tensor.data_ptr, each)] for each in tensors])])

    def work(
        self,
        runtimes: Sequence[Runtime],
        accumulators: Sequence[Accumulator],
        in_threads: InThreads,
    ) -> None:
        """Trains the clients, and adds their updates and statistics to `accumulators`."""
        cancelled, executable = self._job.cancelled, self._executable
        handed_over = [threading.Event() for _ in runtimes]

        def blocks(thread: int, relay: int | None) -> dict[int, Tensor]:
            runtime, is_relayed = runtimes[thread if relay is None else relay], relay is not None
            return {
                n: runtime.block((n, is_relayed), size)
                for n, size in executable.persistent_sizes.items()
            }

        def serve(thread: int, _: object) -> None:
            for chunk, own, calls in plans[thread]:
                if chunk.relay is not None and chunk.relay != thread:
                    while not (handed_over[chunk.relay].wait(0.05) or cancelled.is_set()):
                        pass
                bound = shared[thread] | {PersistentBuffer(n): block for n, block in own.items()}
                for end, rows in calls:
                    if cancelled.is_set():
                        return
                    executable.run(runtimes[thread], bound, rows.values)
                    if not self._reports and end in self._order.first:
                        self._finish(int(self._order.owners[end - 1]), own, accumulators[thread])
                if chunk.relay == thread:
                    handed_over[thread].set()

        whole = self._rows(0, len(self._order.owners)) if self._sources else None
        plans = [
            [(each, blocks(thread, each.relay), self._calls(each, whole)) for each in own]
            for thread, own in enumerate(self._chunks)
        ]
        shared = [self._bound(accumulator) for accumulator in accumulators[: len(plans)]]
        in_threads(serve, plans, [1] * len(plans))
        if self._reports:
            self._note(accumulators[0])

    def _bound(self, accumulator: Accumulator) -> dict[Hashable, Tensor]:
        """Returns the tensors that a thread's programs use, by the memory that each stands for.

        They are the thread's sums of uploads, and the trace's constants and Python floats.
        """
        trace, sums = self._trace, accumulator.total.tensors()
        for name, like in trace.sums.items():
            if name not in sums:
                sums[name] = torch.zeros(like.shape, dtype=like.dtype)
            check_same_shape(name, sums[name].shape, like.shape)
        accumulator.total.set_tensors(sums)
        own = {Sum(name): sums[name] for name in trace.sums}
        return dict([*own.items(), *trace.constants.items(), (NUMBERS, trace.numbers)])

    def _calls(self, chunk: Chunk, whole: CallRows | None) -> Iterator[tuple[int, CallRows]]:
        """Splits `chunk` into calls of compiled code.

        For each call, it yields the step that the call stops before, and the call's rows. The rows
        are slices of `whole` if all the rows were made beforehand.
        """
        stops = {*range(chunk.begin, chunk.end, self._reach), chunk.end}
        if not self._reports:
            stops |= {n for n in self._order.first.tolist() if chunk.begin < n < chunk.end}
        for begin, end in pairwise(sorted(stops)):
            if whole is None:
                yield end, self._rows(begin, end)
            else:
                own = whole.values[self._row_of(begin) : self._row_of(end)]
                yield end, CallRows(own, whole.tensors)

    def _row_of(self, step: int) -> int:
        """Returns how many rows run before a call that begins with `step`."""
        order = self._order
        if step == len(order.owners):
            return step + 2 * len(self._tasks)
        return step + 2 * int(order.owners[step]) + bool(order.numbers[step])

    def _rows(self, begin: int, end: int) -> CallRows:
        """Returns the rows for the steps from `begin` up to `end`.

        Each step has a row. A row for the start program comes before a client's first step, and a
        row for the end program comes after its last step.
        """
        executable, order, span = self._executable, self._order, slice(begin, end)
        if self._sources is None:
            steps, tensors = self._feed.loaded(self._tasks, order, span, executable.step)
        else:
            steps, tensors = self._feed.gathered(
                self._tasks, self._sources, order, span, executable.step
            )
        owners, offset = order.owners[span], self._row_of(begin)
        cells = 8 * (owners * self._counts.shape[1] + order.numbers[span])
        steps[:, 1 + columns.LOSS] = self._losses.ctypes.data + cells
        steps[:, 1 + columns.CLIPPED] = self._clipped.ctypes.data + cells
        width = 1 + self._clients.shape[1]
        rows = np.zeros((self._row_of(end) - offset, max(width, steps.shape[1])), np.int64)
        rows[np.arange(begin + 1 - offset, end + 1 - offset) + 2 * owners, : steps.shape[1]] = steps
        for table, edges, side in (
            (executable.start, order.first[:-1], 0),
            (executable.end, order.first[1:], 1),
        ):
            low, high = edges.searchsorted((begin + side, end + side)).tolist()
            places = edges[low:high] + np.arange(2 * low, 2 * high, 2) + (side - offset)
            rows[places, 0], rows[places, 1:width] = table, self._clients[low:high]
        return CallRows(rows, tensors)

    def _finish(self, owner: int, blocks: dict[int, Tensor], accumulator: Accumulator) -> None:
        """Computes one client's upload in Python, for a round whose end was not compiled."""
        own = slice(owner, owner + 1)
        steps = Steps(torch.from_numpy(self._counts[own]), CPU)
        steps.losses, steps.clipped = (
            torch.from_numpy(x[own]) for x in (self._losses, self._clipped)
        )
        steps.gradients += int(self._order.steps[owner]) * self._trace.gradients
        finish_clients(
            self._job, self._tasks[own], *self._trace.client_in(blocks), steps, accumulator
        )

    def _note(self, accumulator: Accumulator) -> None:
        """Records the clients' statistics as `Accumulator.note` does, but faster, in NumPy."""
        (weights, accepted, distances), steps = self._outcomes.T, self._order.steps
        stats = np.empty((len(Stat), len(steps)))
        # A batch with no label has a loss of NaN and a gradient of 0.
        has_loss = self._losses == self._losses
        counts = self._counts * has_loss
        with np.errstate(all="ignore"):
            terms = np.array([np.where(has_loss, self._losses, 0) * counts, counts, self._clipped])
            # torch takes these sums, so that they round as on the other engines.
            losses, examples, clipped = torch.from_numpy(terms).sum(2).numpy()
            stats[Stat.LOSS] = losses / examples
        stats[Stat.WEIGHT] = weights * accepted
        stats[Stat.SQUARED_DISTANCE] = distances
        stats[Stat.CLIPPED] = clipped / steps
        stats[Stat.GRADIENTS] = steps * self._trace.gradients
        stats[Stat.BYTES] = self._trace.nbytes
        accumulator.stats.numpy()[[task.row for task in self._tasks]] = stats.T
        accumulator.total.weight += weights.sum()
        if self._trace.kept:
            accumulator.kept |= {
                task.row: own for task, own in zip(self._tasks, self._kept, strict=True)
            }
