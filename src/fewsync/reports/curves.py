"""Draws learning curves, with bands over seeds, against rounds, traffic, computation and time.

Neither kind of time is measured. `LinkModel` estimates how long a run would take over a network,
and virtual time is the simulator's clock, on which some clients are slow.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, LogLocator, MaxNLocator

from fewsync.core.clock import with_large_delays
from fewsync.core.errors import InputError
from fewsync.reports.estimates import summarise
from fewsync.reports.figures import (
    INK,
    MUTED,
    Image,
    label,
    panels_with_legend,
    render_image,
    series_style,
)
from fewsync.reports.measures import Metric, final_score
from fewsync.reports.methods import Method, contenders, runs_of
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

Panels = Mapping[str, Sequence[Method]]
"""The methods to draw in each panel of a figure, by the panel's title."""

MAX_FURTHER = 12
"""At most this many of the history's further numbers get a figure."""

_DIAGNOSTICS = {
    "drift": "Drift is the weighted mean squared distance of the clients' models from their mean.",
    "clipped": "This is the share of gradient coordinates that clipping changed.",
}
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
            "upload, and one client's share of the simulator's training time. This model gives "
            "every client the same speed, and never fills the server's link."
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


def style_of(method: Method) -> dict[str, Any]:
    """Returns the arguments for `plot` that mark a method, which are the same in every figure."""
    if not method.is_reference:
        return series_style(method.position)
    is_pooled = method.runs[0].identity["algorithm"] == "Pooled"
    colour, dashes = (INK, (6, 3)) if is_pooled else (MUTED, (3, 2))
    return {"color": colour, "linestyle": (0, dashes), "linewidth": 0.8}


def _draw(axes: Axes, rank: int, method: Method, metric: Metric, cost: Cost) -> Band | None:
    style, pooled = style_of(method), band(method, metric, cost)
    if pooled is not None:
        low, high = pooled.values.min(axis=0), pooled.values.max(axis=0)
        axes.fill_between(pooled.x, low, high, color=style["color"], alpha=0.13, linewidth=0)
        if len(pooled.x) <= _FEW_POINTS:
            style["markevery"] = None
        # Better methods are drawn in front.
        front = 3 - rank / 100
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


def _limit(
    axes: Axes, metric: Metric, bands: Sequence[Band], levels: Sequence[float], start: float
) -> None:
    """Fits the y axis to the references' `levels`, and to the values from `start` on.

    Losses that have blown up are ignored.
    """
    values = np.concatenate([levels, *(band.values[:, band.x >= start].ravel() for band in bands)])
    values = values[np.isfinite(values)]
    if not len(values):
        return
    low, high = values.min(), values.max()
    if metric.sign < 0 and low > 0:
        if metric.is_loss:
            starts = [x for band in bands for x in band.values[0, :1] if np.isfinite(x)]
            high = values[values <= _BLOWN_UP * max(low, min(starts, default=high))].max()
        if high > 10 * low:
            axes.set_yscale("log")
            if high < 100 * low:  # The powers of ten alone might give only one tick.
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0, 0)))
            axes.set_ylim(low / 1.2, high * 1.2)
            return
    margin = 0.05 * ((high - low) or abs(high) or 1)
    axes.set_ylim(low - margin, high + margin)


def _legend(panels: Panels) -> list[Line2D]:
    """Returns the legend's entries. They count diverged runs, which may not be visible."""
    everyone = [method for methods in panels.values() for method in methods]
    lines = {}
    for method in sorted(everyone, key=lambda method: (method.is_reference, method.position)):
        count = sum(run.diverged for run in runs_of(m for m in everyone if m.name == method.name))
        text = label(method.name) + (f" ({count} diverged)" if count else "")
        lines[method.name] = Line2D([], [], label=text, **style_of(method))
    return list(lines.values())


def plot(
    methods: Sequence[Method], metric: Metric, cost: Cost, across: str, *, start: float = 0
) -> Figure:
    """Draws each method's curve, and a level line at each reference's final score."""
    return plot_panels({"": methods}, 1, metric, cost, across, start=start)


