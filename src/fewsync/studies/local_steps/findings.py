"""Shows where local steps won, beside where the bounds say that they should win.

The findings are a summary in words, a map of the wins, the sweeps, and the workers' drift.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_high
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from fewsync.reports.figures import INK, PALETTE, new_figure
from fewsync.studies.local_steps.contest import Budget, Contest
from fewsync.studies.output import legend_below, log_x_axis, text_table

_MARGIN = 1.25
"""Errors within this factor count as a tie, because rates are tuned only to within √2."""

_AXES = {"M": "workers M", "K": "local steps K", "R": "rounds R", "sigma": "noise σ"}
_MAX_LEAD = 30


def rows_of(table: pd.DataFrame, contest: Contest, **values: object) -> pd.DataFrame:
    wanted = {"problem": contest.name, "optimizer": contest.optimizer} | values
    return table[(table[list(wanted)] == pd.Series(wanted)).all(axis=1)]


def leads(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Returns the ratio of the baseline's `column` to that of local steps.

    The result has a row for each σ and a column for each K.
    """
    sides = rows.pivot_table(column, "sigma", ["method", "K"])
    return pd.DataFrame(sides["minibatch"] / sides["local"])


def summarise(
    table: pd.DataFrame,
    drift: pd.DataFrame,
    contests: Sequence[Contest],
    middle: Budget,
    quantile: float,
) -> str:
    rows, notes = [], []
    for contest in contests:
        for measure in contest.measures:
            found = rows_of(table, contest, measure=measure, M=middle.M, R=middle.R)
            lead, favoured = leads(found, "high_quantile"), leads(found, "bound") > 1
            row = {"problem": contest.name, "optimizer": contest.optimizer, "measure": measure}
            for heading, cells in (("bounds favour local", favoured), ("elsewhere", ~favoured)):
                ratios = lead.to_numpy()[cells.to_numpy()]
                wins, losses = (ratios > _MARGIN).sum(), (ratios < 1 / _MARGIN).sum()
                row[heading] = f"{wins}/{len(ratios) - wins - losses}/{losses}"
            rows.append(row)
            if contest.problem.tau and measure == contest.measures[0]:
                by_k = ", ".join(f"{ratio:.3g} at K = {K}" for K, ratio in lead.iloc[0].items())
                notes.append(
                    f"Local Adam's lead should grow until K ≈ L/τ = "
                    f"{contest.problem.L / contest.problem.tau:g}. At σ = {lead.index[0]:g} it is:"
                    f"\n  {by_k}."
                )
    share = (drift["high_quantile"] / drift["predicted"]).max()
    return "\n".join(
        [
            text_table(pd.DataFrame(rows)),
            f"\nLocal wins/ties/losses over K and σ, at M = {middle.M} and R = {middle.R}, "
            f"by the {quantile:g} quantile.\nErrors within a factor of {_MARGIN} tie.",
            *notes,
            f"The workers' squared distance should stay of order lr²σ²K/λ². It reached {share:.2g} "
            "times that.",
        ]
    )


def draw_map(
    table: pd.DataFrame, contests: Sequence[Contest], middle: Budget, quantile: float
) -> Figure:
    cases = [(contest, measure) for contest in contests for measure in contest.measures]
    columns = min(len(cases), 4)
    rows = math.ceil(len(cases) / columns)
    figure, panels = new_figure(rows, columns, size=(3.2 + 2.1 * columns, 0.6 + 2.7 * rows))
    for axes in panels[len(cases) :]:
        axes.remove()
    for axes, (contest, measure) in zip(panels, cases, strict=False):
        found = rows_of(table, contest, measure=measure, M=middle.M, R=middle.R)
        lead = leads(found, "high_quantile")
        colors = LogNorm(1 / _MAX_LEAD, _MAX_LEAD)
        image = axes.imshow(lead, "RdBu", colors, aspect="auto", origin="lower")
        for (row, column), ratio in np.ndenumerate(lead.to_numpy()):
            # The halo keeps a number legible where a boundary crosses it.
            halo = withStroke(linewidth=2, foreground=image.cmap(colors(ratio)))
            style = {"color": INK if 0.15 < ratio < 7 else "white", "path_effects": [halo]}
            axes.text(column, row, _brief(ratio), style, ha="center", va="center", fontsize=7)
        _draw_boundaries(axes, contest, middle, lead)
        axes.set_xticks(range(lead.shape[1]), map(str, lead.columns))
        axes.set_yticks(range(lead.shape[0]), [f"{sigma:.2g}" for sigma in lead.index])
        axes.set(xlabel=_AXES["K"], ylabel=_AXES["sigma"])
        axes.set_title(f"{contest.optimizer}, {contest.name}\n{measure}", fontsize=10)
        axes.grid(False)
    label = (
        f"minibatch error / local error\n({quantile:g} quantiles, M = {middle.M}, R = {middle.R})"
    )
    ticks = [0.1, 1, 10]
    figure.colorbar(
        image, ax=panels[: len(cases)], label=label, ticks=ticks, format="%g", aspect=35
    )
    legend_below(figure, 2)
    return figure


