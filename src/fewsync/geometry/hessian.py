"""Measures sharpness with Hessian-vector products. The Hessian itself is never formed."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fewsync.adapters.objective import Loss
from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.progress import Progress, progress_bar
from fewsync.core.seeding import generator
from fewsync.core.settings import Range, checked
from fewsync.geometry.objective import (
    BATCH_SIZE,
    DataLoss,
    Part,
    Stream,
    filter_sizes,
    objective_of,
)

Probes = Annotated[int, Range(2, 100_000, "[]")]

_TOLERANCE = 1e-3
"""The tolerance for the Lanczos residual, relative to the eigenvalue."""
_LANCZOS_VECTORS = 10
_RESTARTS = 200
_TRACE_SHARE = 2 / 3
"""The traces' rough share of the progress bar. The number of Lanczos steps is not known ahead."""


@dataclass(frozen=True)
class Sharpness:
    """The curvature of the loss at a model's weights. Smaller values mean a flatter minimum.

    Attributes:
        loss: This is the mean loss on the data.
        top_eigenvalue: This is the Hessian's largest eigenvalue, by signed value and not by
            magnitude.
        trace: This estimates the sum of the Hessian's eigenvalues.
        trace_error: This is the standard error of `trace`, which is estimated with random probes.
        normalised_trace: This is the mean second derivative along filter-normalised directions,
            such as those of `landscape`. Scaling one ReLU layer up and the next one down changes
            `top_eigenvalue` and `trace`, but changes neither this value nor the predictions.
        normalised_trace_error: This is the standard error of `normalised_trace`.
    """

    loss: float
    top_eigenvalue: float
    trace: float
    trace_error: float
    normalised_trace: float
    normalised_trace_error: float


def sharpness(
    model: nn.Module,
    data: Any,
    *,
    loss: Loss = F.cross_entropy,
    probes: int = 20,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    progress: bool = False,
) -> Sharpness:
    """Measures the top eigenvalue and the trace of the Hessian of a model's mean loss.

    The Hessian H is taken with respect to the trainable weights, and is never formed. Its top
    eigenvalue comes from Lanczos iteration on Hessian-vector products, and the traces come from
    Hutchinson's estimator. Let s be a vector of random signs, drawn anew for each batch. Let r hold
    the root mean square of each weight's filter, which is its slice along the tensor's first axis:

        trace = mean of sᵀ·H·s
        normalised trace = mean of (r·s)ᵀ·H·(r·s)

    The loss includes no weight decay. The model and the global random generators are not changed.

    Args:
        model: The model may be any module. It is measured in eval mode, on its own device.
        data: This is one data set, in any form that `fewsync.simulate` accepts for a client.
        loss: `loss(output, target)` must return the mean loss of a batch.
        probes: The traces are averaged over this many random vectors. Four times as many probes
            halve the standard errors.
        batch_size: This many examples are processed at a time, which bounds the memory used.
        seed: The seed determines every random draw.
        progress: If this is true, a progress bar is shown.

    Returns:
        The loss, the top eigenvalue, and the two traces with their standard errors.

    Raises:
        InputError: If the loss is not finite, or torch has no second derivative for a layer.

    Examples:
        >>> import torch
        >>> from fewsync.geometry import sharpness
        >>> data = torch.tensor([[2.0, 0.0], [0.0, 1.0]]), torch.ones(2, 1)
        >>> found = sharpness(torch.nn.Linear(2, 1, bias=False), data, loss=torch.nn.MSELoss())
        >>> round(found.top_eigenvalue, 3), round(found.trace, 3)
        (4.0, 5.0)
    """
    probes = checked("probes", probes, Probes)
    with (
        objective_of(model, data, loss, batch_size, seed) as objective,
        progress_bar("sharpness", 1, shown=progress) as bar,
    ):
        return sharpness_of(objective, probes, bar)


