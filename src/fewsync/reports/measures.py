"""Defines the quantities in the results table, and how each is read from one run.

It also parses the targets and rounds that a user asks for, and chooses their defaults.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from enum import StrEnum
from functools import reduce
from numbers import Integral
from typing import NamedTuple

import numpy as np

from fewsync.core.errors import InputError, unknown_name
from fewsync.reports.runs import SCORES, SPREADS, Series, Status, StoredRun

_ROUNDING = 1e-9
_SETS = ("client_", "test_", "validation_", "train_")
_GOALS = {
    **dict.fromkeys(("loss", "error", "perplexity", "ppl", "nll", "mse", "rmse", "mae"), "min"),
    **dict.fromkeys(("accuracy", "acc", "precision", "recall", "f1", "auc", "auroc", "r2"), "max"),
}
"""Whether a score should be low or high, by the last word of its name."""


def goal_of(key: str) -> str | None:
    """Returns "min" or "max" if the name of the score `key` tells which is better, or else None."""
    if key in SPREADS:
        return "min" if key.endswith("_std") else goal_of(key.removesuffix("_worst"))
    words = re.split(r"[\W_]+", key.lower())
    return None if {"neg", "negative", "inverse"} & set(words) else _GOALS.get(words[-1])


@dataclass(frozen=True)
class Metric:
    """A score in the history, such as `test_accuracy`."""

    key: str
    goal: str | None = None
    """Whether the score should be low ("min") or high ("max"). By default, its name decides."""

    @classmethod
    def named(cls, name: str, goal: str | None, runs: Sequence[StoredRun]) -> "Metric":
        """Returns the score that a user chose to rank by, or raises `InputError`.

        `name` is a key of the history, or the name of a metric without the prefix of its set.
        """
        keys = (key for run in runs for key, each in run.history.scores.items() if len(each.rounds))
        known = dict.fromkeys(keys)
        key = next((key for start in ("", *_SETS) if (key := start + name) in known), None)
        if key is None:
            raise unknown_name("score to rank by:", name, known)
        if goal is None and goal_of(key) is None:
            raise InputError(
                f'Should {key} be low or high? Give rank_goal="min" or "max", which is --rank-goal '
                "in the command."
            )
        return cls(key, None if goal == goal_of(key) else goal)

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
        """The score's name without its set, such as "accuracy"."""
        start = next((s for s in _SETS if self.key.startswith(s) and self.key not in SPREADS), "")
        return self.key.removeprefix(start).replace("_", " ")

    @property
    def is_of_clients(self) -> bool:
        return self.key.startswith("client_")

    @property
    def is_accuracy(self) -> bool:
        return "accuracy" in self.key and self.key in (*SCORES, *SPREADS)

    @property
    def is_loss(self) -> bool:
        """Whether the score is known to be better when it is lower."""
        return (self.goal or goal_of(self.key)) == "min"

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        return 1 if (self.goal or goal_of(self.key)) == "max" else -1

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
        rounds, values = run.history.series(self.key)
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
    NOT_APPLICABLE = "n/a"
    """The run is a reference, whose rounds involve no communication."""


class Reading(NamedTuple):
    """One run's value in one column of the results table."""

    state: State
    value: float = math.nan


class RunMeasure(NamedTuple):
    """A column of the results table, with the function that reads its value from one run."""

    title: str
    read: Callable[[StoredRun], Reading]
    sign: int
    """1 if a higher value is better, and -1 if a lower one is."""
    digits: str
    """The format of a value, such as ".2f"."""
    counts_rounds: bool = False
    depends_on_length: bool = True


def _absent(run: StoredRun, otherwise: State = State.NOT_EVALUATED) -> Reading:
    return Reading(State.DIVERGED if run.diverged else otherwise)


def _known(value: float, *, partial: bool = False) -> Reading:
    if math.isnan(value):
        return Reading(State.DIVERGED)
    return Reading(State.PARTIAL if partial else State.EXACT, float(value))


