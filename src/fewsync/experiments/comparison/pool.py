"""Processes that share a comparison's runs.

Unlike the standard library's pools, this pool reports every round to the parent, lets its runs save
a checkpoint when it is stopped, and leaves no process behind when it is killed.
"""

import heapq
import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, cast

import cloudpickle
import torch

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.memory import free_bytes

_PROCESS_BYTES = 1 << 30
"""The memory that a process needs besides its data."""


class PlannedRun(NamedTuple):
    """One run to train. `experiment` is the index of the experiment that it belongs to."""

    experiment: int
    spec: Any
    folder: Path
    rounds: int
    attempts: int = 0
    """How often the run was found to be in the hands of another machine or command."""


Chain = Iterator[list[PlannedRun]]
"""Yields waves of runs. The next wave is requested once every run of the last wave has ended."""
Train = Callable[[PlannedRun, Callable[[int, float], None]], None]
OnRound = Callable[[PlannedRun, int, float], None]
"""A callback that takes the run, the round that just ended, and that round's seconds."""


def threads_for(runs: int) -> int:
    """Returns the number of threads for each of `runs` runs.

    The number is fixed, since a run's rounding must not depend on what else is running.
    """
    return max(1, torch.get_num_threads() // runs)


def processes_for(threads: int, data_bytes: int) -> int:
    """Returns how many processes fit in the cores and memory, given each one's threads and data."""
    # Each holds the data, and copies it once more into clients.
    room = free_bytes() // (_PROCESS_BYTES + 2 * data_bytes)
    return max(1, min(torch.get_num_threads() // max(1, threads), room))


class _Queue:
    """The runs that are ready to start.

    An experiment's chains take turns, so that an early estimate of the time is based on all
    methods. A run that someone else is training comes last.
    """

    def __init__(self, chains: Sequence[Chain]) -> None:
        self._chains = chains
        self._turns, self._unfinished = [0] * len(chains), [0] * len(chains)
        self._waiting: list[tuple[int, int, int, int, PlannedRun]] = []
        for chain in range(len(chains)):
            self._extend(chain)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take(self) -> tuple[int, PlannedRun]:
        return heapq.heappop(self._waiting)[3:]

    def note_ended(self, chain: int) -> None:
        self._unfinished[chain] -= 1
        if not self._unfinished[chain]:
            self._extend(chain)

    def _extend(self, chain: int) -> None:
        for run in next(filter(None, self._chains[chain]), []):
            self._turns[chain] += 1
            self._unfinished[chain] += 1
            heapq.heappush(
                self._waiting, (run.attempts, run.experiment, self._turns[chain], chain, run)
            )


def run_all(chains: Sequence[Chain], train: Train, size: int, on_round: OnRound) -> None:
    """Trains every run of `chains` in `size` processes, or in this process if `size` is 1.

    Each process trains many runs, and so reuses its compiled code.
    """
    queue = _Queue(chains)
    if size > 1:
        with _processes(size, _pickled(train)) as pipes:
            _share(pipes, queue, on_round)
    while queue:
        chain, run = queue.take()
        train(run, partial(on_round, run))
        queue.note_ended(chain)


def _pickled(thing: Any) -> bytes:
    """Serialises `thing` for another process.

    cloudpickle handles what a notebook defines, and `torch.save` writes each storage once for all
    of its views.
    """
    file = io.BytesIO()
    try:
        torch.save(thing, file, pickle_module=cloudpickle, pickle_protocol=4)
    except Exception as error:
        raise InputError(
            f"The comparison cannot be sent to other processes: {error}. Give jobs=1."
        ) from error
    return file.getvalue()


def _received(pipe: Connection) -> Any:
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)  # from our own parent


def _serve(pipe: Connection) -> None:
    """Trains the runs that arrive on `pipe`.

    It sends a message for each round, and then None or an error when the run ends.
    """

    def die_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    def stop(*_: object) -> None:
        # A scheduler signals every process, and the parent passes its own signal on as well.
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    threading.Thread(target=die_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt, OSError):
        signal.signal(signal.SIGTERM, stop)
        try:
            train = _received(pipe)
            while True:
                train(_received(pipe), lambda *round: pipe.send(round))
                pipe.send(None)
        except (FewsyncError, OSError) as error:
            pipe.send(error)
        except Exception:  # A notebook would not show what this process prints.
            pipe.send(FewsyncError(f"A run failed in its process.\n{traceback.format_exc()}"))
    os._exit(0)  # Everything is on disk, and unloading torch is slow.


def _share(pipes: list[Connection], queue: _Queue, on_round: OnRound) -> None:
    idle = list(pipes)
    busy: dict[Connection, tuple[int, PlannedRun]] = {}
    while queue or busy:
        while queue and idle:
            pipe = idle.pop()
            busy[pipe] = queue.take()
            with suppress(OSError):  # If the process has died, `recv` reports it below.
                pipe.send_bytes(_pickled(busy[pipe][1]))
        for pipe in cast(list[Connection], wait(list(busy))):
            chain, run = busy[pipe]
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                raise FewsyncError(
                    f"The process that ran {run.folder} died. If it ran out of memory, "
                    "carry on with fewer jobs."
                ) from None
            if isinstance(message, Exception):
                raise message
            if message is None:
                del busy[pipe]
                idle.append(pipe)
                queue.note_ended(chain)
            else:
                on_round(run, *message)


@contextmanager
def _starting() -> Iterator[None]:
    """Keeps child processes started in this block from rerunning the script or receiving Ctrl-C.

    The parent handles Ctrl-C, and then signals each child once.
    """
    with ExitStack() as stack:
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = ModuleType("__main__")
        if threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN)
            )
        yield


@contextmanager
def _processes(size: int, train: bytes) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("spawn")  # A fork of torch's threads can hang.
    pipes, processes = [], []
    try:
        with _starting():
            for _ in range(size):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs,))
                process.start()
                theirs.close()
                pipes.append(ours)
                processes.append(process)
        for pipe in pipes:
            with suppress(OSError):  # If the process has died, its first run reports it.
                pipe.send_bytes(train)
        yield pipes
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()
