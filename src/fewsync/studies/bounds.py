"""Evaluates each term of Cheng and Glasgow's convergence bounds (arXiv 2409.13155)."""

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
    """The terms of a convergence bound. The bound is their sum, and holds with high probability.

    The term `optimization` is the error without noise. `noise` is the error that remains after
    averaging the M·K·R gradients of M workers, K local steps and R rounds. `drift` is the cost of
    the workers moving apart between synchronisations, and `clipping` is the bias that clipping
    adds.

    Attributes:
        local: This maps each term's name to its value, for the method with local steps.
        minibatch: This does the same for the baseline, which takes one large-batch step in each
            round.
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
    """Returns the terms of the bound for SGD with momentum on a strongly convex loss.

    The bound is on f(x̂) − f*, the excess loss of the averaged iterate x̂. Constants and logarithms
    are left out, so only orders of magnitude are meaningful.

        optimization   exp(−μKR/L), or exp(−μR/L) for the baseline
        noise          σ² / (μMKR), for both
        drift          Lσ² / (μ²KR²)
        clipping       (σ²/μ)·(√(L/μ) / (KR))^(2(α−1)/α)

    Args:
        M: There are M workers.
        K: Each worker takes K local steps in a round.
        R: Training lasts R rounds.
        L: The loss is L-smooth.
        mu: The loss is μ-strongly convex. μ must not exceed L.
        sigma: σ is the size of the gradient noise.
        alpha: The noise has a finite moment of order α, which must be at least 4.

    Returns:
        The terms for local steps and for the minibatch baseline.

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
    """Returns the terms of the bound for SGD with momentum on a convex loss.

    The bound is on f(x̂) − f*, the excess loss of the averaged iterate x̂. Constants and logarithms
    are left out, so only orders of magnitude are meaningful.

        optimization   LD² / (KR), or LD² / R for the baseline
        noise          σD / √(MKR), for both
        drift          (Lσ²D⁴ / (KR²))^⅓
        clipping       D·(√(LD)·σ^(α/(α−1)) / (KR))^(2(α−1)/(3α−1))

    Args:
        M: There are M workers.
        K: Each worker takes K local steps in a round.
        R: Training lasts R rounds.
        L: The loss is L-smooth.
        D: Training starts at the distance D from a minimum.
        sigma: σ is the size of the gradient noise.
        alpha: The noise has a finite moment of order α, which must be at least 4.

    Returns:
        The terms for local steps and for the minibatch baseline.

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
    """Returns the terms of the bound for Adam on a weakly convex loss.

    The bound is on the mean, over steps, of the preconditioned squared gradient λ·Σ ∇f(z)² / √(v +
    λ²). Here v is Adam's second moment, λ plays the part of Adam's ε, and z is the iterate that
    `local_vs_minibatch` defines. Constants and logarithms are left out, so only orders of magnitude
    are meaningful.

        nonconvexity   τΔ / R, which more local steps do not lower
        optimization   LΔ / (KR), or LΔ / R for the baseline
        noise          √(LΔσ² / (MKR)), for both
        drift          ((LΔσ)² / (KR²))^⅓
        clipping       (LΔ·σ^(α/(α−1)) / (KR))^(2(α−1)/(3α−2))

    Args:
        M: There are M workers.
        K: Each worker takes K local steps in a round.
        R: Training lasts R rounds.
        L: The loss is L-smooth.
        tau: The loss is τ-weakly convex, so its curvature is at least −τ. τ must not exceed L.
        delta: Δ is the starting gap, f(x0) − f*.
        sigma: σ is the size of the gradient noise.
        alpha: The noise has a finite moment of order α, which must be at least 4.

    Returns:
        The terms for local steps and for the minibatch baseline.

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
