"""Short throwaway runs, which show whether a run can start and how long it will take."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

import torch

from fewsync.core.errors import InputError
from fewsync.core.progress import duration
from fewsync.engines.choice import within_job_of
from fewsync.experiments.config import with_noise_fixed
from fewsync.experiments.problem import Problem
from fewsync.experiments.runner import simulate_problem
from fewsync.runs.folder import Record
from fewsync.simulation.checks import memory_logger
from fewsync.simulation.result import DivergedError, Result

_SLOW_ROUND = 1e8
"""The work in a round, as parameters × steps, from which the time is estimated in advance.

A lighter round ends within seconds, and then gives a better estimate itself.
"""


@contextmanager
def quiet() -> Iterator[None]:
    """Silences fewsync's warnings.

    The real run would repeat them, and trials at too high a learning rate would give many.
    """
    logger = logging.getLogger("fewsync")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def check_starts(problem: Problem) -> None:
    """Takes one step of the run, so that bad input fails early.

    Only the warning about the memory that the run will need is shown.
    """
    problem = replace(problem, config=with_noise_fixed(problem.config))
    memory_logger.setLevel(logging.WARNING)
    try:
        _dry_run(problem, rounds=1, local_steps=1, engine="loop", workers=1)
    finally:
        memory_logger.setLevel(logging.NOTSET)


def time_estimate(problem: Problem, rounds: float) -> list[str]:
    """Returns a line that estimates the time for `rounds`, or no line if rounds are quick."""
    config, sizes = problem.config, [len(targets) for _, targets in problem.clients]
    cohort = config.clients_per_round or len(sizes)
    batch = max(1, max(sizes) if config.batch_size == "full" else config.batch_size)
    batches = fmean(math.ceil(size / batch) for size in sizes)
    steps = cohort * (config.local_steps or (config.local_epochs or 1) * batches)
    if rounds < 2 or steps * sum(p.numel() for p in problem.model.parameters()) < _SLOW_ROUND:
        return []
    threads = torch.get_num_threads() if config.workers == "auto" else config.workers
    few = sorted(problem.clients, key=lambda client: -len(client[1]))[: min(cohort, threads)]
    unset = dict.fromkeys(("clients_per_round", "privacy", "aggregator", "attack"))
    try:  # The first round is a warm-up.
        with within_job_of(steps * rounds / (2 * len(few))):
            last = _dry_run(replace(problem, clients=few), rounds=2, local_steps=2, **unset)
    except InputError:  # If the run has that fault too, it will say so.
        return []
    seconds = last["seconds"] / (2 * len(few)) * steps * rounds
    return [f"Training should take about {duration(seconds)}, from a few steps."]


def _dry_run(problem: Problem, **changes: object) -> Record:
    unset = dict.fromkeys(("local_epochs", "checkpoint_every", "test", "validation", "patience"))
    problem = replace(problem, client_test=None)
    with quiet():
        return last_record(lambda: simulate_problem(problem, **unset, **changes, distributed=False))


def last_record(dry_run: Callable[[], Result]) -> Record:
    """Calls `dry_run`, and returns its last record, even if it diverges.

    A dry run that diverges has still shown that the job starts. The real run will report any
    divergence.
    """
    try:
        return dry_run().history[-1]
    except DivergedError as error:
        return error.result.history[-1]
