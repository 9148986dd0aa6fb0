"""Cheng and Glasgow's rate bounds (arXiv 2409.13155), term by term."""

import math
from dataclasses import dataclass
from typing import Annotated

from fewsync.core.errors import InputError
from fewsync.core.settings import Range
from fewsync.studies.arguments import checks_arguments

# Within these ranges, no term overflows.
_Count = Annotated[int, Range(1, 1e30, "[]")]
_Constant = Annotated[float, Range(0, 1e30, "[]")]
_Curvature = Annotated[float, Range(1e-30, 1e30, "[]")]
_Moment = Annotated[float, Range(4)]


@dataclass(frozen=True)
class Bound:
    """The terms of a rate bound, by name. The bound is their sum, and holds with high probability.

    `optimization` is the error without noise, `noise` that of averaging all M·K·R gradients,
    `drift` the cost of the workers' moving apart, and `clipping` the bias of clipping.

    Attributes:
        local: The terms for local steps.
        minibatch: The terms for the baseline that takes one step a round.
    """

    local: dict[str, float]
    minibatch: dict[str, float]


@checks_arguments
def strongly_convex_bound(
    *,
    M: _Count,
    K: _Count,
    R: _Count,
    L: _Curvature,
    mu: _Curvature,
    sigma: _Constant,
    alpha: _Moment = 4.0,
) -> Bound:
    """The terms that bound SGDM's f(x̂) − f* on a strongly convex loss.

    Constants and logarithms are left out, so only orders of magnitude count.

        optimization   exp(−μKR/L), or exp(−μR/L) for the baseline
        noise          σ² / (μMKR), for both
        drift          Lσ² / (μ²KR²)
        clipping       (σ²/μ)·(√(L/μ) / (KR))^(2(α−1)/α)

    Args:
        M: The workers.
        K: The local steps in a round.
        R: The rounds.
        L: The loss's smoothness.
        mu: μ, the loss's strong convexity. It is at most L.
        sigma: σ, the size of the gradient's noise.
        alpha: α, the order of the noise's finite moment. It is at least 4.

    Returns:
        The terms, for local steps and for the minibatch baseline.

    Examples:
        >>> from fewsync.studies import strongly_convex_bound
        >>> bound = strongly_convex_bound(M=8, K=32, R=100, L=1, mu=0.01, sigma=1)
        >>> max(bound.local, key=bound.local.get)
        'drift'

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """
    _check_below_smoothness("mu", mu, L)
    noise = sigma**2 / (mu * M * K * R)
    local = {
        "optimization": math.exp(-mu * K * R / L),
        "noise": noise,
        "drift": L * sigma**2 / (mu**2 * K * R**2),
        "clipping": sigma**2 / mu * (math.sqrt(L / mu) / (K * R)) ** (2 - 2 / alpha),
    }
    return Bound(local, {"optimization": math.exp(-mu * R / L), "noise": noise})


@checks_arguments
def convex_bound(
    *,
    M: _Count,
    K: _Count,
    R: _Count,
    L: _Curvature,
    D: _Constant,
    sigma: _Constant,
    alpha: _Moment = 4.0,
) -> Bound:
    """The terms that bound SGDM's f(x̂) − f* on a convex loss.

    Constants and logarithms are left out, so only orders of magnitude count.

        optimization   LD² / (KR), or LD² / R for the baseline
        noise          σD / √(MKR), for both
        drift          (Lσ²D⁴ / (KR²))^⅓
        clipping       D·(√(LD)·σ^(α/(α−1)) / (KR))^(2(α−1)/(3α−1))

    Args:
        M: The workers.
        K: The local steps in a round.
        R: The rounds.
        L: The loss's smoothness.
        D: The distance from the start to a minimum.
        sigma: σ, the size of the gradient's noise.
        alpha: α, the order of the noise's finite moment. It is at least 4.

    Returns:
        The terms, for local steps and for the minibatch baseline.

    Examples:
        >>> from fewsync.studies import convex_bound
        >>> bound = convex_bound(M=8, K=32, R=100, L=1, D=1, sigma=1)
        >>> max(bound.local, key=bound.local.get)
        'drift'

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """
    noise = sigma * D / math.sqrt(M * K * R)
    bias = math.sqrt(L * D) * sigma ** (alpha / (alpha - 1)) / (K * R)
    local = {
        "optimization": L * D**2 / (K * R),
        "noise": noise,
        "drift": math.cbrt(L * sigma**2 * D**4 / (K * R**2)),
        "clipping": D * bias ** ((2 - 2 / alpha) / (3 - 1 / alpha)),
    }
    return Bound(local, {"optimization": L * D**2 / R, "noise": noise})


@checks_arguments
def weakly_convex_bound(
    *,
    M: _Count,
    K: _Count,
    R: _Count,
    L: _Curvature,
    tau: _Constant,
    delta: _Constant,
    sigma: _Constant,
    alpha: _Moment = 4.0,
) -> Bound:
    """The terms that bound Adam's mean of λ·Σ ∇f(z)² / √(v + λ²) on a weakly convex loss.

    Constants and logarithms are left out, so only orders of magnitude count.

        nonconvexity   τΔ / R, which more local steps do not lower
        optimization   LΔ / (KR), or LΔ / R for the baseline
        noise          √(LΔσ² / (MKR)), for both
        drift          ((LΔσ)² / (KR²))^⅓
        clipping       (LΔ·σ^(α/(α−1)) / (KR))^(2(α−1)/(3α−2))

    Args:
        M: The workers.
        K: The local steps in a round.
        R: The rounds.
        L: The loss's smoothness.
        tau: τ, the loss's weak convexity. It is at most L.
        delta: Δ, the starting gap f(x0) − f*.
        sigma: σ, the size of the gradient's noise.
        alpha: α, the order of the noise's finite moment. It is at least 4.

    Returns:
        The terms, for local steps and for the minibatch baseline.

    Examples:
        >>> from fewsync.studies import weakly_convex_bound
        >>> bound = weakly_convex_bound(M=8, K=32, R=1000, L=10, tau=1, delta=5, sigma=2)
        >>> max(bound.local, key=bound.local.get)
        'drift'

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """
    _check_below_smoothness("tau", tau, L)
    noise = sigma * math.sqrt(L * delta / (M * K * R))
    bias = L * delta * sigma ** (alpha / (alpha - 1)) / (K * R)
    local = {
        "nonconvexity": tau * delta / R,
        "optimization": L * delta / (K * R),
        "noise": noise,
        "drift": math.cbrt((L * delta * sigma) ** 2 / (K * R**2)),
        "clipping": bias ** ((2 - 2 / alpha) / (3 - 2 / alpha)),
    }
    return Bound(local, {"optimization": L * delta / R, "noise": noise})


def _check_below_smoothness(name: str, curvature: float, L: float) -> None:
    if curvature > L:
        raise InputError(f"{name} is a curvature, so it cannot exceed L: {curvature:g} > {L:g}.")
