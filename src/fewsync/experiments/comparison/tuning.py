"""Chooses a method's settings from its trials, using only validation data."""

import math
from collections.abc import Generator
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from fewsync.core.errors import InputError
from fewsync.experiments.comparison.experiment import Experiment
from fewsync.experiments.comparison.plan import PlannedMethod
from fewsync.experiments.comparison.search import Point, Span, edges, grid, random_points
from fewsync.experiments.comparison.walk import Walk
from fewsync.runs.comparison import Search, TrialScore
from fewsync.runs.descriptions import finished_outcome
from fewsync.runs.history import read_history
from fewsync.runs.private import whole

# One evaluation would reward a lucky last cohort.
_EVALUATIONS_AVERAGED = 3


def tune(
    experiment: Experiment, method: PlannedMethod
) -> Generator[list[tuple[Any, Path]], None, Search]:
    """Yields waves of trials as (spec, folder) pairs, and returns the finished `Search`.

    The caller must run each wave before it asks for the next. If every trial diverged, the first
    trial wins, and its final runs record what happens.
    """
    folder, budget = experiment.folder, experiment.tuning.trials
    walk = None
    if method.is_open:
        walk = Walk(cast(dict[str, Span], method.space), experiment.algorithm(method))
    points: list[Point] = []
    scores: list[float | None] = []
    losses: list[float] = []
    # Stored trials keep their settings, even if the search would now choose others.
    wave = stored = folder.read_trials(method.slug) if walk else []
    wave = wave or _opening(experiment, method, walk)
    while wave := wave[: budget - len(points)]:
        places = [folder.trial(method.slug, len(points) + 1 + n) for n in range(len(wave))]
        points += wave
        if walk and len(points) > len(stored):
            folder.write_trials(method.slug, points)
        yield [(experiment.trial_spec(method, p), at) for p, at in zip(wave, places, strict=True)]
        scores += [_score(experiment, place) for place in places]
        losses = [math.inf if s is None else -s if experiment.maximises else s for s in scores]
        wave = walk.next(points, losses) if walk else []
    winner = points[losses.index(min(losses))]
    return Search(
        trials=[TrialScore(settings=p, score=s) for p, s in zip(points, scores, strict=True)],
        winner=winner,
        edges=(walk.edges if walk else edges)(winner, points),
    )


def _opening(experiment: Experiment, method: PlannedMethod, walk: Walk | None) -> list[Point]:
    trials, seed = experiment.tuning.trials, experiment.seeds[0]
    if experiment.tuning.search == "grid":
        return walk.opening() if walk else grid(method.space, trials)
    if walk:
        return [walk.defaults, *random_points(method.space, trials // 2, seed)]
    return random_points(method.space, trials, seed)


def _score(experiment: Experiment, trial: Path) -> float | None:
    """Returns the mean of a trial's last evaluations, or None if the trial diverged."""
    rounds, measure = experiment.tuning.tuning_rounds, experiment.measure
    outcome = finished_outcome(trial, rounds)
    if outcome is None or outcome.diverged:
        return None
    if experiment.scores_clients:
        measure = measure.replace("validation", "client")
    try:
        records = read_history(whole(trial), rounds)
        values = [record[measure] for record in records if measure in record]
        if not values:
            raise InputError(f"A trial's history is damaged: it has no {measure}.")
    except InputError as error:
        raise InputError(f"{error} Delete {trial}, and it will be run again.") from error
    mean = fmean(values[-_EVALUATIONS_AVERAGED:])
    return mean if math.isfinite(mean) else None
