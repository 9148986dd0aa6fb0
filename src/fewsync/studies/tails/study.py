"""The heavy-tails study: its settings, its figure and its summary."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Annotated, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import binomtest

from fewsync.core.figures import INK, PALETTE, new_figure
from fewsync.core.progress import tracked
from fewsync.core.seeding import generator
from fewsync.core.settings import Range, Seed
from fewsync.studies.arguments import Runs, Steps, check_size, checks_arguments
from fewsync.studies.axes import legend_below, log_x_axis
from fewsync.studies.driver import small_tensors
from fewsync.studies.output import Study, text_table
from fewsync.studies.tails.failures import LastKick, StudentT, Trial, count_failures

_Moment = Annotated[float, Range(2, 100, "(]")]

_BLOCK = 10_000  # Runs at a time, so that memory does not grow with their number.
_DELTAS = (0.01, 0.001, 0.0001)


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
    """How often SGD fails on a quadratic: unclipped, clipped by coordinate and clipped by norm.

    Cheng and Glasgow predict that the steps needed to fail with a probability under δ grow like
    δ^(−1/α) without clipping, and like log(1/δ) with it.

    Args:
        steps: The lengths of run to try.
        degrees: The degrees of freedom of the Student-t noise. Lower moments than this are finite.
        alpha: The moment that is bounded in the example of the paper's Theorem E.1.
        target: A run fails if it ends with at least this share of its starting loss.
        lr: By default, each length gets the rate at which a run without noise ends at a hundredth
            of the target.
        runs: For each noise, clipping and length.
    """
    settings = {name: value for name, value in locals().items() if name != "progress"}
    noises: list[StudentT | LastKick] = [*map(StudentT, degrees), LastKick(alpha)]
    work = max(runs, 1000) * sum(steps) * len(noises)  # Fewer runs are no quicker.
    check_size("runs (at least 1,000) × the sum of steps × kinds of noise", work, 5e10)

    trials = [Trial(T, lr or 1 - (target / 100) ** (0.5 / T), target) for T in steps]
    failures: dict[StudentT | LastKick, Counter[tuple[str, Trial]]] = {n: Counter() for n in noises}
    parts = list(product(noises, range(0, runs, _BLOCK)))
    with small_tensors():
        for noise, first in tracked(parts, "heavy-tails", progress):
            size = min(_BLOCK, runs - first)
            failures[noise].update(count_failures(noise, trials, size, generator(seed, first)))
    table = pd.DataFrame(
        {"noise": str(noise), "moment": noise.moment, "clipping": clipping}
        | {"steps": trial.steps, "lr": trial.lr, "runs": runs, "failures": count}
        | _probability(count, runs)
        | {"exact": noise.exact(trial) if clipping == "none" else math.nan}
        for noise, counts in failures.items()
        for (clipping, trial), count in counts.items()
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
