"""Measures how fast noise carries a run away from a saddle point, along each Hessian direction."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fewsync.algorithms.interface import Algorithm
from fewsync.algorithms.server_optimizers import FedAdam, FedAdamom, FedAvg, FedAvgM
from fewsync.core.errors import InputError
from fewsync.core.progress import tracked
from fewsync.core.seeding import generator
from fewsync.core.settings import Range, Seed
from fewsync.reports.figures import INK, PALETTE, new_figure
from fewsync.studies.arguments import Runs, Steps, check_size, checks_arguments
from fewsync.studies.ensemble import Ensemble, normal, small_tensors
from fewsync.studies.output import Study, legend_below, text_table

Array = NDArray[np.float64]


@checks_arguments
def saddle(
    *,
    curvatures: Sequence[Annotated[float, Range(1e-9, 1e9, "[]")]] = (1e-3, 3e-3, 0.01, 0.03, 0.1),
    lr: Annotated[float, Range(1e-15, 1e9, "[]")] = 1e-5,
    batch_size: Annotated[int, Range(1, 10**9, "[]")] = 10,
    rounds: Steps = 1000,
    warmup: Annotated[int, Range(0, 10**6, "[]")] = 500,
    runs: Runs = 2000,
    seed: Seed = 0,
    progress: bool = False,
) -> Study:
    """Measures how far runs move from a saddle point, and compares that with Hou et al.'s formulas.

    The loss is a quadratic saddle whose Hessian H has the eigenvalues Hᵢ. The gradient noise has
    the covariance |H|/B, where B is the batch size. With the server's learning rate η and the
    momentum β, the formulas predict this mean squared displacement along direction i after T
    rounds:

        a = η²·lr²/B,   c = (1 − exp(−(1−β)·T))²

        FedAvg      a·|Hᵢ|·T
        FedAvgM     a·|Hᵢ|·(c / (2·(1−β)³) + T / (1−β)²)
        FedAdamom   a·(mean|H| + |Hᵢ|·T)
        FedAdam     η²·lr·c / (2·(1−β)) + η²·lr²·T

    The formulas are continuous-time approximations, and need |H|·η·lr·T ≪ 1. This project
    interprets the paper's Σ|H|/n as mean|H|. FedAdamom is run twice, with β2 = 0.99 and 0.05.
    FedAdam is also run twice, with ε far below and far above the size of the workers' update D.

    Args:
        curvatures: For each value h, the Hessian has the eigenvalues h and −h.
        lr: The workers train at this learning rate.
        batch_size: Each round uses this many examples, B, which sets the size of the noise.
        rounds: A run lasts this many rounds. The displacement is measured after a hundredth of
            them, after a tenth, and at the end.
        warmup: Each run is first held at the saddle for this many rounds, because the formulas
            assume that the server's state is stationary.
        runs: Each algorithm is run this many times. With 2,000 runs, the standard error of a
            measurement is about 3%.
        seed: The seed determines every random draw.
        progress: If this is true, a progress bar is shown.

    Returns:
        A `Study`, with the table "saddle".

    Raises:
        InputError: If a setting is out of range, or the study would take hours or exhaust memory.

    Examples:
        >>> from fewsync import studies
        >>> table = studies.saddle(rounds=10, warmup=0, runs=200).tables["saddle"]
        >>> plain = table[table["algorithm"] == "FedAvg"]
        >>> print(f"{(plain['measured'] / plain['predicted']).mean():.0f}")
        1

    References:
        Hou et al., *FedAdamom: Adaptive Momentum for Improved Generalization in Federated
        Optimization*, CVPR 2026.
    """
    settings = {name: value for name, value in locals().items() if name != "progress"}
    if len(curvatures) < 2:
        raise InputError("curvatures needs at least two different values.")
    if (reach := max(curvatures) * lr * rounds) > 1:
        raise InputError(f"The formulas need |H|·lr·rounds well under 1, and here it is {reach:g}.")
    size = runs * len(curvatures)
    check_size("runs × curvatures", size, 5e6)
    check_size("runs × curvatures × (rounds + warmup)", size * (rounds + warmup), 1e10)

    hessian = np.concatenate([np.negative(curvatures[::-1]), curvatures])
    moments = sorted({math.ceil(rounds / part) for part in (100, 10, 1)})
    # FedAdam's step size is its server rate, so that rate is set to FedAvg's largest step.
    smallest, largest = (lr * math.sqrt(pick(curvatures) / batch_size) for pick in (min, max))
    algorithms: dict[str, Algorithm] = {
        "FedAvg": FedAvg(lr=lr),
        "FedAdamom, β2 = 0.99": FedAdamom(lr=lr, beta2=0.99),
        "FedAdam, ε ≪ |D|": FedAdam(lr=lr, server_lr=largest, eps=smallest / 1000),
        "FedAvgM": FedAvgM(lr=lr),
        "FedAdamom, β2 = 0.05": FedAdamom(lr=lr, beta2=0.05),
        "FedAdam, ε ≫ |D|": FedAdam(lr=lr, server_lr=largest, eps=largest * 1000),
    }
    parts = []
    with small_tensors():
        for name, algorithm in tracked(list(algorithms.items()), "saddle", progress):
            draws = generator(seed)
            squares = _squares(algorithm, hessian, batch_size, runs, warmup, moments, draws)
            for moment, square in zip(moments, squares, strict=True):
                columns = {
                    "algorithm": name,
                    "rounds": moment,
                    "eigenvalue": hessian,
                    "measured": square.mean(0),
                    "standard_error": square.std(0, ddof=1) / math.sqrt(runs),
                    "predicted": predicted(algorithm, hessian, batch_size, moment),
                }
                parts.append(pd.DataFrame(columns))
    table = pd.concat(parts, ignore_index=True)
    summary = (
        f"{_summary(table)}\n\nAt round {rounds}. The largest |H|·lr·rounds is {reach:.2g}.\n"
        "FedAdam's formula is as printed, with a factor lr that its step lacks when ε ≪ |D|."
    )
    return Study("saddle", settings, summary, {"saddle": table}, {"saddle": _draw(table)})


def predicted(algorithm: Algorithm, hessian: Array, batch_size: int, T: int) -> Array:
    """Returns the mean squared displacement after `T` rounds, by the paper's printed formula."""
    assert isinstance(algorithm, FedAvg | FedAvgM | FedAdam | FedAdamom)
    size: Array = np.abs(hessian)
    eta, lr = algorithm.server_lr, algorithm.lr
    a = (eta * lr) ** 2 / batch_size
    if isinstance(algorithm, FedAvgM):
        drag = 1 - algorithm.momentum
        return a * size * (math.expm1(-drag * T) ** 2 / (2 * drag**3) + T / drag**2)
    if isinstance(algorithm, FedAdam):
        drag = 1 - algorithm.beta1
        early = eta**2 * lr * math.expm1(-drag * T) ** 2 / (2 * drag)
        return np.full_like(size, early + (eta * lr) ** 2 * T)
    return a * (size * T + (float(size.mean()) if isinstance(algorithm, FedAdamom) else 0))


