"""Measures how often SGD fails under heavy-tailed noise, with and without clipping."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import binomtest

from fewsync.algorithms.server_optimizers import FedAvg
from fewsync.core.progress import tracked
from fewsync.core.seeding import generator
from fewsync.core.settings import Range, Seed
from fewsync.reports.figures import INK, PALETTE, new_figure
from fewsync.studies.arguments import Runs, Steps, check_size, checks_arguments
from fewsync.studies.ensemble import Ensemble, small_tensors
from fewsync.studies.output import Study, legend_below, log_x_axis, text_table

_Moment = Annotated[float, Range(2, 100, "(]")]

_BLOCK = 10_000  # Runs are made in blocks, so memory does not grow with their number.
_DELTAS = (0.01, 0.001, 0.0001)
# This is the lowest clipping threshold that the theory allows: max(3σ, 2·max |∇f|).
_THRESHOLD = 3.0


@checks_arguments
def heavy_tails(
    *,
    steps: Sequence[Steps] = (4, 6, 8, 11, 16, 23, 32, 45, 64, 91),
    degrees: Sequence[_Moment] = (3, 5),
    alpha: _Moment = 4,
    target: Annotated[float, Range(1e-12, 1)] = 0.25,
    lr: Annotated[float, Range(1e-12, 1, "[]")] | None = None,
    runs: Runs = 100_000,
    seed: Seed = 0,
    progress: bool = False,
) -> Study:
    """Measures how often SGD fails under heavy-tailed noise, with and without gradient clipping.

    Cheng and Glasgow predict how many steps are needed to bring the probability of failure below δ.
    The number grows like δ^(−1/α) without clipping, but only like log(1/δ) with clipping. Here α is
    the order of the noise's finite moment.

    SGD minimises ‖x‖²/2 in d dimensions, starting from 1 in each coordinate, with noise of size 1.
    It is run without clipping, with each coordinate clipped at 3, and with the norm clipped at
    3·√d. These are the lowest thresholds that the theory allows, and the theory asks for slowly
    rising ones as the target shrinks. Two kinds of noise are tried:

    - The first is Student's t noise, in 4 dimensions.
    - The second is the example in the paper's Theorem E.1. It adds noise only in the last step, and
      its failure probability is known exactly. It has one dimension, so the two kinds of clipping
      are the same.

    Args:
        steps: Each value is a length of run to try, in steps.
        degrees: These are the degrees of freedom to try for the Student-t noise. Only moments of a
            lower order than the degrees of freedom are finite.
        alpha: In the example of Cheng and Glasgow's Theorem E.1, the noise has a bounded moment of
            this order.
        target: A run fails if it ends with at least this share of its starting loss.
        lr: Runs of every length use this learning rate. By default, each length gets the rate at
            which a run without noise ends at a hundredth of the target.
        runs: This many runs are made for each noise, kind of clipping and length. With 100,000
            runs, probabilities below about 4·10⁻⁵ cannot be resolved. Where no run failed, the
            figure shows only the confidence interval.
        seed: The seed determines every random draw.
        progress: If this is true, a progress bar is shown.

    Returns:
        A `Study`, with the table "heavy-tails".

    Raises:
        InputError: If a setting is out of range, or the study would take hours or exhaust memory.

    Examples:
        >>> from fewsync import studies
        >>> table = studies.heavy_tails(steps=(4, 16), degrees=3, runs=1000).tables["heavy-tails"]
        >>> table.groupby("steps")["probability"].mean().is_monotonic_decreasing
        True

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """
    settings = {name: value for name, value in locals().items() if name != "progress"}
    noises: list[StudentT | LastKick] = [*map(StudentT, degrees), LastKick(alpha)]
    work = max(runs, 1000) * sum(steps) * len(noises)  # Fewer runs are no quicker.
    check_size("runs (at least 1,000) × the sum of steps × kinds of noise", work, 5e10)

    descents = [Descent(T, lr or 1 - (target / 100) ** (0.5 / T), target) for T in steps]
    failures = {noise: Counter[tuple[str, Descent]]() for noise in noises}
    parts = list(product(noises, range(0, runs, _BLOCK)))
    with small_tensors():
        for noise, first in tracked(parts, "heavy-tails", progress):
            size = min(_BLOCK, runs - first)
            failures[noise].update(count_failures(noise, descents, size, generator(seed, first)))
    table = pd.DataFrame(
        {"noise": str(noise), "moment": noise.moment, "clipping": clipping}
        | {"steps": descent.steps, "lr": descent.lr, "runs": runs, "failures": count}
        | _probability(count, runs)
        | {"exact": noise.exact(descent) if clipping == "none" else math.nan}
        for noise, counts in failures.items()
        for (clipping, descent), count in counts.items()
    )
    name = "heavy-tails"
    return Study(name, settings, _summary(table), {name: table}, {name: _draw(table)})


def _probability(failures: int, runs: int) -> dict[str, float]:
    interval = binomtest(failures, runs).proportion_ci()  # Clopper and Pearson's, at 95%
    return {"probability": failures / runs, "low": interval.low, "high": interval.high}


def _summary(table: pd.DataFrame) -> str:
    rows = []
    for (noise, clipping), found in table.groupby(["noise", "clipping"], sort=False):
        row: dict[str, Any] = {"noise": noise, "clipping": clipping}
        worst_from_here = found["high"][::-1].cummax()[::-1]
        for delta in _DELTAS:
            row[f"δ = {delta:g}"] = found["steps"][worst_from_here < delta].min()
        tail = found[found["failures"] >= 10].tail(3)
        logs = np.log(tail[["steps", "probability"]].to_numpy().T)
        row["slope"] = np.polyfit(logs[0], logs[1], 1)[0] if len(tail) == 3 else math.nan
        row["paper"] = f"{-found['moment'].iloc[0]:g}" if clipping == "none" else "ever steeper"
        rows.append(row)
    exact = table.dropna(subset="exact")
    covered = exact["exact"].between(exact["low"], exact["high"]).sum()
    return (
        f"{text_table(pd.DataFrame(rows))}\n\n"
        "δ: the fewest steps from which the failure probability's 95% interval stays under δ.\n"
        "slope: of log probability on log steps, over the last three lengths with ten failures.\n"
        f"Theorem E.1's exact probability is in the interval at {covered} of {len(exact)} lengths."
    )


def _draw(table: pd.DataFrame) -> Figure:
    noises = table.groupby("noise", sort=False)
    figure, panels = new_figure(1, len(noises), size=(0.5 + 3.2 * len(noises), 3.8), sharey=True)
    floor = 0.3 / table["runs"].iloc[0]
    for axes, (noise, found) in zip(panels, noises, strict=True):
        for index, (clipping, line) in enumerate(found.groupby("clipping", sort=False)):
            style: dict[str, Any] = {"color": PALETTE[index], "marker": "os^"[index], "lw": 1.2}
            seen = line[line["failures"] > 0]
            label = "no clipping" if clipping == "none" else f"{clipping} clipping"
            axes.plot(seen["steps"], seen["probability"], ms=5 - index, label=label, **style)
            low = line["low"].clip(lower=floor)
            axes.fill_between(line["steps"], low, line["high"], fc=PALETTE[index], alpha=0.15)
        if len(exact := found.dropna(subset="exact")):
            axes.plot(exact["steps"], exact["exact"], ":", color=INK, label="exact, no clipping")
        axes.set(yscale="log", ylim=(floor, 1.5), xlabel="steps")
        axes.set_title(str(noise), fontsize=10)
        log_x_axis(axes, found["steps"].unique().tolist())
    panels[0].set_ylabel("failure probability, with its 95% interval")
    legend_below(figure, 4)
    return figure


@dataclass(frozen=True)
class Descent:
    """A run of `steps` steps at the rate `lr`, which fails if it ends with f ≥ `target` · f(x0)."""

    steps: int
    lr: float
    target: float


@dataclass(frozen=True)
class StudentT:
    """Student's t noise in each coordinate, scaled to variance 1."""

    degrees: float
    dimensions = 4

    def __str__(self) -> str:
        return f"Student-t, ν = {self.degrees:.15g}"

    @property
    def moment(self) -> float:
        return self.degrees

    def draw(
        self, descents: Sequence[Descent], step: int, runs: int, rng: np.random.Generator
    ) -> list[NDArray[np.float64]]:
        # The descents share their random draws, because drawing costs more than stepping.
        noise = rng.standard_t(self.degrees, (runs, self.dimensions))
        return [noise * math.sqrt(1 - 2 / self.degrees)] * len(descents)

    def exact(self, descent: Descent) -> float:
        return math.nan


