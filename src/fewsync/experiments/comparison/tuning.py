"""Choosing each method's settings from its trials, on validation data alone."""

import json
import math
from statistics import fmean
from typing import Any

from fewsync.experiments.comparison.pool import Job
from fewsync.experiments.comparison.search import edges
from fewsync.experiments.outcome import finished_outcome

# One evaluation would reward a lucky last cohort.
_EVALUATIONS_AVERAGED = 3


def score(trial: Job, measure: str) -> float | None:
    """None if the trial diverged."""
    outcome = finished_outcome(trial.folder, trial.config)
    if outcome is None or outcome["diverged"]:
        return None
    lines = (trial.folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    values = [record[measure] for record in map(json.loads, lines) if measure in record]
    last = values[-_EVALUATIONS_AVERAGED:]
    return None if None in last else fmean(last)


def verdict(
    points: list[dict[str, Any]], scores: list[float | None], measure: str
) -> dict[str, Any]:
    """If every trial diverged, the first stands, and its final runs record what becomes of it."""
    sign = -1 if measure == "validation_accuracy" else 1
    ranks = [math.inf if value is None else sign * value for value in scores]
    winner = points[ranks.index(min(ranks))]
    return {
        "trials": [{"settings": p, "score": s} for p, s in zip(points, scores, strict=True)],
        "winner": winner,
        "edges": edges(winner, points),
    }