def _brief(ratio: float) -> str:
    if ratio >= 999.5:
        return f"{ratio:.0e}".replace("e+0", "e")
    return f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:.1f}"


def _draw_boundaries(axes: Axes, contest: Contest, middle: Budget, lead: pd.DataFrame) -> None:
    """Draws, for each K, the noise level below which local steps are predicted to win."""
    if len(lead) < 2:
        return
    # The cells are evenly spaced, whatever their values. Half a cell lies beyond the outer ones.
    logs = np.log(lead.index.to_numpy())
    logs = np.r_[2 * logs[0] - logs[1], logs, 2 * logs[-1] - logs[-2]]
    equal = [contest.break_even(replace(middle, K=int(K))) for K in lead.columns]
    lines = {"below this line, the bounds favour local steps": (np.array(equal), "-")}
    if contest.optimizer == "Adam":
        rule = np.sqrt(lead.columns.to_numpy() * contest.problem.L * contest.delta / middle.R)
        lines["K = σ²R/(LΔ)"] = (rule, "--")
    axes.autoscale(False)
    for label, (levels, dashes) in lines.items():
        heights = np.interp(np.log(levels), logs, np.arange(-1, len(lead) + 1))
        axes.plot(heights, dashes, color=PALETTE[4], linewidth=1.8, label=label)


def draw_sweeps(
    table: pd.DataFrame, contests: Sequence[Contest], middle: Budget, quantile: float
) -> Figure:
    size = (9, 0.7 + 1.8 * len(contests))
    figure, panels = new_figure(len(contests), len(_AXES), size=size, sharey="row")
    for row, contest in enumerate(contests):
        centre: dict[str, Any] = vars(middle) | {"sigma": median_high(contest.problem.sigmas)}
        for column, (swept, title) in enumerate(_AXES.items()):
            axes = panels[row * len(_AXES) + column]
            held = {name: value for name, value in centre.items() if name != swept}
            found = rows_of(table, contest, measure=contest.measures[0], **held).sort_values(swept)
            for color, (method, line) in zip(PALETTE, found.groupby("method"), strict=False):
                x, high = line[swept], line["high_quantile"]
                label = f"{method}: {quantile:g} quantile, shaded to the median"
                axes.semilogy(x, high, "o-", color=color, markersize=3, linewidth=1.2, label=label)
                axes.fill_between(x, line["median"], high, facecolor=color, alpha=0.15)
            log_x_axis(axes, found[swept].unique().tolist())
            axes.minorticks_off()
            if row == len(contests) - 1:
                axes.set_xlabel(title)
        label = f"{contest.optimizer}, {contest.name}\n{contest.measures[0]}"
        panels[row * len(_AXES)].set_ylabel(label, fontsize=8)
        panels[row * len(_AXES)].set_title(f"σ = {centre['sigma']:.2g}", loc="left", fontsize=9)
    title = f"Where not swept, M = {middle.M}, K = {middle.K}, R = {middle.R}, and σ is the row's"
    figure.suptitle(title, fontsize=10)
    legend_below(figure, 2)
    return figure


def draw_drift(drift: pd.DataFrame, quantile: float) -> Figure:
    cases = drift.groupby(["optimizer", "problem"], sort=False)
    figure, panels = new_figure(1, len(cases), size=(2 + 1.8 * len(cases), 3.4), sharey=True)
    for axes, ((optimizer, problem), found) in zip(panels, cases, strict=True):
        levels = found.groupby("sigma")
        colors = colormaps["viridis"](np.linspace(0, 0.9, len(levels)))
        for color, (sigma, line) in zip(colors, levels, strict=True):
            share = line["high_quantile"] / line["predicted"]
            axes.loglog(line["step"], share, color=color, linewidth=1.3, label=f"{sigma:.2g}")
        axes.minorticks_off()
        axes.axhline(1, color=INK, linestyle=":", linewidth=1)
        axes.legend(title="σ", loc="lower right", frameon=False, fontsize=7, handlelength=1)
        axes.set_title(f"{optimizer}, {problem}", fontsize=10)
        axes.set_xlabel("step of the round")
    panels[0].set_ylabel(f"squared distance between workers\nover lr²σ²K/λ², {quantile:g} quantile")
    return figure