def plot_panels(
    panels: Panels, columns: int, metric: Metric, cost: Cost, across: str, *, start: float = 0
) -> Figure:
    """Draws what `plot` draws in each of several panels, which share their y axis and legend."""
    figure, grid = panels_with_legend(_legend(panels), len(panels), columns)
    bands: list[Band] = []
    levels = []
    for number, (axes, (title, methods)) in enumerate(zip(grid, panels.items(), strict=True)):
        curved = contenders(methods)
        for rank, method in enumerate(methods):
            if method in curved:
                bands += filter(None, [_draw(axes, rank, method, metric, cost)])
            elif final := summarise(method, final_score(metric)).numbers:
                levels.append(final["mean"])
                axes.axhline(final["mean"], zorder=2, **style_of(method))
        if not any(np.isfinite(line.get_xydata()).any() for line in axes.lines):
            axes.text(0.5, 0.5, "No finite value", ha="center", transform=axes.transAxes)
        end = max((cost(run).sum() for run in runs_of(curved)), default=0) or 1
        axes.set_xlim(start, end + 0.02 * (end - start))
        axes.set_title(title)
        if number >= len(panels) - columns:
            axes.set_xlabel(across)
        if number % columns == 0:
            axes.set_ylabel(metric.titled(label(metric.name.capitalize(), 56)))
        if cost is _rounds:
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        elif cost in (_bytes, _gradients):
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
            axes.xaxis.set_major_formatter(EngFormatter("B" if cost is _bytes else ""))
    _limit(grid[0], metric, bands, levels, start)
    if all(axes.texts for axes in grid):
        grid[0].set_yticks([])
    return figure


def _rounds(run: StoredRun) -> Array:
    return np.ones(run.history.rounds)


def _bytes(run: StoredRun) -> Array:
    return run.history.costs["bytes_up"] + run.history.costs["bytes_down"]


def _gradients(run: StoredRun) -> Array:
    return run.history.costs["gradient_evaluations"]


def _kept(panels: Panels, keeps: Callable[[Method], bool]) -> Panels:
    return {title: list(filter(keeps, methods)) for title, methods in panels.items()}


def _runs_in(panels: Panels) -> list[StoredRun]:
    return [run for methods in panels.values() for run in runs_of(methods)]


def by_round(panels: Panels, columns: int, metric: Metric, suffix: str = "") -> Image:
    """Returns the figure of the score against the round. `suffix` ends the name of its files."""
    runs = _runs_in(panels)
    caption = "Lines are means over seeds, and bands run from the lowest seed to the highest."
    if not all(run.complete for run in runs):
        caption += " Thin lines are single runs that the mean leaves out. A cross marks divergence."
    if len({run.is_reference for run in runs}) > 1:
        caption += " A level, dashed line marks the final score of a reference."
    figure = plot_panels(panels, columns, metric, _rounds, "Round")
    return render_image(f"rounds{suffix}", "By round", caption, figure)


def by_virtual_time(panels: Panels, columns: int, metric: Metric, suffix: str = "") -> list[Image]:
    """Returns the figure of the score against virtual time, if any method is asynchronous."""

    def has_clock(method: Method) -> bool:
        return not method.is_reference and all(r.history.durations is not None for r in method.runs)

    timed = _kept(panels, has_clock)
    if not any(run.history.is_asynchronous for run in _runs_in(timed)):
        return []
    notes = [
        "On this simulated clock, 64% of the clients are fast, 28% are medium and 8% are slow. A "
        "synchronous round waits for its slowest client. A client's time does not depend on how "
        "much it computes or sends."
    ]
    durations = {}
    for runs in map(runs_of, timed.values()):
        chosen = {run.identity.get("algorithm.delays") for run in runs} - {None}
        for run in runs:
            durations[run] = np.asarray(run.history.durations)
            # Delays do not affect how a synchronous method trains, so it takes those of the others.
            is_free = not run.history.is_asynchronous and "algorithm.delays" not in run.identity
            if is_free and chosen == {"large"}:
                durations[run] = with_large_delays(durations[run])
        if chosen == {"large"}:
            notes.append("Synchronous methods are timed with the same large delays as the others.")
        elif len(chosen) > 1:
            notes.append(
                "The methods differ in their delays, so they do not share one clock. Methods "
                "without that setting have mild delays."
            )
    untimed = (m for methods in panels.values() for m in methods if not has_clock(m))
    if names := dict.fromkeys(method.name for method in untimed if not method.is_reference):
        notes.append(f"No virtual time was recorded for {', '.join(names)}.")
    figure = plot_panels(timed, columns, metric, durations.__getitem__, "Virtual time")
    caption = " ".join(dict.fromkeys(notes))
    return [render_image(f"virtual-time{suffix}", "By virtual time", caption, figure)]