def _squares(
    algorithm: Algorithm,
    hessian: Array,
    batch_size: int,
    runs: int,
    warmup: int,
    moments: Sequence[int],
    rng: np.random.Generator,
) -> list[Array]:
    """Returns each run's squared coordinates after each of the rounds listed in `moments`."""
    # Repeated for each run, since torch is slow to broadcast along so short an axis.
    curvature = torch.from_numpy(hessian).repeat(runs, 1)
    deviation = (curvature.abs() / batch_size).sqrt()
    ensemble, squares = Ensemble(algorithm, torch.zeros_like(curvature)), []
    for number in range(1 - warmup, moments[-1] + 1):
        noise = normal(rng, *curvature.shape) * deviation
        ensemble.round([partial(torch.addcmul, noise, curvature)])
        if number <= 0:
            ensemble.x.zero_()
        if number in moments:
            squares.append(ensemble.x.square().numpy())
    return squares


def _summary(table: pd.DataFrame) -> str:
    rows = []
    last = table[table["rounds"] == table["rounds"].max()]
    for name, found in last.groupby("algorithm", sort=False):
        ratio, size = found["measured"] / found["predicted"], np.log(found["eigenvalue"].abs())
        row = {"algorithm": name, "measured / formula": f"{ratio.min():.3g} to {ratio.max():.3g}"}
        for heading, column in (("power of |H|", "measured"), ("formula's power", "predicted")):
            row[heading] = f"{np.polyfit(size, np.log(found[column]), 1)[0]:z.2f}"
        rows.append(row)
    return text_table(pd.DataFrame(rows).sort_values("algorithm"))


def _draw(table: pd.DataFrame) -> Figure:
    figure, panels = new_figure(2, 3, size=(9, 6), sharex=True)
    for axes, (name, found) in zip(panels, table.groupby("algorithm", sort=False), strict=True):
        for index, (rounds, at) in enumerate(found.groupby("rounds")):
            color, dashes = PALETTE[index], ("-", "-", "--")[index]  # FedAdam's last two overlap.
            down, up = at[at["eigenvalue"] < 0], at[at["eigenvalue"] > 0]
            marks: dict[str, Any] = {"color": color, "linestyle": "none", "markersize": 6}
            label = f"formula, T = {rounds}"
            axes.loglog(up["eigenvalue"], up["predicted"], dashes, color=color, label=label)
            axes.loglog(up["eigenvalue"], up["measured"], marker="o", fillstyle="none", **marks)
            axes.loglog(-down["eigenvalue"], down["measured"], marker="+", **marks)
        axes.minorticks_off()
        axes.set_title(str(name), fontsize=10)
    panels[-1].plot([], [], "o", color=INK, fillstyle="none", label="measured, H > 0")
    panels[-1].plot([], [], "+", color=INK, label="measured, H < 0")
    for axes in panels[::3]:
        axes.set_ylabel("mean squared displacement")
    for axes in panels[3:]:
        axes.set_xlabel("|H|")
    legend_below(figure, 5)
    return figure
