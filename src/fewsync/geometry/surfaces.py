"""The loss on a plane through a model's weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import nn

from fewsync.core.errors import InputError
from fewsync.core.progress import Progress, progress_bar
from fewsync.core.seeding import generator
from fewsync.core.settings import Positive, Range, checked
from fewsync.engines.objective import Loss
from fewsync.geometry import plots
from fewsync.geometry.filters import filter_normalised
from fewsync.geometry.objective import BATCH_SIZE, DataLoss, Stream, objective_of, weights_of

_MOST_PANELS = 64


@dataclass(frozen=True, eq=False)
class Landscape:
    """Loss surfaces on one grid, and their figures.

    A figure draws every model to one scale, and colour follows the square root of the loss above
    its lowest value. A loss that explodes or is not finite is drawn at the top of the scale, whose
    label then says "cut off".

    Attributes:
        axis: The steps along each direction. The model is at 0, in the middle.
        surfaces: A grid of losses for each model's name. Row i and column j hold the loss at
            `axis[j]` along the first direction and `axis[i]` along the second, as Matplotlib has
            it. Far from the model, it may not be finite.
    """

    axis: NDArray[np.float64]
    surfaces: Mapping[str, NDArray[np.float64]]

    def plot_3d(self) -> Figure:
        """Draw each surface in three dimensions, in a panel of its own."""
        return plots.in_3d(self.axis, self.surfaces)

    def plot_contours(self) -> Figure:
        """Draw each surface as contours, in a panel of its own."""
        return plots.contours(self.axis, self.surfaces)

    def plot_slice(self) -> Figure:
        """Draw the loss along the first direction alone, with a line for each model."""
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
    """Measure the mean loss on a plane through each model's weights.

    The plane's two directions are Gaussian draws, the same for every model. Each filter of a
    direction, which is a slice along a tensor's first axis, is rescaled to the norm of that model's
    own filter. Frozen weights, buffers and tensors of under two dimensions, such as biases, stay
    put.

        surface(a, b) = loss(weights + a·first direction + b·second direction)

    The loss has no weight decay. The models and the global generators are left as they were.

    Args:
        models: A module, or several of one shape by name.
        data: One data set, in any form that `fewsync.simulate` takes for a client.
        loss: `loss(output, target)`, the batch's mean. It is taken in eval mode.
        points: The points along each side of the grid. It is odd, so that the model is one.
        radius: The furthest step. At 1, each filter moves by its own norm.
        batch_size: Examples at a time, which bounds the memory used.
        seed: Decides the directions.
        progress: Whether to show a progress bar.

    Returns:
        The surfaces, which can draw themselves.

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
    half, odd = divmod(checked("points", points, Annotated[int, Range(3, 1001, "[]")]), 2)
    if not odd:
        raise InputError(f"points must be odd, so that the model is on the grid, not {points}.")
    steps: NDArray[np.float64] = np.arange(-half, half + 1) / half
    return steps * float(checked("radius", radius, Positive))


def check_comparable(models: Mapping[str, nn.Module]) -> None:
    """Refuse models that cannot be drawn side by side, along the same directions."""
    if not 1 <= len(models) <= _MOST_PANELS:
        raise InputError(f"A landscape shows 1 to {_MOST_PANELS} models, not {len(models)}.")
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