def further_keys(runs: Sequence[StoredRun], metric: Metric) -> list[str]:
    """Returns the keys of the history, besides `metric`, that deserve a figure.

    These are the user's own numbers and the diagnostics, and the usual score if `metric` is
    another.
    """

    def has_values(key: str) -> bool:
        values = np.concatenate([run.history.series(key).values for run in runs])
        # A run that does not clip still records that nothing was clipped.
        return bool((values > 0).any() if key == "clipped" else np.isfinite(values).any())

    usual = {Metric.shared_by(runs).key} - {"train_loss"}
    keys = dict.fromkeys([*usual, *(key for run in runs for key in run.history.further)])
    return [key for key in keys if key != metric.key and has_values(key)]


def further_curves(
    panels: Panels, columns: int, metric: Metric, suffix: str = ""
) -> Iterator[Image]:
    """Yields a figure against the round for each of the `further_keys`."""
    runs = [run for methods in panels.values() for run in runs_of(contenders(methods))]
    names: set[str] = set()
    for key in further_keys(runs, metric)[:MAX_FURTHER]:

        def has_key(method: Method, key: str = key) -> bool:
            if method.is_reference and key in _DIAGNOSTICS:
                return False
            return any(len(run.history.series(key).rounds) for run in method.runs)

        name = re.sub(r"[^a-z0-9]+", "-", f"history-{key}".lower())[:60].strip("-")
        while name in names:  # Two keys may differ only in what a file's name cannot hold.
            name += "-again"
        names.add(name)
        if any((shown := _kept(panels, has_key)).values()):
            figure = plot_panels(shown, columns, Metric(key), _rounds, "Round")
            caption = _DIAGNOSTICS.get(key, f"This is the history's {key}, as a mean over seeds.")
            yield render_image(name + suffix, Metric(key).name.capitalize(), caption, figure)


def curves(methods: Sequence[Method], metric: Metric, link: LinkModel) -> list[Image]:
    """Returns all the curves of a report on one setting."""
    panel, federated = {"": methods}, contenders(methods)
    runs = runs_of(federated)
    half = max(run.history.rounds for run in runs) // 2
    images = [
        by_round(panel, 1, metric),
        render_image(
            "late-rounds",
            "The second half, close up",
            "The same curves, with the axes fitted to the later rounds.",
            plot(federated, metric, _rounds, "Round", start=half),
        ),
    ]
    # A private run's shared files have neither costs nor a training loss.
    if any(run.is_partial for run in runs):
        return images
    if not federated[0].is_reference:
        images += [*_by_cost(federated, metric, link), *by_virtual_time(panel, 1, metric)]
    has_losses = all(run.privacy_unit != "example" for run in runs)
    if has_losses and metric.key != (training := Metric("train_loss")).key:
        caption = "The clients' mean loss on their own batches, while they train."
        figure = plot(federated, training, _rounds, "Round")
        images.append(render_image("training-loss", "Training loss", caption, figure))
    return [*images, *further_curves(panel, 1, metric)]


def _by_cost(methods: Sequence[Method], metric: Metric, link: LinkModel) -> list[Image]:
    longest = max(link.seconds(run).sum() for run in runs_of(methods))
    unit, seconds = ("h", 3600) if longest > 18_000 else ("min", 60) if longest > 600 else ("s", 1)

    def time(run: StoredRun) -> Array:
        return link.seconds(run) / seconds

    return [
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