def rounds_to(metric: Metric, target: float) -> RunMeasure:
    """Returns the table column that gives how many rounds a run took to reach the score `target`.

    Only evaluated rounds count. `target` is in the displayed unit, so an accuracy is in percent.
    """

    def read(run: StoredRun) -> Reading:
        if run.is_reference:
            return Reading(State.NOT_APPLICABLE)
        rounds, values = metric.of(run)
        reached = rounds[metric.sign * (values - target) >= -_ROUNDING * abs(target)]
        if len(reached):
            return _known(reached[0])
        if run.diverged or not len(rounds):
            return _absent(run)
        return Reading(State.CENSORED, float(rounds[-1]))

    goal = f"{target:g}%" if metric.is_accuracy else f"{metric.noun} {target:g}"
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

    title = metric.titled(f"{'Top' if metric.sign > 0 else 'Lowest'} {metric.noun}")
    return RunMeasure(title, read, metric.sign, metric.digits)


def final_score(metric: Metric) -> RunMeasure:
    def read(run: StoredRun) -> Reading:
        value = run.last_kept(metric.key)
        if run.diverged or value is None:
            return _absent(run)
        return _known(value * metric.scale, partial=run.status is Status.UNFINISHED)

    return RunMeasure(metric.titled(f"Final {metric.noun}"), read, metric.sign, metric.digits)


def parse_target(given: float | str, metric: Metric) -> float:
    """Returns a target in the displayed unit. As accuracies, 0.71, 71 and "71%" all give 71."""
    text = str(given).strip()
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not metric.is_accuracy:
        if text.endswith("%") or not math.isfinite(value):
            raise InputError(
                f"These runs are judged by {metric.name}, so a target is a number such as 0.5, "
                f"not {text!r}."
            )
        return value
    if not 0 < value <= 100:
        raise InputError(f"A target is an accuracy such as 0.71, 71 or 71%, not {text!r}.")
    return value if text.endswith("%") or value > 1 else round(100 * value, 10)


def checked_round(given: int) -> int:
    if not isinstance(given, Integral) or given < 1:
        raise InputError(f"A round is a whole number from 1, not {given!r}.")
    return int(given)


def default_targets(runs: Sequence[StoredRun], metric: Metric) -> list[float]:
    """Returns the scores for the "Rounds to" columns, for when the user gives no targets.

    They are the median over the runs of the best score in the first quarter of training, and of the
    best score overall. Each is rounded so that it is easier to reach.
    """
    curves = [metric.sign * metric.of(run).values for run in runs if not run.diverged]
    bests = [np.maximum.accumulate(c[np.isfinite(c)]) for c in curves if np.isfinite(c).any()]
    if not bests:
        return []
    levels = metric.sign * np.median([(best[len(best) // 4], best[-1]) for best in bests], axis=0)
    if metric.is_accuracy and metric.sign > 0:
        return [float(level) for level in np.floor(levels) if level > 0]
    two_digits = Context(prec=2, rounding=ROUND_FLOOR if metric.sign > 0 else ROUND_CEILING)
    return [float(two_digits.create_decimal(str(level))) for level in levels]


def default_rounds(runs: Sequence[StoredRun], metric: Metric) -> list[int]:
    """Returns the rounds for the "At round" columns, for when the user gives none.

    Of the rounds at which every run was evaluated, these are the middle one and the last one. The
    last is left out if it would repeat every run's final score. Runs that diverged are ignored.
    """
    undiverged = [run for run in runs if not run.diverged]
    evaluated = [rounds for run in undiverged if len(rounds := metric.of(run).rounds)]
    shared = reduce(np.intersect1d, evaluated).tolist() if evaluated else []
    if not shared:
        return []
    middle = [shared[len(shared) // 2 - 1]] if len(shared) > 1 else []
    all_end_there = all(
        run.complete and run.best_round == shared[-1] for run in runs if not run.diverged
    )
    return middle if all_end_there else [*middle, shared[-1]]
