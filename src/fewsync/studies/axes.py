"""Helpers for the axes and legends of the studies' figures."""

from collections.abc import Sequence
from typing import Final

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def log_x_axis(axes: Axes, ticks: Sequence[float]) -> None:
    """Makes the x axis logarithmic, and labels it with the values that were tried."""
    axes.set_xscale("log")
    shown = ticks[:: 1 + len(ticks) // 11]
    axes.set_xticks(shown, [f"{tick:.3g}" for tick in shown])
    axes.set_xticks([], minor=True)


def legend_below(figure: Figure, columns: int) -> None:
    """Adds one legend below all the panels, in which each label appears once."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        place: Final = "outside lower center"
        figure.legend(
            entries.values(), entries.keys(), loc=place, ncols=columns, frameon=False, fontsize=9
        )
