"""Draws loss surfaces. Within a figure, all the models share one scale."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fewsync.core.figures import GRID, INK, line_style, literal, new_figure

Array: TypeAlias = NDArray[np.float64]

_COLOURS = "viridis"
_BANDS = 14
_HEADROOM = 30


class _LossRange:
    """The range of losses that a figure shows. Higher or non-finite losses are drawn at its top."""

    def __init__(self, surfaces: Mapping[str, Array]) -> None:
        finite = [surface[np.isfinite(surface)] for surface in surfaces.values()]
        self.low = min(float(values.min()) for values in finite)
        highest = max(float(values.max()) for values in finite)
        # A loss that explodes at the edges would make the rest look flat, so the range is capped at
        # a multiple of the lower quartile's rise. A quadratic bowl's corners rise only 6 times as
        # high as that quartile, so such a bowl is never cut off.
        rise = max(float(np.quantile(values, 0.25)) for values in finite) - self.low
        self.high = min(highest, self.low + _HEADROOM * rise) if rise > 0 else highest
        if self.high - self.low <= 1e-9 * abs(self.low):  # a level surface
            self.high = self.low + max(1.0, abs(self.low))
        # On a square-root scale, a quadratic bowl has evenly spaced contours.
        self.norm = PowerNorm(0.5, self.low, self.high)
        self.levels = np.interp(np.linspace(0, 1, _BANDS + 1) ** 2, (0, 1), (self.low, self.high))
        cuts = any((self.clipped(surface) != surface).any() for surface in surfaces.values())
        self.label = f"loss (cut off at {self.high:.3g})" if cuts else "loss"

    def clipped(self, surface: Array) -> Array:
        return np.where(np.isfinite(surface), surface, np.inf).clip(max=self.high)

    def add_bar(self, figure: Figure, drawn: Any, panels: list[Any], **options: Any) -> None:
        # Enough digits to tell the lowest two ticks apart.
        ticks = self.levels[::2]
        digits = max(3, math.ceil(math.log10(abs(ticks[1]) / (ticks[1] - ticks[0]) + 1)) + 1)
        bar = figure.colorbar(drawn, ax=panels, ticks=ticks, format=f"%.{digits}g", **options)
        bar.set_label(self.label)
        bar.ax.tick_params(labelsize=9)


def _panels(surfaces: Mapping[str, Array], **options: Any) -> tuple[Figure, list[Any]]:
    """Returns a figure with a titled panel for each surface, and the panels."""
    count = len(surfaces)
    columns = count if count <= 4 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    titles = [_shown(name) for name in surfaces]
    lines = max(title.count("\n") + 1 for title in titles)
    size = (2.6 * columns + 1.2, (2.9 + 0.2 * lines) * rows)
    figure, panels = new_figure(rows, columns, size=size, **options)
    for spare in panels[count:]:
        spare.remove()
    for axes, title in zip(panels, titles, strict=False):
        axes.set_title(title, fontsize=11, color=INK)
        axes.locator_params(nbins=4)
    return figure, panels[:count]


def _shown(name: str) -> str:
    return literal(textwrap.fill(str(name), 24, max_lines=6))


def in_3d(axis: Array, surfaces: Mapping[str, Array]) -> Figure:
    scale = _LossRange(surfaces)
    figure, panels = _panels(surfaces, subplot_kw={"projection": "3d"})
    for axes, surface in zip(panels, surfaces.values(), strict=True):
        drawn = axes.plot_surface(
            *np.meshgrid(axis, axis),
            scale.clipped(surface),
            cmap=_COLOURS,
            norm=scale.norm,
            linewidth=0,
            antialiased=False,
        )
        axes.set_zlim(scale.low, scale.high)
        axes.set_box_aspect(None, zoom=0.88)
        axes.grid(False)
        axes.view_init(elev=32, azim=-55)
        axes.tick_params(labelsize=8, pad=-1)
        axes.set_xlabel("direction 1", fontsize=9, labelpad=-3)
        axes.set_ylabel("direction 2", fontsize=9, labelpad=-3)
        for wall in (axes.xaxis, axes.yaxis, axes.zaxis):
            wall.set_pane_color(GRID, alpha=0.4)
    scale.add_bar(figure, drawn, panels, shrink=0.75, pad=0.03)
    return figure


def contours(axis: Array, surfaces: Mapping[str, Array]) -> Figure:
    scale = _LossRange(surfaces)
    figure, panels = _panels(surfaces)
    for axes, surface in zip(panels, surfaces.values(), strict=True):
        grid = axis, axis, scale.clipped(surface)
        drawn = axes.contourf(*grid, levels=scale.levels, cmap=_COLOURS, norm=scale.norm)
        axes.contour(*grid, scale.levels[1:-1], colors="white", linewidths=0.4, linestyles="-")
        axes.plot(0, 0, "+", color="white")
        axes.set(aspect="equal", xlabel="direction 1")
        if axes.get_subplotspec().is_first_col():
            axes.set_ylabel("direction 2")
        else:
            axes.tick_params(labelleft=False)
    scale.add_bar(figure, drawn, panels, shrink=0.9, pad=0.02)
    return figure


def slices(axis: Array, surfaces: Mapping[str, Array]) -> Figure:
    lines = {name: surface[len(axis) // 2] for name, surface in surfaces.items()}
    scale = _LossRange(surfaces)
    figure, (axes,) = new_figure(size=(6.4, max(3.6, 0.25 * len(lines))))
    for index, (name, line) in enumerate(lines.items()):
        axes.plot(axis, scale.clipped(line), label=_shown(name), **line_style(index))
    cut = any((scale.clipped(line) != line).any() for line in lines.values())
    axes.set(xlabel="direction 1", ylabel=scale.label if cut else "loss")
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure
