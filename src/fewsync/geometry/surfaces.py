"""Evaluates the loss on a plane through a model's weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import nn

from fewsync.adapters.objective import Loss
from fewsync.core.errors import InputError
from fewsync.core.progress import Progress, progress_bar
from fewsync.core.seeding import generator
from fewsync.core.settings import Positive, Range, checked
from fewsync.geometry import plots
from fewsync.geometry.filters import filter_normalised
from fewsync.geometry.objective import BATCH_SIZE, DataLoss, Stream, objective_of, weights_of

_MAX_PANELS = 64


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
        return plots.in_3d(self.axis, self.surfaces)

    def plot_contours(self) -> Figure:
        """Returns a figure with a contour plot of each model's surface."""
        return plots.contours(self.axis, self.surfaces)

    def plot_slice(self) -> Figure:
        """Returns a figure of the loss along the first direction, with a line for each model."""
        return plots.slices(self.axis, self.surfaces)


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


def grid_axis(points: int, radius: float) -> NDArray[np.float64]:
    """Returns `points` evenly spaced coordinates from −`radius` to `radius`."""
    half, odd = divmod(checked("points", points, Annotated[int, Range(3, 1001, "[]")]), 2)
    if not odd:
        raise InputError(f"points must be odd, so that the model is on the grid, not {points}.")
    steps: NDArray[np.float64] = np.arange(-half, half + 1) / half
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
def surface_of(
    objective: DataLoss, axis: NDArray[np.float64], bar: Progress
) -> NDArray[np.float64]:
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
