"""Threads that share a round's work.

Threads, unlike processes, need no `__main__` guard, no pickled model and no second copy of the
data. torch releases the interpreter's lock while it computes.
"""

import heapq
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Literal, TypeVar

import torch

from fewsync.engines.heap import keep_freed_memory

Item = TypeVar("Item")

# The speed-up from each further thread within one operation, as a fraction of a core.
_INTRA_OP_GAIN = 0.6
_MAX_THREADS = 1024


def balanced(costs: Sequence[float], bins: int) -> list[list[int]]:
    """Shares the indices of `costs` among `bins` bins, giving the costliest to the lightest bin
    first."""
    shares: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0.0, number) for number in range(bins)]
    for position in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, number = loads[0]
        shares[number].append(position)
        heapq.heapreplace(loads, (load + costs[position], number))
    return shares


def waves(costs: Sequence[float], threads: int) -> list[list[list[int]]]:
    """Shares the indices of `costs` among the threads, in one or two waves that run in sequence.

    Five equal items would leave one of two cores idle for a third of the time. The items left over
    therefore get a wave of their own, with several cores each, if that is estimated to be quicker.
    """

    def duration(wave: list[list[int]]) -> float:
        longest = max(sum(costs[position] for position in share) for share in wave)
        return longest / (1 + _INTRA_OP_GAIN * (threads // len(wave) - 1))

    def shared(positions: list[int]) -> list[list[int]]:
        shares = balanced([costs[p] for p in positions], min(threads, len(positions)))
        return [[positions[i] for i in share] for share in shares]

    by_cost = sorted(range(len(costs)), key=lambda position: -costs[position])
    plans = [[shared(by_cost)]]
    if (left := len(costs) % threads) and len(costs) > threads:
        plans.append([shared(by_cost[left:]), shared(by_cost[:left])])
    return min(plans, key=lambda plan: sum(map(duration, plan)))


def _use_threads(count: int) -> None:
    # Reading the count also makes a new thread take torch's default now, so that the default cannot
    # overwrite this setting later.
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@contextmanager
def at_most(cores: int | Literal["auto"]) -> Iterator[None]:
    """Limits torch's operations to `cores` threads, and restores torch's setting afterwards."""
    callers = torch.get_num_threads()
    try:
        _use_threads(callers if cores == "auto" else min(cores, callers))
        yield
    finally:
        torch.set_num_threads(callers)


class Threads:
    """A pool of `count` threads that share `cores` cores. The calling thread is the first."""

    def __init__(self, cancelled: threading.Event) -> None:
        self.count = self.cores = 1
        self._cancelled = cancelled
        self._pool = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="fewsync")

    @contextmanager
    def open(self) -> Iterator[None]:
        keep_freed_memory()
        with self._pool:
            yield

    def resize(self, count: int, cores: int) -> None:
        # Between waves the first thread keeps to its own share of the cores too: after a parallel
        # operation, OpenMP's idle threads would spin on the cores that the others need.
        self.count, self.cores = count, cores
        _use_threads(cores // count)

    @contextmanager
    def all_cores(self) -> Iterator[None]:
        """Lets torch use all the cores, for large work that the calling thread does alone."""
        _use_threads(self.cores)
        try:
            yield
        finally:
            _use_threads(self.cores // self.count)

    def run(
        self,
        work: Callable[[int, Item], None],
        items: Sequence[Item],
        costs: Sequence[float],
        regroup: bool = False,
    ) -> None:
        """Calls ``work(thread, item)`` for each item.

        The costs alone decide which thread gets an item, so that sums round the same way in every
        run. With `regroup`, a wave with fewer items than threads gives each item more cores.
        """

        def serve(thread: int, share: list[int], cores: int) -> None:
            try:
                _use_threads(cores)
                # OpenMP's threads would inherit the setting, and keep it after the run.
                with _denormals_flushed() if cores == 1 else nullcontext():
                    for position in share:
                        if not self._cancelled.is_set():
                            work(thread, items[position])
            except BaseException:
                self._cancelled.set()
                raise

        if not items:
            return
        if self._cancelled.is_set():  # `clear` takes a lock, which Ctrl-C could leave held.
            self._cancelled.clear()
        for wave in waves(costs, self.count) if regroup else [balanced(costs, self.count)]:
            cores = self.cores // len(wave)
            with _interrupts_deferred(self._cancelled) if self.count > 1 else nullcontext():
                others = [
                    self._pool.submit(serve, n, s, cores) for n, s in enumerate(wave) if n and s
                ]
                try:
                    serve(0, wave[0], cores)
                finally:
                    wait(others)
                for other in others:
                    other.result()
        _use_threads(self.cores // self.count)


@contextmanager
def _interrupts_deferred(cancelled: threading.Event) -> Iterator[None]:
    """Makes Ctrl-C set `cancelled` at once, but raise its exception only when the block ends.

    An exception within `concurrent.futures` can leave a lock held, and the pool then never shuts
    down. A second Ctrl-C is not deferred, in case a step does not end.
    """
    caught: list[BaseException] = []

    def defer(handler: Callable[..., object], *arguments: object) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            if caught:
                raise
            caught.append(error)
            cancelled.set()

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # Only it runs signal handlers.
            for number in signal.SIGINT, signal.SIGTERM:
                if callable(handler := signal.getsignal(number)):
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, partial(defer, handler))
        yield
    if caught:
        raise caught[0]


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Treats denormal floats, such as float32 values under 1e-38, as zero on this thread.

    A CPU is very slow on them, and they fill an LSTM's gradients and a dead unit's momentum.
    """
    was_flushing = math.ulp(0.0) * 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