@dataclass(frozen=True)
class LastKick:
    """The noise in Cheng and Glasgow's Theorem E.1: zero, except for a rare kick at the end."""

    moment: float
    dimensions = 1

    def __str__(self) -> str:
        return f"Theorem E.1, α = {self.moment:g}"

    def draw(
        self, descents: Sequence[Descent], step: int, runs: int, rng: np.random.Generator
    ) -> list[NDArray[np.float64]]:
        return [self._noise(descent, step, (runs, 1), rng) for descent in descents]

    def exact(self, descent: Descent) -> float:
        """Returns the exact probability of failure without clipping."""
        return 1.0 if _fails_anyway(descent) else float(_kick(descent) ** -self.moment)

    def _noise(
        self, descent: Descent, step: int, shape: tuple[int, int], rng: np.random.Generator
    ) -> NDArray[np.float64]:
        if step < descent.steps or _fails_anyway(descent):
            return np.zeros(shape)
        chance = _kick(descent) ** -self.moment
        kicks: NDArray[np.float64] = np.array([-1.0, 0, 1]) * _kick(descent)
        return rng.choice(kicks, shape, p=[chance / 2, 1 - chance, chance / 2])


def _fails_anyway(descent: Descent) -> bool:
    return (1 - descent.lr) ** descent.steps > math.sqrt(descent.target)


def _kick(descent: Descent) -> float:
    return max(1, 2 * math.sqrt(descent.target) / descent.lr)


def clippings(dimensions: int) -> dict[str, dict[str, Any]]:
    """Returns the algorithm's settings for each kind of clipping, by name."""
    return {
        "none": {},
        "coordinate-wise": {"clip_value": _THRESHOLD},
        "global": {"clip_norm": _THRESHOLD * math.sqrt(dimensions)},
    }


def count_failures(
    noise: StudentT | LastKick, descents: Sequence[Descent], runs: int, rng: np.random.Generator
) -> dict[tuple[str, Descent], int]:
    """Counts the failed runs for each clipping and descent. All clippings see the same noise."""
    start = torch.ones(runs, noise.dimensions, dtype=torch.float64)
    ways = clippings(noise.dimensions)
    ensembles = {
        (name, descent): Ensemble(FedAvg(lr=descent.lr, **clipping), start)
        for name, clipping in ways.items()
        for descent in descents
    }
    for step in range(1, max(descent.steps for descent in descents) + 1):
        running = [descent for descent in descents if descent.steps >= step]
        for descent, drawn in zip(running, noise.draw(running, step, runs, rng), strict=True):
            for name in ways:
                ensembles[name, descent].round([partial(torch.add, other=torch.from_numpy(drawn))])
    return {
        (name, descent): int((ensemble.x.square().mean(-1) >= descent.target).sum())
        for (name, descent), ensemble in ensembles.items()
    }
