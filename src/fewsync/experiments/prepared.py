"""A run that is ready to start, whether a configuration or Python objects described it."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

from fewsync.adapters.batch import CPU
from fewsync.adapters.examples import Examples, Reader
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.launch import is_first_rank
from fewsync.core.progress import duration
from fewsync.core.seeding import preserved_generators
from fewsync.experiments.outcome import Roster, outcome_of
from fewsync.runs.descriptions import write_outcome
from fewsync.runs.folder import Record, RunFolder
from fewsync.simulation.checks import memory_logger
from fewsync.simulation.options import options_among
from fewsync.simulation.population import load_client
from fewsync.simulation.result import Callback, DivergedError, Result
from fewsync.simulation.simulate import simulate
from fewsync.simulation.tensorboard import TensorBoard

_SLOW_ROUND = 1e8
"""The work in a round, as parameters × steps, from which the time is estimated in advance.

A lighter round ends within seconds, and then gives a better estimate itself.
"""
LAZY_CLIENTS_SEEN = 4
_NOT_TIMED = (
    *("clients_per_round", "sampler", "aggregator", "attack", "patience"),
    *("lora", "test", "validation", "client_test"),
)


class _Enough(Exception):
    """Ends a dry run at once, since a run that stops in order goes on to score its model."""


@contextmanager
def quiet(but_for_memory: bool = False) -> Iterator[None]:
    """Silences fewsync's warnings, except perhaps the one about the memory that a run needs.

    The real run would repeat them, and trials at too high a learning rate would give many.
    """
    with ExitStack() as stack:
        for logger in (logging.getLogger("fewsync"), memory_logger):
            stack.callback(logger.setLevel, logger.level)
            is_shown = but_for_memory and logger is memory_logger
            logger.setLevel(logging.WARNING if is_shown else logging.ERROR)
        yield


def opened(clients: Sequence[Any], read: Reader, seed: int, most: int) -> dict[int, Examples]:
    """Reads clients by index: all those of a list, or at most `most` evenly spaced lazy ones."""
    if isinstance(clients, list | tuple):
        return {index: read(data, f"client {index}") for index, data in enumerate(clients)}
    spread = range(0, len(clients), -(-len(clients) // most) or 1)
    return {index: load_client(clients, index, read, seed) for index in spread}


@dataclass(frozen=True)
class PreparedRun:
    """The arguments for one call of `simulate`, and what the run's folder stores beside them."""

    model: nn.Module
    clients: Sequence[Any]
    algorithm: Algorithm
    options: dict[str, Any]
    """The keyword arguments for `simulate`."""
    roster: Roster
    stored: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the run's `RunFolder`, such as the text of its config.toml."""
    tensorboard: bool = False
    """Whether to write events for TensorBoard into the run's folder."""
    boards: Sequence[Path] = ()
    """Further folders to write those events into."""
    listed: Sequence[Any] | None = None
    """The clients that the outcome describes, if they are not those that train."""
    has_loaded_weights: bool = False
    """Whether the weights came from `start_from`, so that the model's code does not give them."""

    def given(self, **changes: Any) -> "PreparedRun":
        """Returns the same run with `changes` to its options."""
        return replace(self, options=self.options | changes)

    def train(
        self, path: Path, *, resume: bool, callbacks: Sequence[Callback] = (), **about: Any
    ) -> Result:
        """Trains in the folder at `path`, and writes how the run ended.

        `callbacks` follow the run's own, and `about` holds further fields of the `RunFolder`.
        """
        folder = RunFolder(path, self.options["privacy"] is not None, **self.stored, **about)
        callbacks = [*self.options.get("callbacks", ()), *callbacks]
        with ExitStack() as stack:
            for board in (*self.boards, *[folder.tensorboard] * self.tensorboard):
                callbacks.append(stack.enter_context(TensorBoard(board)))
            try:
                result = self._simulate(checkpoint=folder, resume=resume, callbacks=callbacks)
            except DivergedError as error:
                self._write_outcome(path, error.result, str(error))
                raise
        self._write_outcome(path, result, None)
        return result

    def _simulate(self, **changes: Any) -> Result:
        return simulate(self.model, self.clients, self.algorithm, **self.options | changes)

    def _write_outcome(self, path: Path, result: Result, failure: str | None) -> None:
        if is_first_rank():
            outcome = outcome_of(
                self.listed or self.clients, self.options, self.roster, result, failure
            )
            write_outcome(path, outcome)

    def first_record(self, evaluates: bool) -> Record:
        """Takes one throwaway step, so that bad input fails early, and returns its record."""
        options_among(self.options).check_client_count(len(self.clients))
        every = 1 if evaluates else self.options["rounds"]
        return self._dry_run(1, local_steps=1, engine="loop", workers=1, eval_every=every)

    def sample_of_clients(self) -> dict[int, Examples]:
        """Reads the clients by index, or only a few of them if they are lazy."""
        read = options_among(self.options).reader(self.model, CPU, self.options)
        with preserved_generators():
            return opened(self.clients, read, self.options["seed"], LAZY_CLIENTS_SEEN)

    def time_estimate(self, rounds: float) -> list[str]:
        """Returns a line that estimates the time for `rounds`, or no line if rounds are quick."""
        options, clients = options_among(self.options), self.sample_of_clients()
        options.check_client_count(len(self.clients))
        cohort = options.clients_per_round or len(self.clients)
        steps = cohort * fmean(options.steps(c, i) if c.size else 0 for i, c in clients.items())
        weights = (p.numel() for p in self.model.parameters() if not nn.parameter.is_lazy(p))
        if rounds < 2 or steps * sum(weights) < _SLOW_ROUND:
            return []
        threads = torch.get_num_threads() if options.workers == "auto" else options.workers
        few = sorted(clients.values(), key=lambda client: -client.size)[: min(cohort, threads)]
        # The job is as long as this many rounds of the dry run, whose first round is a warm-up.
        short_rounds = math.ceil(steps * rounds / (2 * len(few)))
        unset = dict.fromkeys(_NOT_TIMED) | {"privacy": options.example_privacy}
        short = replace(self, clients=few).given(**unset, rounds=3)
        try:
            with quiet():
                last = short._dry_run(2, local_steps=2, sweep_rounds=short_rounds)
        except InputError:  # If the run has that fault too, it will say so.
            return []
        seconds = last["seconds"] * short_rounds
        return [f"Training should take about {duration(seconds)}, from a few steps."]

    def _dry_run(self, rounds: int, **changes: Any) -> Record:
        """Trains for the first `rounds` rounds, stores nothing, and returns the last record."""

        def stop(record: Record, _: nn.Module) -> None:
            if record["round"] == rounds:
                raise _Enough(record)

        unset: dict[str, Any] = {"local_epochs": None, "checkpoint_every": None}
        unset |= dict.fromkeys(("distributed", "progress"), False)
        if privacy := options_among(self.options).example_privacy:
            # Finding every client's multiplier for this job, which is not the real one, takes long.
            unset["privacy"] = replace(privacy, epsilon=None, noise_multiplier=10.0)
        try:
            return self._simulate(**unset, **changes, callbacks=[stop]).history[-1]
        except _Enough as enough:
            return dict(enough.args[0])
