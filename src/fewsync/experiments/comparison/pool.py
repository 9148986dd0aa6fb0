"""Processes that share a comparison's runs.

Unlike the standard library's pools, this one hears of every round, lets its runs save a checkpoint
when it is stopped, and leaves no process behind when it is killed.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple, cast

from fewsync import data
from fewsync.core.errors import FewsyncError
from fewsync.engines.choice import within_job_of
from fewsync.experiments.config import RunConfig
from fewsync.experiments.dry_run import quiet
from fewsync.experiments.problem import build_problem, load_data
from fewsync.experiments.runner import run_problem
from fewsync.simulation.result import DivergedError


class PlannedRun(NamedTuple):
    config: RunConfig
    folder: Path
    job_rounds: int = 0
    """Of the whole comparison."""


OnRound = Callable[[PlannedRun, int, float], None]
"""Takes the run, the round that it has ended and the seconds that the round took."""
RunAll = Callable[[Iterable[PlannedRun], OnRound], None]


def _run(run: PlannedRun, splits: data.Splits, on_round: Callable[[int, float], None]) -> None:
    # A run that diverges says so in its outcome.
    with quiet(), suppress(DivergedError), within_job_of(run.job_rounds):
        run_problem(
            build_problem(run.config, splits),
            run.folder,
            resume=True,
            callbacks=[lambda record, _: on_round(record["round"], record["seconds"])],
        )


def _serve(pipe: Connection) -> None:
    """Answer each run with its rounds, and then with None or an error."""

    def die_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    splits = None
    with suppress(KeyboardInterrupt, EOFError):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        while run := pipe.recv():
            try:
                splits = splits or load_data(run.config)
                _run(run, splits, lambda *round: pipe.send(round))
                pipe.send(None)
            except (FewsyncError, OSError) as error:
                pipe.send(error)
    os._exit(0)  # Everything is on disk, and unloading torch is slow.


def _share(pipes: list[Connection], runs: Iterable[PlannedRun], on_round: OnRound) -> None:
    waiting, idle = deque(runs), list(pipes)
    busy: dict[Connection, PlannedRun] = {}
    while waiting or busy:
        while waiting and idle:
            pipe = idle.pop()
            busy[pipe] = waiting.popleft()
            pipe.send(busy[pipe])
        for pipe in cast(list[Connection], wait(list(busy))):
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                raise FewsyncError(
                    f"The process that ran {busy[pipe].folder} died. If it ran out of memory, "
                    "carry on with fewer --jobs."
                ) from None
            if isinstance(message, Exception):
                raise message
            if message is None:
                del busy[pipe]
                idle.append(pipe)
            else:
                on_round(busy[pipe], *message)


@contextmanager
def pool(size: int, splits: data.Splits) -> Iterator[RunAll]:
    """A function that trains runs on `splits`. With a `size` of 1, it does so in this process."""

    def in_turn(runs: Iterable[PlannedRun], on_round: OnRound) -> None:
        for run in runs:
            _run(run, splits, partial(on_round, run))

    if size <= 1:
        yield in_turn
        return
    context = multiprocessing.get_context("spawn")  # A fork of torch's threads can hang.
    pipes, processes = [], []
    try:
        # The children inherit this: Ctrl-C is the parent's to handle, and it passes it on once.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            for _ in range(size):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs,))
                process.start()
                theirs.close()
                pipes.append(ours)
                processes.append(process)
        finally:
            signal.signal(signal.SIGINT, handler)
        yield partial(_share, pipes)
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()
