"""Defines the quantities in the results table, and how each is read from one run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from fewsync.reports.history import SCORES, Series
from fewsync.reports.runs import Status, StoredRun

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Metric:
    """A score in the history, such as `test_accuracy`."""

    key: str

    @classmethod
    def shared_by(cls, runs: Sequence[StoredRun]) -> "Metric":
        """Returns the first score in `SCORES` that all the evaluated runs have."""
        held = [{key for key in SCORES if len(run.history.scores[key].rounds)} for run in runs]
        evaluated = [keys for keys in held if keys - {"train_loss"}] or held
        return cls(next((k for k in SCORES if all(k in keys for keys in evaluated)), "train_loss"))

    @property
    def name(self) -> str:
        return self.key.replace("train_loss", "training_loss").replace("_", " ")

    @property
    def noun(self) -> str:
        return self.key.rpartition("_")[2]

    @property
    def is_of_clients(self) -> bool:
        return self.key.startswith("client_")

    @property
    def is_accuracy(self) -> bool:
        return self.noun == "accuracy" and self.key in SCORES

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        return 1 if self.is_accuracy else -1

    @property
    def scale(self) -> int:
        return 100 if self.is_accuracy else 1

    @property
    def digits(self) -> str:
        return ".2f" if self.is_accuracy else "#.4g"

    def titled(self, text: str) -> str:
        return f"{text} (%)" if self.is_accuracy else text

    def of(self, run: StoredRun) -> Series:
        """Returns this score's series for `run`, in the displayed unit. Accuracy is in percent."""
        rounds, values = run.history.scores.get(self.key) or (np.empty(0, np.int64), np.empty(0))
        return Series(rounds, values * self.scale)


class State(StrEnum):
    """Says whether a `Reading` has an exact value and, if it does not, why."""

    EXACT = "exact"
    CENSORED = "not reached"
    """The run never reached the target. The value is the last round that was evaluated."""
    PARTIAL = "so far"
    """The value comes from an unfinished run."""
    DIVERGED = "diverged"
    NOT_RUN = "not run"
    NOT_EVALUATED = "not evaluated"


class Reading(NamedTuple):
    state: State
    value: float = math.nan


class RunMeasure(NamedTuple):
    """A column of the results table, with the function that reads its value from one run."""

    title: str
    read: Callable[[StoredRun], Reading]
    sign: int
    digits: str
    counts_rounds: bool = False
    depends_on_length: bool = True


def _absent(run: StoredRun, otherwise: State = State.NOT_EVALUATED) -> Reading:
    return Reading(State.DIVERGED if run.diverged else otherwise)


def _known(value: float, *, partial: bool = False) -> Reading:
    if math.isnan(value):
        return Reading(State.DIVERGED)
    return Reading(State.PARTIAL if partial else State.EXACT, float(value))


def rounds_to(metric: Metric, target: float) -> RunMeasure:
    """Returns the measure of the first evaluated round that reaches `target`.

    `target` is in the displayed unit, so an accuracy is in percent.
    """

    def read(run: StoredRun) -> Reading:
        rounds, values = metric.of(run)
        reached = rounds[metric.sign * (values - target) >= -_ROUNDING * abs(target)]
        if len(reached):
            return _known(reached[0])
        if run.diverged or not len(rounds):
            return _absent(run)
        return Reading(State.CENSORED, float(rounds[-1]))

    goal = f"{target:g}%" if metric.is_accuracy else f"loss {target:g}"
    return RunMeasure(
        f"Rounds to {goal}", read, -1, ".1f", counts_rounds=True, depends_on_length=False
    )


def score_at(metric: Metric, round_number: int) -> RunMeasure:
    def read(run: StoredRun) -> Reading:
        if round_number > run.history.rounds:
            return _absent(run, State.NOT_RUN)
        rounds, values = metric.of(run)
        found = values[rounds == round_number]
        return _known(found[0]) if len(found) else Reading(State.NOT_EVALUATED)

    title = metric.titled(f"At round {round_number}")
    return RunMeasure(title, read, metric.sign, metric.digits, depends_on_length=False)


def best_score(metric: Metric) -> RunMeasure:
    def read(run: StoredRun) -> Reading:
        values = metric.of(run).values
        if not np.isfinite(values).any():
            return _absent(run)
        best = metric.sign * np.nanmax(metric.sign * values)
        return _known(best, partial=run.status is Status.UNFINISHED)

    title = metric.titled("Top accuracy" if metric.is_accuracy else "Lowest loss")
    return RunMeasure(title, read, metric.sign, metric.digits)


def final_score(metric: Metric) -> RunMeasure:
    def read(run: StoredRun) -> Reading:
        rounds, values = metric.of(run)
        values = values[rounds <= run.best_round]
        if run.diverged or not len(values):
            return _absent(run)
        return _known(values[-1], partial=run.status is Status.UNFINISHED)

    return RunMeasure(metric.titled(f"Final {metric.noun}"), read, metric.sign, metric.digits)
