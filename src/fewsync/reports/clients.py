"""Reports the final model's score on each client, and on the worst tenth of the clients."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from fewsync.core.figures import GRID, MUTED
from fewsync.reports.history import Array
from fewsync.reports.measures import Metric, Reading, RunMeasure, State
from fewsync.reports.methods import Method
from fewsync.reports.pictures import Picture, figure_with_legend, label, picture, series_style
from fewsync.reports.results import summary_rows
from fewsync.reports.runs import StoredRun
from fewsync.reports.tables import Cell, ReportTable

_MAX_NAMED = 8
_OWN = "own test examples"
_EXPLAINED = {
    _OWN: "A client is scored on its own test examples.",
    "test set weighted by class mix": (
        "Clients have no test examples of their own, so a client's score is an estimate: the "
        "score on each class of the test set, weighted by that client's mix of classes."
    ),
}


def _scores(run: StoredRun, metric: Metric) -> Array:
    """Returns the run's client scores, worst first, leaving out clients that have no score."""
    scores = metric.scale * run.clients.scores[metric.noun]
    return metric.sign * np.sort(metric.sign * scores[np.isfinite(scores) & run.complete])


def _scored(methods: Sequence[Method], metric: Metric) -> list[StoredRun]:
    return [run for method in methods for run in method.runs if len(_scores(run, metric))]


def _measures(runs: Sequence[StoredRun], metric: Metric) -> list[RunMeasure]:
    def measure(title: str, of: Callable[[StoredRun], float]) -> RunMeasure:
        def read(run: StoredRun) -> Reading:
            if run in runs and math.isfinite(value := of(run)):
                return Reading(State.EXACT, float(value))
            return Reading(State.DIVERGED if run.diverged else State.NOT_EVALUATED)

        return RunMeasure(metric.titled(title), read, metric.sign, metric.digits)

    def worst(share: int) -> Callable[[StoredRun], float]:
        return lambda run: (scores := _scores(run, metric))[: -(-len(scores) // share)].mean()

    def client(index: int) -> Callable[[StoredRun], float]:
        return lambda run: metric.scale * run.clients.scores[metric.noun][index]

    def recorded(ending: str) -> Callable[[StoredRun], float]:
        def of(run: StoredRun) -> float:
            rounds, values = run.history.scores[metric.key + ending]
            return metric.scale * float([math.nan, *values[rounds <= run.best_round]][-1])

        return of

    measures = [measure("Mean client", worst(1)), measure("Worst tenth", worst(10))]
    if metric.is_of_clients:
        measures = [
            measure("Mean client", recorded("")),
            measure("Worst tenth", recorded("_worst")),
            measure("Standard deviation", recorded("_std"))._replace(sign=-1),
        ]
    if not all(len(_scores(run, metric)) for run in runs):  # Runs from Python list no clients.
        return measures
    names = runs[0].clients.names
    # A client drawn by a partition is another client in each seed, so it has no column.
    if len(names) <= _MAX_NAMED and all(
        run.clients.names == names and run.clients.measured_on == _OWN for run in runs
    ):
        return measures + [measure(name, client(index)) for index, name in enumerate(names)]
    return [*measures, measure("Worst client", lambda run: _scores(run, metric)[0])]


def client_tables(methods: Sequence[Method], metric: Metric) -> list[ReportTable]:
    complete = [run for method in methods for run in method.runs if run.complete]
    if not (runs := complete if metric.is_of_clients else _scored(methods, metric)):
        return []
    measures = _measures(runs, metric)
    rows = summary_rows(methods, measures)
    ways = dict.fromkeys(run.clients.measured_on or "" for run in runs)
    table = ReportTable(
        "clients",
        f"The final model's {metric.noun} for each client",
        ["Method", *(measure.title for measure in measures)],
        [[Cell(method.name), *row] for method, row in zip(methods, rows, strict=True)],
        [
            "Every client counts equally. The worst tenth is the mean over that share of a run's "
            "clients, rounded up to a whole client.",
            *(_EXPLAINED[way] for way in ways if way in _EXPLAINED),
        ],
    )
    return [table]


def plot(methods: Sequence[Method], metric: Metric) -> Figure:
    lines = []
    for index, method in enumerate(methods):
        if scores := [_scores(run, metric) for run in _scored([method], metric)]:
            # Runs may have scored different numbers of clients, so each is read at the same shares.
            count = max(map(len, scores))
            middles = (np.arange(count) + 0.5) / count
            mean = np.mean([each[(middles * len(each)).astype(int)] for each in scores], axis=0)
            edges, steps = np.linspace(0, 1, count + 1), np.append(mean, mean[-1])
            style = series_style(index)
            style.update(drawstyle="steps-post", label=label(method.name))
            lines.append((edges, steps, style))
    figure, axes = figure_with_legend([Line2D([], [], **style) for _, _, style in lines])
    for edges, steps, style in reversed(lines):
        axes.plot(edges, steps, **style)
    axes.axvspan(0, 0.1, color=GRID, alpha=0.7, linewidth=0, zorder=0)
    axes.text(0, 1.01, "worst tenth", transform=axes.transAxes, color=MUTED, va="bottom")
    axes.set(xlim=(0, 1), xlabel="Clients, worst first", ylabel=metric.titled(metric.noun.title()))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def client_pictures(methods: Sequence[Method], metric: Metric) -> list[Picture]:
    if not _scored(methods, metric):
        return []
    caption = "Each run's clients are sorted, and then the seeds are averaged."
    return [picture("clients", f"{metric.noun.title()} by client", caption, plot(methods, metric))]
