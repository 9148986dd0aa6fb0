"""From escape times to an escape rate Γ, and from rates to the paper's fits."""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import linregress

_Z = 1.96
_FEWEST_ESCAPES = 4  # With fewer, the interval reaches below zero.


def escape_rate(times: NDArray[np.float64], cap: int) -> dict[str, float]:
    """Γ = (n − 2) / Σ t for n escapes, and its 95% interval Γ·(1 ± 1.96/√n).

    A run that never escaped adds `cap` to the sum and nothing to n, as censored exponential times
    require.
    """
    escaped = int(np.isfinite(times).sum())
    rate = spread = math.nan
    if escaped >= _FEWEST_ESCAPES:
        rate, spread = (escaped - 2) / np.minimum(times, cap).sum(), _Z / math.sqrt(escaped)
    return {
        "escaped": escaped,
        "censored": len(times) - escaped,
        "median_time": float(np.median(times)),  # 0.69 of the mean, if times are exponential
        "mean_time": 1 / rate,
        "gamma": rate,
        "gamma_low": rate * (1 - spread),
        "gamma_high": rate * (1 + spread),
    }


def fit(rates: pd.DataFrame, power: float) -> dict[str, float]:
    """The least-squares line of −log Γ on 1 / k**power, over the k that have a Γ."""
    known = rates.dropna(subset="gamma")
    if len(known) < 3:
        return dict.fromkeys(("slope", "intercept", "pearson"), math.nan)
    line = linregress(known["k"] ** -power, -np.log(known["gamma"]))
    return {"slope": line.slope, "intercept": line.intercept, "pearson": line.rvalue}
