"""The escape study: its settings, its figure and its summary."""

from collections.abc import Sequence
from itertools import product
from typing import Annotated, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fewsync.core.errors import InputError
from fewsync.core.figures import INK, PALETTE, new_figure
from fewsync.core.progress import tracked
from fewsync.core.seeding import generator
from fewsync.core.settings import Range, Seed
from fewsync.studies.arguments import Runs, Steps, check_size, checks_arguments
from fewsync.studies.axes import legend_below
from fewsync.studies.driver import small_tensors
from fewsync.studies.escape_time.estimates import escape_rate, fit
from fewsync.studies.escape_time.walks import METHODS, NoisyWells
from fewsync.studies.output import Study, text_table

_LAWS: dict[float, str] = {1: "1/k", 0.5: "1/√k"}
_PUBLISHED_PEARSON = 0.998
_DATA, _PILOT, _REPORTED = range(3)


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
    """Mean escape time from a minimum of the Styblinski-Tang function, against its sharpness k.

    Hou et al. predict that the logarithm of the time is linear in 1/k for FedAvg, FedAvgM and
    FedAdamom, and in 1/√k for FedAdam.

    Args:
        sharpness: The values of k, at least three.
        variance: Of the noise. The paper has 4, which leaves the expected loss one well. Under
            1.93 it keeps two, and a run goes from its deeper minimum to the top of its barrier.
        runs: For each algorithm, variance and k.
        pilot_rounds: Each algorithm gets the rate at which half of some other runs, at the largest
            k, escape in this many rounds.
        max_rounds: Runs that have not escaped by then are censored.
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
    parts = list(product(variance, enumerate(METHODS.items())))
    with small_tensors():
        for level, (index, (name, method)) in tracked(parts, "escape", progress):
            wells = NoisyWells(level, generator(seed, _DATA))
            rate = wells.rate_for(method, k.max(), pilot_rounds, generator(seed, _PILOT, index))
            draws = generator(seed, _REPORTED, index)
            times = wells.escape_times(method.at_rate(rate), k, max_rounds, draws)
            case = {"variance": level, "wells": 1 + wells.has_two_wells, "algorithm": name}
            found = [
                case | {"rate": rate, "k": value} | escape_rate(sample, max_rounds)
                for value, sample in zip(sharpness, times, strict=True)
            ]
            rows += found
            for power, law in _LAWS.items():
                claim = {"law": law, "power": power, "predicted": power == method.power}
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
    figure, panels = new_figure(rows, len(METHODS), size=(10, 0.4 + 2.6 * rows), sharey="row")
    cases = rates.groupby(["variance", "algorithm"], sort=False)
    for axes, ((variance, name), found) in zip(panels, cases, strict=True):
        power = METHODS[str(name)].power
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
        if name == next(iter(METHODS)):
            wells = "two wells" if found["wells"].iloc[0] == 2 else "one well"
            axes.set_ylabel(f"variance {variance:g}: {wells}\n−log Γ")
    legend_below(figure, 3)
    return figure
