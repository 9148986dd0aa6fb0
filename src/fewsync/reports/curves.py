"""Draws learning curves, with bands over seeds, against rounds, traffic, computation and time."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from fewsync.reports.history import Array
from fewsync.reports.link import LinkModel
from fewsync.reports.measures import Metric
from fewsync.reports.methods import Method
from fewsync.reports.pictures import Picture, figure_with_legend, label, picture, series_style
from fewsync.reports.runs import StoredRun

Cost = Callable[[StoredRun], Array]
"""A function that returns what each round of a run cost, such as its bytes or seconds."""

_FEW_POINTS = 12
_BLOWN_UP = 100


class Band(NamedTuple):
    runs: list[StoredRun]
    x: Array
    values: Array
    """The scores, with a row for each run."""


def band(method: Method, metric: Metric, cost: Cost) -> Band | None:
    """Returns the scores of a method's finished runs, over the rounds that all of them evaluated.

    If no run has finished, the unfinished runs are used. Runs that diverged are always left out.
    """
    undiverged = [run for run in method.runs if not run.diverged and len(metric.of(run).rounds)]
    runs = [run for run in undiverged if run.complete] or undiverged
    if not runs:
        return None
    series = [metric.of(run) for run in runs]
    shared = reduce(np.intersect1d, (each.rounds for each in series))
    x = np.mean([cost(run).cumsum()[shared - 1] for run in runs], axis=0)
    return Band(runs, x, np.array([values[np.isin(rounds, shared)] for rounds, values in series]))


def _draw(axes: Axes, index: int, method: Method, metric: Metric, cost: Cost) -> Band | None:
    style, pooled = series_style(index), band(method, metric, cost)
    if pooled is not None:
        low, high = pooled.values.min(axis=0), pooled.values.max(axis=0)
        axes.fill_between(pooled.x, low, high, color=style["color"], alpha=0.13, linewidth=0)
        if len(pooled.x) <= _FEW_POINTS:
            style["markevery"] = None
        # Better methods are drawn in front.
        front = 3 - index / 100
        axes.plot(pooled.x, pooled.values.mean(axis=0), zorder=front, **style)
    for run in method.runs:
        rounds, values = metric.of(run)
        finite = np.isfinite(values)
        if pooled is None or run not in pooled.runs or len(rounds) > len(pooled.x):
            x, y = cost(run).cumsum()[rounds[finite] - 1], values[finite]
            axes.plot(x, y, alpha=0.7, color=style["color"], linewidth=0.5)
            if run.diverged:
                axes.plot(x[-1:], y[-1:], "x", color=style["color"])
    return pooled


def _limit(axes: Axes, metric: Metric, bands: Sequence[Band], start: float) -> None:
    """Fits the y axis to the values from `start` on, ignoring losses that have blown up."""
    values = np.concatenate([[], *(band.values[:, band.x >= start].ravel() for band in bands)])
    values = values[np.isfinite(values)]
    if not len(values):
        return
    low, high = values.min(), values.max()
    if not metric.is_accuracy and low > 0:
        starts = [band.values[0, 0] for band in bands if np.isfinite(band.values[0, 0])]
        high = values[values <= _BLOWN_UP * max(low, min(starts, default=high))].max()
        if high > 10 * low:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0, 0)))
            axes.set_ylim(low / 1.2, high * 1.2)
            return
    margin = 0.05 * ((high - low) or abs(high) or 1)
    axes.set_ylim(low - margin, high + margin)


def _legend(method: Method) -> str:
    """Returns a method's legend entry. It counts diverged runs, which may not be visible."""
    count = sum(run.diverged for run in method.runs)
    return label(method.name) + (f" ({count} diverged)" if count else "")


def plot(
    methods: Sequence[Method], metric: Metric, cost: Cost, across: str, *, start: float = 0
) -> Figure:
    figure, axes = figure_with_legend(
        [Line2D([], [], label=_legend(m), **series_style(i)) for i, m in enumerate(methods)]
    )
    bands = [_draw(axes, index, method, metric, cost) for index, method in enumerate(methods)]
    _limit(axes, metric, [band for band in bands if band is not None], start)
    if not any(np.isfinite(line.get_xydata()).any() for line in axes.lines):
        axes.text(0.5, 0.5, "No finite value", ha="center", transform=axes.transAxes)
        axes.set_yticks([])
    end = max(cost(run).sum() for method in methods for run in method.runs) or 1
    axes.set_xlim(start, end + 0.02 * (end - start))
    axes.set(xlabel=across, ylabel=metric.titled(metric.name.capitalize()))
    if cost is _rounds:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    elif cost in (_bytes, _gradients):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter("B" if cost is _bytes else ""))
    return figure


def _rounds(run: StoredRun) -> Array:
    return np.ones(run.history.rounds)


def _bytes(run: StoredRun) -> Array:
    return run.history.costs["bytes_up"] + run.history.costs["bytes_down"]


def _gradients(run: StoredRun) -> Array:
    return run.history.costs["gradient_evaluations"]


def curves(methods: Sequence[Method], metric: Metric, link: LinkModel) -> list[Picture]:
    runs = [run for method in methods for run in method.runs]
    longest = max(link.seconds(run).sum() for run in runs)
    unit, seconds = ("h", 3600) if longest > 18_000 else ("min", 60) if longest > 600 else ("s", 1)
    half = max(run.history.rounds for run in runs) // 2
    bands = "Lines are means over seeds, and bands run from the lowest seed to the highest."
    if not all(run.complete for run in runs):
        bands += " Thin lines are single runs that the mean leaves out. A cross marks divergence."

    def time(run: StoredRun) -> Array:
        return link.seconds(run) / seconds

    pictures = [
        picture("rounds", "By round", bands, plot(methods, metric, _rounds, "Round")),
        picture(
            "late-rounds",
            "The second half, close up",
            "The same curves, with the axes fitted to the later rounds.",
            plot(methods, metric, _rounds, "Round", start=half),
        ),
    ]
    # A private run's shared files have neither costs nor a training loss.
    if any(run.is_partial for run in runs):
        return pictures
    pictures += [
        picture(
            "bytes",
            "By traffic",
            "Uploads and downloads, summed over clients and rounds.",
            plot(methods, metric, _bytes, "Bytes sent"),
        ),
        picture(
            "gradients",
            "By computation",
            "Minibatch gradients, summed over clients and rounds.",
            plot(methods, metric, _gradients, "Gradient evaluations"),
        ),
        picture(
            "time",
            "By modelled time",
            link.explained(),
            plot(methods, metric, time, f"Modelled time ({unit}) at {link}"),
        ),
    ]
    if metric != (training := Metric("train_loss")):
        caption = "The clients' mean loss on their own batches, while they train."
        figure = plot(methods, training, _rounds, "Round")
        pictures.append(picture("training-loss", "Training loss", caption, figure))
    return pictures
