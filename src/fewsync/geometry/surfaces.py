"""Evaluates the loss on a plane through a model's weights, and draws the surfaces."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import nn

from fewsync.adapters.objective import Loss
from fewsync.core.errors import InputError
from fewsync.core.progress import Progress, progress_bar
from fewsync.core.seeding import generator
from fewsync.core.settings import Positive, Range, checked
from fewsync.geometry.objective import (
    BATCH_SIZE,
    DataLoss,
    Stream,
    filter_normalised,
    objective_of,
    weights_of,
)
from fewsync.reports.figures import GRID, INK, line_style, literal, new_figure

_MAX_PANELS = 64

Array: TypeAlias = NDArray[np.float64]

_COLOURS = "viridis"
_BANDS = 14
_HEADROOM = 30


@dataclass(frozen=True, eq=False)
class Landscape:
    """The loss surfaces of one or more models on a shared grid, with methods that plot them.

    A figure draws all the models on one scale. Colour follows the square root of the loss's height
    above its lowest value. A loss that explodes or is not finite is drawn at the top of the scale,
    whose label then says "cut off".

    Attributes:
        axis: These are the grid's coordinates along each direction. The model is in the middle, at
            0.
        surfaces: This maps each model's name to its grid of losses. As in Matplotlib, row i and
            column j hold the loss at `axis[j]` along the first direction and `axis[i]` along the
            second. Far from the model, the loss may not be finite.
    """

    axis: NDArray[np.float64]
    surfaces: Mapping[str, NDArray[np.float64]]

    def plot_3d(self) -> Figure:
        """Returns a figure with a three-dimensional plot of each model's surface."""
        return _plot_3d(self.axis, self.surfaces)

    def plot_contours(self) -> Figure:
        """Returns a figure with a contour plot of each model's surface."""
        return _plot_contours(self.axis, self.surfaces)

    def plot_slice(self) -> Figure:
        """Returns a figure of the loss along the first direction, with a line for each model."""
        return _plot_slices(self.axis, self.surfaces)


def landscape(
    models: nn.Module | Mapping[str, nn.Module],
    data: Any,
    *,
    loss: Loss = F.cross_entropy,
    points: int = 21,
    radius: float = 1.0,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    progress: bool = False,
) -> Landscape:
    """Measures the mean loss on a random plane through each model's weights.

        surface(a, b) = loss(weights + a·first direction + b·second direction)

    The two directions are Gaussian draws, and every model uses the same draws. They are then
    filter-normalised: each filter of a direction, which is a slice along a tensor's first axis, is
    rescaled to the norm of the model's matching filter. Frozen weights, buffers and tensors with
    fewer than two dimensions, such as biases, do not move.

    The loss includes no weight decay. The models and the global random generators are not changed.

    Args:
        models: This is one module, or a mapping from names to modules whose weights have the same
            shapes.
        data: This is one data set, in any form that `fewsync.simulate` accepts for a client.
        loss: `loss(output, target)` must return the mean loss of a batch. The model runs in eval
            mode.
        points: The grid has this many points along each side. The number must be odd, so that the
            model itself lies on the grid.
        radius: The grid extends this far each way. At 1, each filter moves by its own norm.
        batch_size: This many examples are processed at a time, which bounds the memory used.
        seed: The seed determines the two directions.
        progress: If this is true, a progress bar is shown.

    Returns:
        A `Landscape`, which holds the surfaces and can plot them.

    Examples:
        >>> import torch
        >>> from fewsync.geometry import landscape
        >>> data = torch.randn(20, 4), torch.randint(3, (20,))
        >>> models = {"one": torch.nn.Linear(4, 3), "other": torch.nn.Linear(4, 3)}
        >>> found = landscape(models, data, points=5)
        >>> found.surfaces["one"].shape
        (5, 5)
        >>> figure = found.plot_contours()

    References:
        Li et al. 2018, for filter normalisation.
    """
    named = models if isinstance(models, Mapping) else {"model": models}
    axis, surfaces = grid_axis(points, radius), {}
    check_comparable(named)
    with progress_bar("surfaces", len(named), shown=progress) as bar:
        for name, model in named.items():
            with objective_of(model, data, loss, batch_size, seed) as objective:
                surfaces[name] = surface_of(objective, axis, bar)
    return Landscape(axis, surfaces)


def grid_axis(points: int, radius: float) -> Array:
    """Returns `points` evenly spaced coordinates from −`radius` to `radius`."""
    half, odd = divmod(checked("points", points, Annotated[int, Range(3, 1001, "[]")]), 2)
    if not odd:
        raise InputError(f"points must be odd, so that the model is on the grid, not {points}.")
    steps: Array = np.arange(-half, half + 1) / half
    return steps * float(checked("radius", radius, Positive))


def check_comparable(models: Mapping[str, nn.Module]) -> None:
    """Raises an error if the models cannot be drawn side by side, along the same directions."""
    if not 1 <= len(models) <= _MAX_PANELS:
        raise InputError(f"A landscape shows 1 to {_MAX_PANELS} models, not {len(models)}.")
    shapes = {name: [p.shape for p in weights_of(m).values()] for name, m in models.items()}
    first, *others = shapes
    for other in others:
        if shapes[other] != shapes[first]:
            sizes = [sum(shape.numel() for shape in shapes[name]) for name in (first, other)]
            raise InputError(
                f"The models of {first} and {other} differ in shape ({sizes[0]:,} and {sizes[1]:,} "
                "trainable weights), so they cannot share directions. Measure them separately."
            )
    if all(len(shape) < 2 for shape in shapes[first]):
        raise InputError(
            "The model has no filters to move: no trainable tensor has two or more dimensions."
        )


@torch.no_grad()
def surface_of(objective: DataLoss, axis: Array, bar: Progress) -> Array:
    """Returns one model's grid of losses, and advances `bar` by 1 in all."""
    centre, layout = objective.centre, objective.layout
    random = generator(objective.seed, Stream.DIRECTIONS)
    draws = (torch.from_numpy(random.standard_normal(layout.size, np.float32)) for _ in range(2))
    first, second = (filter_normalised(draw.to(centre), centre, layout) for draw in draws)
    surface = np.zeros((len(axis), len(axis)))
    for part in objective.parts():  # outermost, so that each example is loaded once
        for row, y in zip(surface, axis.tolist(), strict=True):
            middle = centre.add(second, alpha=y)
            losses = [objective.loss(part, middle.add(first, alpha=x)) for x in axis.tolist()]
            row += (torch.stack(losses) * part.share).tolist()
            bar.advance(part.share / len(axis))
    return surface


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


def _plot_3d(axis: Array, surfaces: Mapping[str, Array]) -> Figure:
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


def _plot_contours(axis: Array, surfaces: Mapping[str, Array]) -> Figure:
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


def _plot_slices(axis: Array, surfaces: Mapping[str, Array]) -> Figure:
    lines = {name: surface[len(axis) // 2] for name, surface in surfaces.items()}
    scale = _LossRange(surfaces)
    figure, (axes,) = new_figure(size=(6.4, max(3.6, 0.25 * len(lines))))
    for index, (name, line) in enumerate(lines.items()):
        axes.plot(axis, scale.clipped(line), label=_shown(name), **line_style(index))
    cut = any((scale.clipped(line) != line).any() for line in lines.values())
    axes.set(xlabel="direction 1", ylabel=scale.label if cut else "loss")
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure
