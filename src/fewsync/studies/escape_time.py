"""Measures how long noise takes to carry a run out of a minimum."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import linregress
from torch import Tensor

from fewsync.algorithms.interface import Algorithm
from fewsync.algorithms.server_optimizers import FedAdam, FedAdamom, FedAvg, FedAvgM
from fewsync.core.errors import InputError
from fewsync.core.progress import tracked
from fewsync.core.seeding import generator
from fewsync.core.settings import Range, Seed
from fewsync.reports.figures import INK, PALETTE, new_figure
from fewsync.studies.arguments import Runs, Steps, check_size, checks_arguments
from fewsync.studies.ensemble import BatchGradient, Ensemble, normal, small_tensors
from fewsync.studies.output import Study, legend_below, text_table

_LAWS: dict[float, str] = {1: "1/k", 0.5: "1/√k"}
_PUBLISHED_PEARSON = 0.998
_DATA, _PILOT, _REPORTED = range(3)
_DIMENSIONS, _EXAMPLES, _BATCH = 10, 50_000, 10
_NOISELESS = -2.903534, 0.156731  # the deeper minimum of the loss h, and the top of its barrier
_PILOT_RUNS = 15
_Z = 1.96
_MIN_ESCAPES = 4  # With fewer escapes, the interval reaches below zero.


@checks_arguments
def escape(
    *,
    sharpness: Sequence[Annotated[float, Range(1e-3, 1e3, "[]")]] = (1.5, 1.7, 1.9, 2.2, 2.5, 3),
    variance: Sequence[Annotated[float, Range(0.1, 100, "[]")]] = (1.5, 4),
    runs: Runs = 100,
    pilot_rounds: Annotated[int, Range(10, 10**5, "[]")] = 200,
    max_rounds: Steps = 5000,
    seed: Seed = 0,
    progress: bool = False,
) -> Study:
    """Measures how the mean time to escape from a minimum depends on the minimum's sharpness k.

    Hou et al. predict that the logarithm of the time is linear in 1/k for FedAvg, FedAvgM and
    FedAdamom, and in 1/√k for FedAdam. An example's loss is the Styblinski-Tang function h in 10
    dimensions, shifted by one of 50,000 Gaussian draws z. A batch has 10 examples.

        loss = h(√k·x − z),   h(u) = ½·Σ (u⁴ − 16u² + 5u)

    A run starts at the deeper of the two minima, and escapes when any coordinate reaches the
    barrier between them. If n runs escape, and t is the length of each run, the escape rate Γ and
    its 95% interval are:

        Γ = (n − 2) / Σ t,   Γ·(1 ± 1.96/√n)

    This estimate assumes that escape times are exponentially distributed, and the summary warns
    where they are not. Each algorithm gets its own learning rate, so the times cannot be used to
    rank the algorithms.

    The paper gives neither the form of the loss nor its dimension, so both are this project's
    interpretation. The paper also mentions a small network without saying how it is used, and this
    study leaves the network out.

    Args:
        sharpness: These are the values of the sharpness k to try. At least three are needed.
        variance: These are the variances to try for the noise z. Below 1.93 the expected loss has
            two wells, and a run goes from the expected loss's minimum to its barrier. The paper
            uses 4, at which the expected loss has only one well. An escape is then only an
            excursion to where the barrier would be without noise.
        runs: This many runs are made for each algorithm, variance and k.
        pilot_rounds: Each algorithm's learning rate is chosen with separate pilot runs, so that
            half of them escape within this many rounds at the largest k.
        max_rounds: A run that has not escaped after this many rounds stops, and is censored: its
            rounds add to the total time, but it does not count as an escape.
        seed: The seed determines every random draw.
        progress: If this is true, a progress bar is shown.

    Returns:
        A `Study`, with the tables "escape" and "escape-fits".

    Raises:
        InputError: If a setting is out of range, or the study would take hours or exhaust memory.

    Examples:
        >>> from fewsync import studies
        >>> study = studies.escape(variance=4, runs=10, pilot_rounds=10, max_rounds=20)
        >>> study.tables["escape-fits"].query("predicted")["law"].tolist()
        ['1/k', '1/k', '1/k', '1/√k']

    References:
        Hou et al., *FedAdamom: Adaptive Momentum for Improved Generalization in Federated
        Optimization*, CVPR 2026.
    """
    settings = {name: value for name, value in locals().items() if name != "progress"}
    if len(sharpness) < 3:
        raise InputError("sharpness needs at least three different values, to fit a line to.")
    check_size("runs × values of sharpness", runs * len(sharpness), 1e6)
    rounds = len(variance) * len(sharpness) * max_rounds
    check_size("runs × max_rounds × values of sharpness and variance", runs * rounds, 1e10)

    rows: list[dict[str, Any]] = []
    fits: list[dict[str, Any]] = []
    k = np.repeat(np.array(sharpness)[:, None], runs, axis=1)
    parts = list(product(variance, enumerate(CONTENDERS.items())))
    with small_tensors():
        for level, (index, (name, contender)) in tracked(parts, "escape", progress):
            wells = NoisyWells(level, generator(seed, _DATA))
            rate = wells.rate_for(contender, k.max(), pilot_rounds, generator(seed, _PILOT, index))
            draws = generator(seed, _REPORTED, index)
            times = wells.escape_times(contender.at_rate(rate), k, max_rounds, draws)
            case = {"variance": level, "wells": 1 + wells.has_two_wells, "algorithm": name}
            found = [
                case | {"rate": rate, "k": value} | escape_rate(sample, max_rounds)
                for value, sample in zip(sharpness, times, strict=True)
            ]
            rows += found
            for power, law in _LAWS.items():
                claim = {"law": law, "power": power, "predicted": power == contender.power}
                fits.append(case | claim | fit(pd.DataFrame(found), power))
    rates, lines = pd.DataFrame(rows), pd.DataFrame(fits)
    tables = {"escape": rates, "escape-fits": lines}
    return Study(
        "escape", settings, _summary(rates, lines), tables, {"escape": _draw(rates, lines)}
    )


def _summary(rates: pd.DataFrame, fits: pd.DataFrame) -> str:
    rows = []
    for (variance, name), found in rates.groupby(["variance", "algorithm"], sort=False):
        lines = fits[(fits["variance"] == variance) & (fits["algorithm"] == name)]
        times = found["mean_time"].dropna()
        row = {
            "variance": f"{variance:g}",
            "wells": found["wells"].iloc[0],
            "algorithm": name,
            "rate": f"{found['rate'].iloc[0]:g}",
            "mean time": f"{times.min():.0f} to {times.max():.0f}" if len(times) else "-",
            "censored": found["censored"].sum(),
            "paper's law": lines["law"][lines["predicted"]].item(),
        }
        rows.append(row | {f"r, {line.law}": line.pearson for line in lines.itertuples()})
    k = rates["k"].unique()
    likeness = np.corrcoef(1 / k, k**-0.5)[0, 1]
    # An exponential time has its median at 0.69 of its mean.
    skewed = rates[rates["median_time"] < rates["mean_time"] / 4]
    warnings = "".join(
        f"\n{name}'s times at variance {variance:g} are far from exponential, which Γ assumes."
        for (variance, name), _ in skewed.groupby(["variance", "algorithm"])
    )
    return (
        f"{text_table(pd.DataFrame(rows), '.4f')}\n\n"
        f"r is Pearson's correlation with −log Γ. The paper reports {_PUBLISHED_PEARSON} for 1/k.\n"
        f"Over these k, 1/k and 1/√k have r = {likeness:.4f} with each other.{warnings}"
    )


def _draw(rates: pd.DataFrame, fits: pd.DataFrame) -> Figure:
    rows = rates["variance"].nunique()
    figure, panels = new_figure(rows, len(CONTENDERS), size=(10, 0.4 + 2.6 * rows), sharey="row")
    cases = rates.groupby(["variance", "algorithm"], sort=False)
    for axes, ((variance, name), found) in zip(panels, cases, strict=True):
        power = CONTENDERS[str(name)].power
        low, middle, high = (-np.log(found[f"gamma{end}"]) for end in ("_high", "", "_low"))
        bars, label = (middle - low, high - middle), "measured, with the 95% interval"
        axes.errorbar(found["k"] ** -power, middle, bars, fmt="o", ms=4, color=INK, label=label)
        k = np.linspace(found["k"].min(), found["k"].max())
        lines = fits[(fits["variance"] == variance) & (fits["algorithm"] == name)]
        for index, line in enumerate(lines.dropna().to_dict("records")):
            style: dict[str, Any] = {"color": PALETTE[index], "ls": ("-", "--")[index], "lw": 1.3}
            fitted = line["intercept"] + line["slope"] * k ** -line["power"]
            axes.plot(k**-power, fitted, label=f"fit to {line['law']}", **style)
            text = f"r = {line['pearson']:.3f}"
            place = (0.05, 0.9 - 0.09 * index)
            axes.annotate(text, place, xycoords="axes fraction", color=PALETTE[index], fontsize=9)
        axes.set_title(f"{name}, rate {found['rate'].iloc[0]:g}", fontsize=10)
        axes.set_xlabel(_LAWS[power])
        if name == next(iter(CONTENDERS)):
            wells = "two wells" if found["wells"].iloc[0] == 2 else "one well"
            axes.set_ylabel(f"variance {variance:g}: {wells}\n−log Γ")
    legend_below(figure, 3)
    return figure


@dataclass(frozen=True)
class Contender:
    """An algorithm in the study. `at_rate` builds the algorithm for a given learning rate."""

    at_rate: Callable[[float], Algorithm]
    power: float
    """Sharpness k has the same effect as multiplying the learning rate by k**power.

    The paper predicts −log Γ ∝ 1 / k**power.
    """


CONTENDERS = {
    "FedAvg": Contender(lambda rate: FedAvg(lr=rate), 1),
    "FedAvgM": Contender(lambda rate: FedAvgM(lr=rate), 1),
    "FedAdamom": Contender(lambda rate: FedAdamom(lr=rate), 1),
    "FedAdam": Contender(lambda rate: FedAdam(lr=1, server_lr=rate, eps=1e-12), 0.5),
}


class NoisyWells:
    """The loss h(√k·x − z), where h is the Styblinski-Tang function and z is a Gaussian example."""

    def __init__(self, variance: float, rng: np.random.Generator) -> None:
        self.z = z = normal(rng, _EXAMPLES, _DIMENSIONS) * math.sqrt(variance)
        # h′(u − z) = 2u³ + a·u² + b·u + c, so a batch needs only its means of a, b and c.
        self._coefficients = torch.cat([-6 * z, 6 * z**2 - 16, 16 * z - 2 * z**3 + 2.5], dim=1)
        flat = np.roots([2, 0, 6 * variance - 16, 2.5])  # where the expected loss is flat
        self.has_two_wells = bool(np.isreal(flat).all())
        low, middle, _ = sorted(map(float, flat.real))
        self.start, self.exit = (low, middle) if self.has_two_wells else _NOISELESS

    def batch(self, examples: Tensor, root_k: Tensor) -> BatchGradient:
        """Returns a batch's gradient function. Each run has a row of `examples` and of `root_k`."""
        a, b, c = F.embedding_bag(examples, self._coefficients, mode="mean").chunk(3, dim=1)

        def gradient(x: Tensor) -> Tensor:
            u = x * root_k
            return c.addcmul(b.addcmul(a.add(u, alpha=2), u), u).mul_(root_k)

        return gradient

    def escape_times(
        self, algorithm: Algorithm, k: NDArray[np.float64], cap: int, rng: np.random.Generator
    ) -> NDArray[np.float64]:
        """Makes one run for each entry of `k`, and returns the round in which each run escaped.

        A run that has not escaped after `cap` rounds gets infinity.
        """
        times, inside = np.full(k.size, math.inf), np.arange(k.size)
        root_k = torch.tensor(np.sqrt(k), dtype=torch.float32).reshape(-1, 1)
        runs = Ensemble(algorithm, (self.start / root_k).expand(-1, _DIMENSIONS))
        for number in range(1, cap + 1):
            examples = torch.from_numpy(rng.integers(_EXAMPLES, size=(len(inside), _BATCH)))
            runs.round([self.batch(examples, root_k)])
            u = runs.x * root_k
            if u.max().item() < self.exit:
                continue
            stays = (u < self.exit).all(dim=1)
            times[inside[~stays.numpy()]] = number
            inside, root_k = inside[stays.numpy()], root_k[stays]
            runs.keep(stays)
            if not len(inside):
                break
        return times.reshape(k.shape)

    def rate_for(
        self, contender: Contender, k: float, rounds: int, rng: np.random.Generator
    ) -> float:
        """Returns the lowest learning rate at which half of the pilot runs escape in time.

        The result is for the sharpness `k` and a limit of `rounds` rounds.
        """
        rates = np.geomspace(1e-6, 10, 15)
        # The first pass finds the rate to within a factor of 3, and the second to within 1.09.
        # Sharpness acts like a learning rate, so one ensemble tries all the rates by varying k.
        for _ in range(2):
            sharpness = np.repeat(rates[:, None], _PILOT_RUNS, axis=1) ** (1 / contender.power)
            times = self.escape_times(contender.at_rate(1), sharpness, rounds, rng)
            escapes = np.isfinite(np.median(times, axis=1))
            lowest = rates[escapes.argmax() if escapes.any() else -1]
            rates = np.geomspace(lowest * rates[0] / rates[1], lowest, len(rates))
        return float(f"{lowest / k**contender.power:.2g}")


def escape_rate(times: NDArray[np.float64], cap: int) -> dict[str, float]:
    """Returns the rate Γ = (n − 2) / Σ t for n escapes, and its 95% interval Γ·(1 ± 1.96/√n).

    A run that never escaped adds `cap` to the sum and nothing to n, as censored exponential times
    require.
    """
    escaped = int(np.isfinite(times).sum())
    rate = spread = math.nan
    if escaped >= _MIN_ESCAPES:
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
    """Fits a least-squares line to −log Γ against 1 / k**power, leaving out any k with no Γ."""
    known = rates.dropna(subset="gamma")
    if len(known) < 3:
        return dict.fromkeys(("slope", "intercept", "pearson"), math.nan)
    line = linregress(known["k"] ** -power, -np.log(known["gamma"]))
    return {"slope": line.slope, "intercept": line.intercept, "pearson": line.rvalue}
