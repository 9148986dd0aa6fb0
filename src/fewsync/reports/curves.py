"""Draws learning curves, with bands over seeds, against rounds, traffic, computation and time.

The time is not measured. `LinkModel` estimates how long a run would take over a network.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from fewsync.core.errors import InputError
from fewsync.reports.figures import Image, figure_with_legend, label, render_image, series_style
from fewsync.reports.measures import Metric
from fewsync.reports.methods import Method, runs_of
from fewsync.reports.runs import Array, StoredRun

DEFAULT_LINK = "100 Mbit/s, 20 ms"

_LINK = re.compile(
    r"""(?P<rate>\d+(\.\d+)?) \s* (?P<prefix>[kmgt]?) (?P<unit>bits?|bytes?|b) (/s(ec)?|ps)?
        ([\s,;]+ (?P<delay>\d+(\.\d+)?) \s* (?P<delay_unit>ms|s|us|µs))?""",
    re.VERBOSE | re.IGNORECASE,
)
_PREFIXES = {"": 1e0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_SECONDS = {"s": 1.0, "ms": 1e-3}

Cost = Callable[[StoredRun], Array]
"""A function that returns what each round of a run cost, such as its bytes or seconds."""

_FEW_POINTS = 12
_BLOWN_UP = 100


@dataclass(frozen=True)
class LinkModel:
    """The network link that each client is assumed to have."""

    bits_per_second: float
    round_trip: float
    """The round-trip time, in seconds."""

    @classmethod
    def parse(cls, text: str) -> "LinkModel":
        found = _LINK.fullmatch(text.strip())
        if found is None or not 0 < float(found["rate"]) < 1e15:
            raise InputError(
                "A link is a rate with its unit, and perhaps a round-trip time, such as "
                f'"100Mbit" or "1 Gbit/s, 20 ms", not {text!r}.'
            )
        in_bytes = found["unit"] == "B" or found["unit"].lower().startswith("byte")
        rate = float(found["rate"]) * _PREFIXES[found["prefix"].lower()] * (8 if in_bytes else 1)
        delay_unit = _SECONDS.get((found["delay_unit"] or "s").lower(), 1e-6)
        return cls(rate, float(found["delay"] or 0) * delay_unit)

    def __str__(self) -> str:
        prefix = max(_PREFIXES, key=lambda p: _PREFIXES[p] * (_PREFIXES[p] <= self.bits_per_second))
        rate = self.bits_per_second / _PREFIXES[prefix]
        text = f"{rate:g} {prefix.upper().replace('K', 'k')}bit/s"
        return f"{text}, {1e3 * self.round_trip:g} ms" if self.round_trip else text

    def explained(self) -> str:
        return (
            f"A model, not a measurement. Each client has its own link of {self}, and all work at "
            "once. A round takes one round trip, the time to move one client's download and "
            "upload, and one client's share of the simulator's training time. No client is slow, "
            "and the server's link is never full."
        )

    def seconds(self, run: StoredRun) -> Array:
        """Returns the modelled duration of each round of `run`."""
        costs = run.history.costs
        reported = np.maximum(1, costs["participants"] + costs["dropped"])
        # `bytes_down` includes clients that dropped out, so remove their expected share.
        received = costs["bytes_down"] * (1 - float(run.settings.get("drop_rate", 0)))
        transfer = 8 * (received + costs["bytes_up"]) / self.bits_per_second
        return np.asarray(self.round_trip + (transfer + costs["seconds"]) / reported)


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
    end = max(cost(run).sum() for run in runs_of(methods)) or 1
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


def curves(methods: Sequence[Method], metric: Metric, link: LinkModel) -> list[Image]:
    runs = runs_of(methods)
    longest = max(link.seconds(run).sum() for run in runs)
    unit, seconds = ("h", 3600) if longest > 18_000 else ("min", 60) if longest > 600 else ("s", 1)
    half = max(run.history.rounds for run in runs) // 2
    bands = "Lines are means over seeds, and bands run from the lowest seed to the highest."
    if not all(run.complete for run in runs):
        bands += " Thin lines are single runs that the mean leaves out. A cross marks divergence."

    def time(run: StoredRun) -> Array:
        return link.seconds(run) / seconds

    images = [
        render_image("rounds", "By round", bands, plot(methods, metric, _rounds, "Round")),
        render_image(
            "late-rounds",
            "The second half, close up",
            "The same curves, with the axes fitted to the later rounds.",
            plot(methods, metric, _rounds, "Round", start=half),
        ),
    ]
    # A private run's shared files have neither costs nor a training loss.
    if any(run.is_partial for run in runs):
        return images
    images += [
        render_image(
            "bytes",
            "By traffic",
            "Uploads and downloads, summed over clients and rounds.",
            plot(methods, metric, _bytes, "Bytes sent"),
        ),
        render_image(
            "gradients",
            "By computation",
            "Minibatch gradients, summed over clients and rounds.",
            plot(methods, metric, _gradients, "Gradient evaluations"),
        ),
        render_image(
            "time",
            "By modelled time",
            link.explained(),
            plot(methods, metric, time, f"Modelled time ({unit}) at {link}"),
        ),
    ]
    if metric != (training := Metric("train_loss")):
        caption = "The clients' mean loss on their own batches, while they train."
        figure = plot(methods, training, _rounds, "Round")
        images.append(render_image("training-loss", "Training loss", caption, figure))
    return images
