"""Cheng and Glasgow's rate bounds (arXiv 2409.13155), term by term.

They hold with high probability. **Constants and logarithms are left out**, so compare terms by
their orders of magnitude. `M` workers take `R` rounds of `K` steps on an `L`-smooth loss, and the
gradient's noise has size `sigma` and a finite moment of order `alpha`.
"""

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
    """The terms of a bound, by name, for local steps and for the minibatch baseline.

    `optimization` is the error without noise, `noise` that of averaging all M·K·R gradients,
    `drift` the cost of the workers' moving apart, and `clipping` the bias of clipping.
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
    """SGDM's f(x̂) − f* on a `mu`-strongly convex loss. Constants and logarithms are left out.

    >>> terms = strongly_convex_bound(M=8, K=32, R=100, L=1, mu=0.01, sigma=1).local
    >>> max(terms, key=terms.get)
    'drift'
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
    """SGDM's f(x̂) − f* on a convex loss, starting `D` from a minimum.

    Constants and logarithms are left out.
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
    """Adam's mean of λ·Σ ∇f(z)² / √(v + λ²) on a `tau`-weakly convex loss.

    `delta` is f(x0) − f*. The term `nonconvexity` is the one that more local steps do not lower.
    Constants and logarithms are left out.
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
