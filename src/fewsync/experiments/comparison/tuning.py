"""Choosing each method's settings from its trials, on validation data alone."""

import math
from statistics import fmean
from typing import Any

from fewsync.core.errors import InputError
from fewsync.experiments.comparison.pool import PlannedRun
from fewsync.experiments.comparison.search import edges
from fewsync.runs.comparison import Search, TrialScore
from fewsync.runs.descriptions import finished_outcome
from fewsync.runs.history import read_history

# One evaluation would reward a lucky last cohort.
_EVALUATIONS_AVERAGED = 3


def score(trial: PlannedRun, measure: str) -> float | None:
    """None if the trial diverged."""
    outcome = finished_outcome(trial.folder, trial.config.rounds)
    if outcome is None or outcome.diverged:
        return None
    if trial.config.client_test:  # A trial scores each client on its validation examples.
        measure = measure.replace("validation", "client")
    try:
        history = read_history(trial.folder, trial.config.rounds)
        values = [record[measure] for record in history if measure in record]
        if not values:
            raise InputError(f"A trial's history is damaged: it has no {measure}.")
    except InputError as error:
        raise InputError(f"{error} Delete {trial.folder}, and it will be run again.") from error
    mean = fmean(values[-_EVALUATIONS_AVERAGED:])
    return mean if math.isfinite(mean) else None


def choose(points: list[dict[str, Any]], scores: list[float | None], measure: str) -> Search:
    """If every trial diverged, the first stands, and its final runs record what becomes of it."""
    sign = -1 if measure == "validation_accuracy" else 1
    ranks = [math.inf if value is None else sign * value for value in scores]
    winner = points[ranks.index(min(ranks))]
    trials = [TrialScore(settings=p, score=s) for p, s in zip(points, scores, strict=True)]
    return Search(trials=trials, winner=winner, edges=edges(winner, points))
