"""Builds the tables and figures of a comparison with `vary`, pairing runs within each setting."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fewsync.reports import curves, results
from fewsync.reports.estimates import paired_gap, summarise
from fewsync.reports.figures import (
    MUTED,
    Image,
    figure_with_legend,
    label,
    literal,
    render_image,
)
from fewsync.reports.measures import Metric, RunMeasure, final_score
from fewsync.reports.methods import Method, assignments, contenders, runs_of, written
from fewsync.reports.tables import Cell, ReportTable, Tone, one_line
from fewsync.runs.comparison import VariedSetting

_NOT_RUN = Cell("not run", tone=Tone.FAINT)
_MAX_ACROSS, _MAX_DOWN = 4, 4
"""A figure has at most this many panels in a row, and this many rows."""


class SettingResults(NamedTuple):
    """The methods that were run in one of the varied settings."""

    setting: VariedSetting
    methods: list[Method]
    """The methods, ranked with the best first."""
    baseline: Method
    """The baseline, which has no runs if it has not begun in this setting."""

    @property
    def title(self) -> str:
        return assignments(self.setting.values)


Estimate = Callable[[Method, SettingResults], tuple[float, float, float] | None]
"""A function that returns a point's value and the low and high ends of its error bar."""


def in_order(settings: Iterable[Sequence[Method]]) -> list[Method]:
    """Returns each method once, in the order of the plan, with the references last."""
    by_name = {method.name: method for methods in settings for method in methods}
    return sorted(by_name.values(), key=lambda method: (method.is_reference, method.position))


def _table(
    name: str,
    title: str,
    columns: Sequence[SettingResults],
    cells: Sequence[dict[str, Cell]],
    note: str,
) -> ReportTable:
    rows = [
        [results.name_cell(method), *(each.get(method.name, _NOT_RUN) for each in cells)]
        for method in in_order(column.methods for column in columns)
        if any(method.name in each for each in cells)
    ]
    return ReportTable(name, title, ["Method", *(c.title for c in columns)], rows, [note])


def _tables(
    columns: Sequence[SettingResults], measure: RunMeasure, suffix: str, *, is_own: bool = False
) -> list[ReportTable]:
    scores, gaps = [], []
    gap_cell = results.unsigned_gap_cell if is_own else results.gap_cell
    for _, methods, baseline in columns:
        cells = [row[0] for row in results.summary_rows(methods, [measure])]
        cells = [summarise(method, measure) for method in methods] if is_own else cells
        scores.append({method.name: cell for method, cell in zip(methods, cells, strict=True)})
        gaps.append({m.name: gap_cell(m, baseline, measure) for m in methods if m is not baseline})
    spread = "Mean ± sample standard deviation over seeds. Each setting was run and tuned apart."
    paired = (
        "The mean difference between runs of the same seed and setting, with its 95% Student's t "
        "interval. The intervals are not widened for their number."
    )
    title = (
        f"{measure.title.replace('(%)', '(points)')}: difference from {columns[0].baseline.name}"
    )
    tables = [
        _table(f"by-setting{suffix}", measure.title, columns, scores, spread),
        _table(f"differences-by-setting{suffix}", title, columns, gaps, paired),
    ]
    return [table for table in tables if table.rows]


def tables(
    columns: Sequence[SettingResults], metric: Metric, asked: Sequence[RunMeasure]
) -> list[ReportTable]:
    """Returns the tables of scores and differences for each measure, with the final score first."""
    runs = [run for column in columns for run in runs_of(contenders(column.methods))]
    own = results.own_measures(runs, metric)
    found = _tables(columns, final_score(metric), "")
    for number, measure in enumerate([*asked, *own], 2):
        found += _tables(columns, measure, f"-{number}", is_own=measure in own)
    return found


