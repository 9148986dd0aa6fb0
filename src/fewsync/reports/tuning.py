"""Builds the tables that show how a comparison tuned each method's settings."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fewsync.reports.estimates import shown
from fewsync.reports.measures import Metric
from fewsync.reports.methods import assignments, differing
from fewsync.reports.runs import StoredRun
from fewsync.reports.tables import Cell, ReportTable, Tone
from fewsync.runs.comparison import (
    ComparisonFolder,
    Search,
    TrialScore,
    TuningResult,
    comparison_of,
)
from fewsync.runs.discovery import planned_in


class Tuned(NamedTuple):
    winners: list[ReportTable]
    trials: list[ReportTable]
    cautions: list[str]


def _number(score: float | None, metric: Metric, is_own: bool) -> Cell:
    """Returns a score's cell. If the method has its own measure, the cell names that measure."""
    if score is None:
        return Cell("")
    value = score * metric.scale
    if is_own:
        return Cell(shown(value, metric.digits), metric.titled(metric.name))
    return Cell(shown(value, metric.digits), numbers={"value": value})


def _scores(
    trial: TrialScore | None, search: Search, metric: Metric, is_confirmed: bool
) -> list[Cell]:
    """Returns a trial's score and, if any trial was confirmed, its score in the longer runs."""
    metric, is_own = Metric(search.measure) if search.measure else metric, bool(search.measure)
    first = _number(trial.score if trial else None, metric, is_own)
    if trial is not None and trial.stopped_at is not None:
        first = Cell(f"stopped at round {trial.stopped_at}", tone=Tone.FAINT)
    elif trial is not None and trial.score is None:
        first = Cell("diverged", tone=Tone.BAD)
    return [first, _number(trial.confirmed if trial else None, metric, is_own)][: 1 + is_confirmed]


def _untried(search: Search) -> list[str]:
    """Returns the winner's settings that had the same value in every trial."""
    varied = differing([trial.settings for trial in search.trials])
    return [name for name in search.winner or {} if name not in varied]


def _winner_row(label: str, search: Search, metric: Metric, is_confirmed: bool) -> list[Cell]:
    winner, untried = search.winner or {}, _untried(search)
    winning = next((trial for trial in search.trials if trial.settings == winner), None)
    tuned = assignments({name: value for name, value in winner.items() if name not in untried})
    note = f"not tuned: {assignments({name: winner[name] for name in untried})}" if untried else ""
    stopped = sum(trial.stopped_at is not None for trial in search.trials)
    diverged = sum(trial.score is None and trial.stopped_at is None for trial in search.trials)
    ends = (f"{n} {end}" for n, end in ((diverged, "diverged"), (stopped, "stopped")) if n)
    return [
        Cell(label),
        Cell(tuned or "none", note),
        Cell(", ".join(search.edges) or "none", tone=Tone.CAUTION if search.edges else Tone.FAINT),
        Cell(str(len(search.trials)), ", ".join(ends)),
        *_scores(winning, search, metric, is_confirmed),
    ]


def _tunings(runs: Sequence[StoredRun]) -> Iterator[tuple[Path, TuningResult]]:
    """Yields each comparison of the `runs`, with the searches of the methods that its plan lists.

    A run that was dropped or set aside may have been tuned otherwise, so it brings no searches.
    """
    is_whole = not any(run.is_partial for run in runs)
    placed = {run.place.comparison for run in runs if run.place}
    for path in dict.fromkeys(filter(None, (comparison_of(run.folder) for run in runs))):
        labels = planned_in(path).methods.values()
        if (path in placed or not labels) and (
            tuning := ComparisonFolder(path).read_tuning(is_whole)
        ):
            found = tuning.methods
            searches = {label: found[label] for label in labels or found if label in found}
            yield path, tuning.model_copy(update={"methods": searches})


def tuning_tables(runs: Sequence[StoredRun]) -> Tuned:
    found = [(path, tuning) for path, tuning in _tunings(runs) if tuning.methods]
    tuned = Tuned([], [], [])
    for number, (path, tuning) in enumerate(found, 1):
        metric, searches = Metric(tuning.measure), tuning.methods.items()
        trials = [(label, trial) for label, search in searches for trial in search.trials]
        suffix, where = (f"-{number}", f" in {path.name}") if found[1:] else ("", "")
        scores = [metric.titled(metric.name.capitalize())]
        notes = [
            f"Each trial was judged by its {metric.name} over {tuning.rounds} rounds. Where the "
            "winning value is the least or the greatest tried, a better one may lie beyond."
        ]
        if any(trial.stopped_at is not None for _, trial in trials):
            notes.append("A trial was stopped early if it had no hope of winning.")
        if is_confirmed := any(trial.confirmed is not None for _, trial in trials):
            scores.append(metric.titled("Confirmed"))
            notes.append(
                'The best trials were run again on another seed, and "Confirmed" is their score '
                "in that run. The defaults, or else the trial with the best first score, win "
                "unless another is clearly better there, so the winner need not have the best "
                "score in either column."
            )
        rows = [_winner_row(label, search, metric, is_confirmed) for label, search in searches]
        columns = ["Method", "Winner", "At an edge", "Trials", *scores]
        tuned.winners.append(
            ReportTable(f"tuning{suffix}", f"Tuning{where}", columns, rows, notes, 3)
        )
        rows = [
            [
                Cell(label),
                Cell(assignments(trial.settings)),
                *_scores(trial, search, metric, is_confirmed),
            ]
            for label, search in searches
            for trial in search.trials
        ]
        columns = ["Method", "Settings", *scores]
        tuned.trials.append(
            ReportTable(f"trials{suffix}", f"Each trial{where}", columns, rows, notes[1:], 2)
        )
        if edges := [f"{label} ({', '.join(s.edges)})" for label, s in searches if s.edges]:
            tuned.cautions.append(
                f"Tuning{where} ended at the edge of what was tried for {'; '.join(edges)}."
            )
        if same := [f"{label} ({', '.join(u)})" for label, s in searches if (u := _untried(s))]:
            tuned.cautions.append(
                f"Some settings{where} had one value in every trial, and so were not tuned: "
                f"{'; '.join(same)}."
            )
    return tuned
