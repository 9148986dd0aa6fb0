"""Threads that share a round's work.

Threads, unlike processes, need no `__main__` guard, no pickled model and no second copy of the
data. torch releases the interpreter's lock while it computes.
"""

import ctypes
import heapq
import math
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from typing import TypeVar

import torch

Task = TypeVar("Task")

# What each further thread within one operation adds, as a share of a core.
_INTRA_OP_GAIN = 0.6


def balanced(costs: Sequence[float], bins: int) -> list[list[int]]:
    """Share out the positions of `costs`: the largest first, each to the lightest bin."""
    shares: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0.0, number) for number in range(bins)]
    for position in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, number = loads[0]
        shares[number].append(position)
        heapq.heapreplace(loads, (load + costs[position], number))
    return shares


def waves(costs: Sequence[float], lanes: int) -> list[list[list[int]]]:
    """The lanes' shares, in one or two waves.

    Five equal tasks would leave one of two cores idle for a third of the time. So tasks left over
    get a wave of their own, with several cores each, where that looks quicker.
    """

    def duration(wave: list[list[int]]) -> float:
        longest = max(sum(costs[position] for position in share) for share in wave)
        return longest / (1 + _INTRA_OP_GAIN * (lanes // len(wave) - 1))

    def shared(positions: list[int]) -> list[list[int]]:
        shares = balanced([costs[p] for p in positions], min(lanes, len(positions)))
        return [[positions[i] for i in share] for share in shares]

    by_cost = sorted(range(len(costs)), key=lambda position: -costs[position])
    plans = [[shared(by_cost)]]
    if (left := len(costs) % lanes) and len(costs) > lanes:
        plans.append([shared(by_cost[left:]), shared(by_cost[:left])])
    return min(plans, key=lambda plan: sum(map(duration, plan)))


def _use_threads(count: int) -> None:
    # The question also makes a new thread take its default now, and not over our setting later.
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


class _Cancelled(Exception):
    """Another lane has failed."""


class Lanes:
    """`count` threads that share `cores`. The calling thread is the first of them."""

    def __init__(self, count: int, cores: int) -> None:
        self.count, self._cores = count, cores
        self._pool = ThreadPoolExecutor(max(1, count - 1), thread_name_prefix="fewsync")
        self._cancelled = threading.Event()
        self._callers_threads = torch.get_num_threads()

    @contextmanager
    def open(self) -> Iterator[None]:
        # Between waves the first lane keeps to its own share of the cores too: after a parallel
        # operation, OpenMP's idle threads would spin on the cores that other lanes need.
        _use_threads(self._cores // self.count)
        try:
            with self._pool, _memory_kept():
                yield
        finally:
            torch.set_num_threads(self._callers_threads)

    @contextmanager
    def all_cores(self) -> Iterator[None]:
        """For large work on the calling thread alone."""
        _use_threads(self._cores)
        try:
            yield
        finally:
            _use_threads(self._cores // self.count)

    def check(self) -> None:
        """Called between steps, so that a failure or Ctrl-C stops every lane promptly."""
        if self._cancelled.is_set():
            raise _Cancelled

    def run(
        self,
        work: Callable[[int, Task], None],
        tasks: Sequence[Task],
        costs: Sequence[float],
        regroup: bool = False,
    ) -> None:
        """Call ``work(lane, task)`` for each task. The sharing is fixed, so that sums repeat.

        With `regroup`, a wave of fewer tasks than lanes gives each task more cores.
        """

        def lane(number: int, share: list[int], threads: int) -> None:
            try:
                _use_threads(threads)
                # OpenMP's threads would inherit the setting, and keep it after the run.
                with _denormals_flushed() if threads == 1 else nullcontext():
                    for position in share:
                        self.check()
                        work(number, tasks[position])
            except BaseException:
                self._cancelled.set()
                raise

        if not tasks:
            return
        for wave in waves(costs, self.count) if regroup else [balanced(costs, self.count)]:
            threads = self._cores // len(wave)
            others = [self._pool.submit(lane, n, s, threads) for n, s in enumerate(wave) if n and s]
            try:
                with suppress(_Cancelled):
                    lane(0, wave[0], threads)
                wait(others)
            except BaseException:
                self._cancelled.set()
                raise
            for other in others:
                with suppress(_Cancelled):
                    other.result()
        _use_threads(self._cores // self.count)


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Treat float32 values under 1e-38 as zero on this thread.

    A CPU is very slow on them, and they fill an LSTM's gradients and a dead unit's momentum.
    """
    was_flushing = math.ulp(0.0) * 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextmanager
def _memory_kept() -> Iterator[None]:
    """Stop glibc from handing each step's activations back to the system, to fault them in anew."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
    libc.mallopt(mmap_threshold, 32 << 20)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(top_pad, 64 << 20)
    try:
        yield
    finally:
        # The old values cannot be read. These are the ones that glibc settles on by itself in a
        # process that frees large tensors.
        libc.mallopt(trim_threshold, 64 << 20)
        libc.mallopt(top_pad, 128 << 10)
        libc.malloc_trim(0)
