"""Chooses a method's settings, using only validation data.

Trials run in waves, and a trial is stopped if it falls far behind the best of the earlier waves.
The best few then run again, for longer and on another seed. Every decision depends only on scores,
and never on which run ends first.
"""

import math
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple, cast

from torch import nn

from fewsync.core.errors import InputError
from fewsync.experiments.comparison.experiment import Experiment, RunSpec
from fewsync.experiments.comparison.plan import PlannedMethod
from fewsync.experiments.comparison.search import Point, Span, Walk, edges, grid, random_points
from fewsync.runs.comparison import Search, TrialScore
from fewsync.runs.descriptions import finished_outcome
from fewsync.runs.folder import Record
from fewsync.runs.history import read_history
from fewsync.runs.private import whole

Wave = list[tuple[RunSpec, Path]]

CONFIRMED = 3
"""How many of a method's trials run again."""
_EVALUATIONS_AVERAGED = 3
"""A score is the mean of this many evaluations, since one would reward a lucky last cohort."""
_EVALUATIONS_PAIRED = 4
_SLOWER = 4
_HOPELESS = "hopeless"


class Curve(NamedTuple):
    """A trial's score at each evaluation, with its sign chosen so that lower is better."""

    losses: dict[int, float]
    """The losses by round. There are none if the trial diverged."""
    stopped_at: int | None = None
    key: str = ""
    """The entry of the history that the losses come from."""
    sign: int = 1

    @property
    def loss(self) -> float:
        count = 1 if self.stopped_at else _EVALUATIONS_AVERAGED
        last = list(self.losses.values())[-count:]
        return fmean(last) if last and all(map(math.isfinite, last)) else math.inf

    @property
    def is_complete(self) -> bool:
        return self.stopped_at is None and self.loss < math.inf


@dataclass(frozen=True)
class StopIfHopeless:
    """A callback that stops a trial which learns over four times as slowly as the `best` one.

    From a third of the way on, a trial is stopped in round r if its score is worse than every
    score that the best trial had from round r / 4 to its end.
    """

    best: Curve

    def __call__(self, record: Record, _: nn.Module) -> bool:
        losses, key, sign = self.best.losses, self.best.key, self.best.sign
        number, first, last = record["round"], min(losses), max(losses)
        if key not in record or not max(_SLOWER * first, last / 3) <= number < last:
            return False
        since = max(at for at in losses if _SLOWER * at <= number)
        if sign * record[key] <= max(loss for at, loss in losses.items() if at >= since):
            return False
        record[_HOPELESS] = True
        return True


def tune(
    experiment: Experiment, method: PlannedMethod
) -> Generator[Wave, None, tuple[Search, int]]:
    """Yields waves of runs, and returns the finished `Search` with the winning trial's number.

    The caller must run each wave before it asks for the next. If every trial diverged, the first
    trial wins, and its final runs record what happens.
    """
    plan, folder, walk = experiment.plan, experiment.folder, None
    if method.is_open:
        walk = Walk(cast(dict[str, Span], method.space), experiment.source.algorithm(plan, method))
    points, curves = yield from _trials(experiment, method, walk)

    complete = [n for n, curve in enumerate(curves) if curve.is_complete]
    ranked = sorted(complete, key=lambda n: curves[n].loss)
    # The defaults are always among the finalists, and win unless others are clearly better.
    finalists = list(dict.fromkeys([0] * (method.is_open and 0 in complete) + ranked))[:CONFIRMED]
    winner, confirmed = ranked[0] if ranked else 0, {}
    if plan.tuning.confirm_rounds and len(finalists) > 1:
        places = {n: folder.confirmation(method.slug, n + 1) for n in finalists}
        yield [(experiment.confirmation_spec(method, points[n]), at) for n, at in places.items()]
        rounds = plan.tuning.confirm_rounds
        confirmed = {n: _curve(experiment, method, at, rounds) for n, at in places.items()}
        winner = finalists[clear_winner(list(confirmed.values()))]

    def score(curve: Curve | None) -> float | None:
        return curve.sign * curve.loss if curve and curve.is_complete else None

    trials = [
        TrialScore(
            settings=point,
            score=score(curve),
            stopped_at=curve.stopped_at,
            confirmed=score(confirmed.get(n)),
        )
        for n, (point, curve) in enumerate(zip(points, curves, strict=True))
    ]
    at_edge = (walk.edges if walk else edges)(points[winner], points)
    search = Search(trials=trials, winner=points[winner], edges=at_edge)
    if curves[winner].key not in ("", experiment.score_key):
        search.measure = "validation_accuracy"
    return search, winner + 1