def _plot(
    columns: Sequence[SettingResults], methods: Sequence[Method], estimate: Estimate, up: str
) -> Figure:
    keys = list(columns[0].setting.values)
    names = [method.name for method in methods]
    # A reference has no marker of its own, and a single point needs one.
    styles: list[dict[str, Any]] = [
        {"marker": "_"} | curves.style_of(method) | {"markevery": None} for method in methods
    ]
    # When several settings vary, neighbouring points form no series, so draw no lines.
    if keys[1:]:
        styles = [style | {"linestyle": "none"} for style in styles]
    figure, axes = figure_with_legend(
        [Line2D([], [], label=label(name), **s) for name, s in zip(names, styles, strict=True)]
    )
    for index, (name, style) in enumerate(zip(names, styles, strict=True)):
        shift = 0.4 * ((index + 0.5) / len(names) - 0.5)
        points = [
            (place + shift, *found)
            for place, column in enumerate(columns)
            for method in column.methods
            if method.name == name and (found := estimate(method, column))
        ]
        if points:
            x, y, low, high = zip(*points, strict=True)
            axes.vlines(x, low, high, color=style["color"], linewidth=0.7)
            axes.plot(x, y, **style)
    ticks = ["\n".join(label(written(c.setting.values[key]), 16) for key in keys) for c in columns]
    is_crowded = len(ticks) * max(len(line) for tick in ticks for line in tick.split("\n")) > 44
    axes.set_xticks(range(len(ticks)), ticks, rotation=90 * is_crowded)
    axes.set(xlim=(-0.5, len(ticks) - 0.5), xlabel=label(", ".join(keys)), ylabel=label(up, 56))
    axes.grid(visible=False, axis="x")
    return figure


def curve_images(
    columns: Sequence[SettingResults], methods: Sequence[Method], metric: Metric
) -> list[Image]:
    """Returns the learning curves of `methods`, with a panel for each setting."""
    names, keys = {method.name for method in methods}, list(columns[0].setting.values)
    # Where it fits, a row runs through the values of the last setting that varies.
    across = len({written(column.setting.values[keys[-1]]) for column in columns})
    across = across if across > 1 else len(columns)
    across = math.ceil(across / math.ceil(across / _MAX_ACROSS))
    drawn: list[Image] = []
    for number, first in enumerate(range(0, len(columns), across * _MAX_DOWN), 1):
        panels = {
            _panel_title(column, across): [m for m in column.methods if m.name in names]
            for column in columns[first : first + across * _MAX_DOWN]
        }
        suffix = "-by-setting" + (f"-{number}" if number > 1 else "")
        drawn.append(curves.by_round(panels, across, metric, suffix))
        drawn += curves.by_virtual_time(panels, across, metric, suffix)
        drawn += curves.further_curves(panels, across, metric, suffix)
    return drawn


def _panel_title(column: SettingResults, across: int) -> str:
    """Returns the setting's values, wrapped to the width of one of `across` panels in a row."""
    return literal(textwrap.fill(one_line(column.title), min(44, 88 // across)))


def images(
    columns: Sequence[SettingResults], methods: Sequence[Method], metric: Metric
) -> list[Image]:
    """Returns the figures of the final score of `methods`, and of its gap, against the setting."""
    final = final_score(metric)

    def score(method: Method, _: SettingResults) -> tuple[float, float, float] | None:
        cell, values = summarise(method, final), [final.read(run).value for run in method.runs]
        return (cell.numbers["mean"], min(values), max(values)) if cell.tone is Tone.PLAIN else None

    def gap(method: Method, column: SettingResults) -> tuple[float, float, float] | None:
        found = paired_gap(method, column.baseline, final)
        return (found.mean, *(found.interval or (found.mean,) * 2)) if found.differences else None

    caption = (
        "Points are means over seeds, and bars run from the lowest seed to the highest. There is "
        "no point where a seed diverged or has not finished."
    )
    drawn = [
        render_image(
            "by-setting", "By setting", caption, _plot(columns, methods, score, final.title)
        )
    ]
    if methods[1:]:
        figure = _plot(columns, methods, gap, final.title.replace("%", "points") + ": difference")
        figure.axes[0].axhline(0, color=MUTED, linewidth=0.6, zorder=1)
        title = f"Difference from {columns[0].baseline.name}"
        caption = "Bars are paired 95% intervals, within each setting."
        drawn.append(render_image("differences-by-setting", title, caption, figure))
    return drawn
