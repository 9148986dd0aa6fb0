"""Builds the tables that show how a comparison tuned each method's settings."""

from collections.abc import Sequence
from typing import NamedTuple

from fewsync.reports.estimates import shown
from fewsync.reports.measures import Metric
from fewsync.reports.methods import assignments
from fewsync.reports.runs import StoredRun
from fewsync.reports.tables import Cell, ReportTable, Tone
from fewsync.runs.comparison import ComparisonFolder, Search, TrialScore, comparison_of


class Tuned(NamedTuple):
    winners: list[ReportTable]
    trials: list[ReportTable]
    cautions: list[str]


def _score(trial: TrialScore | None, metric: Metric) -> Cell:
    if trial is None or trial.score is None:
        return Cell("diverged" if trial else "", tone=Tone.BAD)
    value = trial.score * metric.scale
    return Cell(shown(value, metric.digits), numbers={"value": value})


def _winner_row(label: str, search: Search, metric: Metric) -> list[Cell]:
    winning = next((trial for trial in search.trials if trial.settings == search.winner), None)
    diverged = sum(trial.score is None for trial in search.trials)
    return [
        Cell(label),
        Cell(assignments(search.winner or {}) or "none"),
        Cell(", ".join(search.edges) or "none", tone=Tone.CAUTION if search.edges else Tone.FAINT),
        Cell(str(len(search.trials)), f"{diverged} diverged" if diverged else ""),
        _score(winning, metric),
    ]


def tuning_tables(runs: Sequence[StoredRun]) -> Tuned:
    is_whole = not any(run.is_partial for run in runs)
    comparisons = dict.fromkeys(filter(None, (comparison_of(run.folder) for run in runs)))
    found = [
        (path, result)
        for path in comparisons
        if (result := ComparisonFolder(path).read_tuning(is_whole))
    ]
    tuned = Tuned([], [], [])
    for number, (path, tuning) in enumerate(found, 1):
        metric, searches = Metric(tuning.measure), tuning.methods.items()
        score = metric.titled(metric.name.capitalize())
        suffix, where = (f"-{number}", f" in {path.name}") if found[1:] else ("", "")
        note = (
            f"Each trial was judged by its {metric.name} over {tuning.rounds} rounds. Where the "
            "winning value is the least or the greatest tried, a better one may lie beyond."
        )
        winners = [_winner_row(label, search, metric) for label, search in searches]
        columns = ["Method", "Winner", "At an edge", "Trials", score]
        tuned.winners.append(
            ReportTable(f"tuning{suffix}", f"Tuning{where}", columns, winners, [note], 3)
        )
        trials = [
            [Cell(label), Cell(assignments(trial.settings)), _score(trial, metric)]
            for label, search in searches
            for trial in search.trials
        ]
        columns = ["Method", "Settings", score]
        tuned.trials.append(
            ReportTable(f"trials{suffix}", f"Each trial{where}", columns, trials, (), 2)
        )
        if edges := [f"{label} ({', '.join(s.edges)})" for label, s in searches if s.edges]:
            tuned.cautions.append(
                f"Tuning{where} ended at the edge of what was tried for {'; '.join(edges)}."
            )
    return tuned