def sharpness_of(objective: DataLoss, probes: int, bar: Progress) -> Sharpness:
    """Does the work of `sharpness` for a prepared objective, and advances `bar` by 1 in all."""
    # Fused attention, cuDNN's recurrent layers and sparse gradients have no second derivative.
    layers = list(objective.replica.module.modules())
    for layer in layers:
        if isinstance(layer, nn.Embedding):
            layer.sparse = False
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in layers)
    with (
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext(),
    ):
        estimates = _trace_estimates(objective, probes, bar)
        top = _top_eigenvalue(objective)
    bar.advance(1 - _TRACE_SHARE)
    trace, normalised = estimates.mean(0).tolist()
    error, normalised_error = (estimates.std(0, ddof=1) / math.sqrt(probes)).tolist()
    return Sharpness(objective.centre_loss, top, trace, error, normalised, normalised_error)


def _products(objective: DataLoss, part: Part) -> Callable[[Tensor], Tensor]:
    """Returns a function that multiplies a vector by one batch's term of the Hessian.

    The gradient's graph is built once, and is reused by every call of that function.
    """
    parameters, layout = objective.replica.weights.parameters, objective.layout
    loss = objective.loss(part, objective.centre) * part.share
    if not loss.requires_grad:  # A branch may bypass every trainable parameter.
        return torch.zeros_like
    gradients = torch.autograd.grad(loss, parameters, create_graph=True, allow_unused=True)
    varying = [i for i, g in enumerate(gradients) if g is not None and g.requires_grad]

    def product(vector: Tensor) -> Tensor:
        result, pieces = torch.zeros_like(vector), layout.split(vector)
        for parameter, view in zip(parameters, layout.split(result), strict=True):
            parameter.grad = view
        try:
            # `autograd.grad` would silently skip a `once_differentiable` operation.
            torch.autograd.backward(
                [gradients[i] for i in varying], [pieces[i] for i in varying], retain_graph=True
            )
        except RuntimeError as error:
            raise InputError(f"Cannot take the loss's second derivative: {error}") from error
        return result

    return product


def _trace_estimates(objective: DataLoss, probes: int, bar: Progress) -> NDArray[np.float64]:
    """Returns Hutchinson's estimates of the trace and normalised trace, a row for each probe."""
    centre = objective.centre
    sizes = filter_sizes(centre, objective.layout)
    random = generator(objective.seed, Stream.PROBES)
    estimates = np.zeros((probes, 2))
    for part in objective.parts():
        product = _products(objective, part)
        # Each batch gets signs of its own, so that the batches' errors partly cancel.
        for estimate in estimates:
            bits = torch.from_numpy(random.integers(2, size=len(centre), dtype=np.bool_))
            signs = bits.to(centre).mul_(2).sub_(1)
            estimate += [probe.dot(product(probe)).item() for probe in (signs, signs * sizes)]
            bar.advance(_TRACE_SHARE * part.share / probes)
        del product  # so that two batches' graphs are never held at once
    if not np.isfinite(estimates).all():
        raise InputError("The loss's second derivative is not finite at the model's weights.")
    return estimates


def _top_eigenvalue(objective: DataLoss) -> float:
    def hessian(vector: NDArray[np.float64]) -> NDArray[np.float64]:
        placed = torch.tensor(vector).to(objective.centre)
        total = torch.zeros_like(placed)
        for part in objective.parts():
            total += _products(objective, part)(placed)
        return total.cpu().double().numpy()

    size = objective.layout.size
    start = generator(objective.seed, Stream.LANCZOS).standard_normal(size)
    image = hessian(start)
    if size == 1 or not image.any():
        return float(image[0] / start[0])
    # ARPACK's tolerance is relative, so it cannot converge to an eigenvalue of 0. Solving for H /
    # shift + I moves the top eigenvalue away from 0.
    shift = 2 * np.linalg.norm(image) / np.linalg.norm(start)
    lifted = LinearOperator((size, size), lambda v: hessian(v) / shift + v, dtype=np.float64)
    try:
        (top,) = eigsh(
            lifted,
            k=1,
            which="LA",
            v0=start,
            ncv=min(size, _LANCZOS_VECTORS),
            maxiter=_RESTARTS,
            tol=_TOLERANCE,
            return_eigenvectors=False,
        )
    except ArpackError as error:
        raise FewsyncError(f"The top eigenvalue was not found: {error}") from error
    return float(shift * (top - 1))
