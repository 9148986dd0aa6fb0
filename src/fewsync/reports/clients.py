"""Reports on the clients: their scores under the final model, and the examples they hold."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fewsync.reports.curves import style_of
from fewsync.reports.figures import (
    GRID,
    MUTED,
    PALETTE,
    Image,
    figure_with_legend,
    label,
    new_figure,
    render_image,
)
from fewsync.reports.measures import Metric, Reading, RunMeasure, State
from fewsync.reports.methods import Method, contenders, runs_of
from fewsync.reports.results import name_cell, summary_rows
from fewsync.reports.runs import Array, ClientColumns, StoredRun
from fewsync.reports.tables import ReportTable

_MAX_CLIENT_COLUMNS = 8
_OWN = "own test examples"
_EXPLAINED = {
    _OWN: "A client is scored on its own test examples.",
    "test set weighted by class mix": (
        "Clients have no test examples of their own, so a client's score is an estimate: the "
        "score on each class of the test set, weighted by that client's mix of classes."
    ),
}

_MAX_NAMED_TICKS = 20
_MAX_NAME_LENGTH = 14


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
            value = run.last_kept(metric.key + ending)
            return math.nan if value is None else metric.scale * value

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
    if len(names) <= _MAX_CLIENT_COLUMNS and all(
        run.clients.names == names and run.clients.measured_on == _OWN for run in runs
    ):
        return measures + [measure(name, client(index)) for index, name in enumerate(names)]
    return [*measures, measure("Worst client", lambda run: _scores(run, metric)[0])]


def client_tables(methods: Sequence[Method], metric: Metric) -> list[ReportTable]:
    if not metric.is_of_clients:  # A reference's outcome may list other clients.
        methods = contenders(methods)
    complete = [run for run in runs_of(methods) if run.complete]
    if not (runs := complete if metric.is_of_clients else _scored(methods, metric)):
        return []
    measures = _measures(runs, metric)
    rows = summary_rows(methods, measures)
    ways = dict.fromkeys(run.clients.measured_on or "" for run in runs)
    table = ReportTable(
        "clients",
        f"The final model's {metric.noun} for each client",
        ["Method", *(measure.title for measure in measures)],
        [[name_cell(method), *row] for method, row in zip(methods, rows, strict=True)],
        [
            "Every client counts equally. The worst tenth is the mean over that share of a run's "
            "clients, rounded up to a whole client.",
            *(_EXPLAINED[way] for way in ways if way in _EXPLAINED),
        ],
    )
    return [table]


def _plot_scores(methods: Sequence[Method], metric: Metric) -> Figure:
    lines = []
    for method in sorted(methods, key=lambda method: method.position):
        if scores := [_scores(run, metric) for run in _scored([method], metric)]:
            # Runs may have scored different numbers of clients, so each is read at the same shares.
            count = max(map(len, scores))
            middles = (np.arange(count) + 0.5) / count
            mean = np.mean([each[(middles * len(each)).astype(int)] for each in scores], axis=0)
            edges, steps = np.linspace(0, 1, count + 1), np.append(mean, mean[-1])
            style = style_of(method)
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


def client_images(methods: Sequence[Method], metric: Metric) -> list[Image]:
    if not _scored(methods, metric):
        return []
    caption = "Each run's clients are sorted, and then the seeds are averaged."
    return [
        render_image(
            "clients", f"{metric.noun.title()} by client", caption, _plot_scores(methods, metric)
        )
    ]


def _name_clients(axes: Axes, names: Sequence[str]) -> None:
    axes.set_xlim(0.5, len(names) + 0.5)
    if len(names) <= _MAX_NAMED_TICKS:
        crowded = len(names) * max(map(len, names)) > 28
        axes.set_xticks(
            range(1, len(names) + 1),
            [label(name, _MAX_NAME_LENGTH) for name in names],
            rotation=90 if crowded else 0,
        )


def _draw_sizes(axes: Axes, sizes: Sequence[int]) -> None:
    if len(sizes) <= _MAX_NAMED_TICKS:
        axes.bar(range(1, len(sizes) + 1), sizes, color=PALETTE[0])
    else:
        axes.stairs(sizes, np.arange(len(sizes) + 1) + 0.5, fill=True, color=PALETTE[0])
    axes.set_ylabel("Examples")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.grid(visible=False, axis="x")


def _plot_partition(clients: ClientColumns) -> Figure:
    counts = clients.classes
    if counts is None:
        order = np.argsort(-clients.examples, kind="stable")
        figure, (sizes,) = new_figure(size=(6, 4.2))
        below, across = sizes, "Clients, largest first"
    else:
        shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
        order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
        figure, (sizes, below) = new_figure(2, size=(6, 5.6), sharex=True, height_ratios=(2, 5))
        across, classes = "Clients, by their commonest class", counts.shape[1]
        # A few tiny clients may hold a single class. Scaling the colours to them would make all the
        # other clients pale, so use a high quantile.
        darkest = float(np.quantile(shares.max(axis=1), 0.95, method="higher"))
        image = below.imshow(
            shares[order].T,
            cmap="Blues",
            norm=PowerNorm(0.6, vmin=0, vmax=darkest),  # so that small shares show
            aspect="auto",
            extent=(0.5, len(order) + 0.5, classes - 0.5, -0.5),
            interpolation="nearest" if len(order) <= 500 else "antialiased",
        )
        figure.colorbar(
            image,
            ax=below,
            format=PercentFormatter(1),
            label="Share of a client's examples",
            extend="max" if darkest < shares.max() else "neither",
        )
        below.grid(visible=False)
        below.set_ylabel("Class")
        below.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
        if classes == len(clients.class_names) <= _MAX_NAMED_TICKS:
            below.set_yticks(
                range(classes), [label(n, _MAX_NAME_LENGTH) for n in clients.class_names]
            )
    _draw_sizes(sizes, clients.examples[order].tolist())
    _name_clients(below, [clients.names[index] for index in order])
    below.set_xlabel(across)
    return figure


def partition_images(methods: Sequence[Method]) -> list[Image]:
    """Returns the figure for the first run that recorded its clients, or an empty list."""
    for method in methods:
        for run in method.runs:
            if sizes := run.clients.examples.tolist():
                each = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
                caption = (
                    f"The training data of {method.name} with seed {run.seed}: {len(sizes):,} "
                    f"clients of {each} examples."
                )
                return [
                    render_image(
                        "partition", "The partition", caption, _plot_partition(run.clients)
                    )
                ]
    return []