def clear_winner(curves: Sequence[Curve]) -> int:
    """Returns the index of the best curve, preferring an earlier one unless it clearly loses.

    A curve clearly loses if its last evaluations are worse than those of the other, on average, by
    more than the standard error of their differences. It does not lose to a curve that has ever
    relapsed to a score worse than all of its own, since those settings are near to diverging.
    """
    best = 0
    for index, curve in enumerate(curves[1:], 1):
        if not (curve.is_complete and curves[best].is_complete):
            best = index if curve.is_complete else best
            continue
        rounds = list(curve.losses)[-_EVALUATIONS_PAIRED:]
        gains = [curves[best].losses[at] - curve.losses[at] for at in rounds]
        first, *later = curve.losses.values()
        worst = max(first, *curves[best].losses.values())
        if not all(map(math.isfinite, gains)) or any(loss > worst for loss in later):
            continue
        error = stdev(gains) / math.sqrt(len(gains)) if gains[1:] else 0
        best = index if fmean(gains) > error else best
    return best


def _trials(
    experiment: Experiment, method: PlannedMethod, walk: Walk | None
) -> Generator[Wave, None, tuple[list[Point], list[Curve]]]:
    """Yields the waves of trials, and returns each trial's settings and its curve."""
    folder, tuning = experiment.folder, experiment.plan.tuning
    points: list[Point] = []
    curves: list[Curve] = []
    wave, later = _opening(experiment, method, walk), []
    if walk is None and tuning.stop_trials:  # The first third sets the pace for the rest.
        wave, later = wave[: -(-len(wave) // 3)], wave[-(-len(wave) // 3) :]
    while wave := wave[: tuning.trials - len(points)]:
        done = len(points)
        points += wave
        if walk is not None:
            points = folder.agree_on_trials(method.slug, points)
        stop = None
        if tuning.stop_trials and (complete := [each for each in curves if each.is_complete]):
            stop = StopIfHopeless(min(complete, key=lambda curve: curve.loss))
        places = {n: folder.trial(method.slug, n + 1) for n in range(done, len(points))}
        yield [(experiment.trial_spec(method, points[n], stop), at) for n, at in places.items()]
        curves += [_curve(experiment, method, at, tuning.tuning_rounds) for at in places.values()]
        wave, later = walk.next(points, [curve.loss for curve in curves]) if walk else later, []
    return points, curves


def _opening(experiment: Experiment, method: PlannedMethod, walk: Walk | None) -> list[Point]:
    trials, seed = experiment.plan.tuning.trials, experiment.plan.seeds[0]
    if experiment.plan.tuning.search == "grid":
        return walk.opening() if walk else grid(method.space, trials)
    if walk:
        return [walk.defaults, *random_points(method.space, trials // 2, seed)]
    return random_points(method.space, trials, seed)


def _curve(experiment: Experiment, method: PlannedMethod, trial: Path, rounds: int) -> Curve:
    """Reads the curve of a trial that has ended."""
    outcome, key, sign = finished_outcome(trial, rounds), experiment.score_key, experiment.sign
    if outcome is None or outcome.diverged:
        return Curve({})
    try:
        stops = (record["round"] for record in read_history(whole(trial)) if _HOPELESS in record)
        stopped_at = next(stops, None)
        records = list(read_history(whole(trial), stopped_at or rounds))
        # A client that lacks some classes has a huge loss on them, so the lowest loss of `alone`
        # would belong to models that have hardly trained.
        accuracy = re.sub("^(validation|client)_loss$", r"\1_accuracy", key)
        if method.baseline == "alone" and accuracy != key and accuracy in records[-1]:
            key, sign = accuracy, -1
        losses = {each["round"]: sign * each[key] for each in records if key in each}
        if not losses:
            raise InputError(f"A trial's history is damaged: it has no {key}.")
    except InputError as error:
        raise InputError(f"{error} Delete {trial}, and it will be run again.") from error
    return Curve(losses, stopped_at, key, sign)
