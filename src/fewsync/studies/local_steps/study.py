"""The local-vs-minibatch study: its settings, its sweeps and its tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from statistics import median_high
from typing import Annotated, Any, Literal, get_args

import pandas as pd
from torch import Tensor

from fewsync.core.progress import tracked
from fewsync.core.seeding import generator
from fewsync.core.settings import Range, Seed
from fewsync.studies.arguments import Runs, Steps, check_size, checks_arguments
from fewsync.studies.ensemble import small_tensors
from fewsync.studies.local_steps.contest import MEASURES, Budget, Contest, Side, quantile_of
from fewsync.studies.local_steps.findings import draw_drift, draw_map, draw_sweeps, summarise
from fewsync.studies.local_steps.problems import Logistic, Rippled, Softplus
from fewsync.studies.output import Study

_Name = Literal["strongly-convex", "convex", "weakly-convex", "logistic"]

_TUNING, _REPORTED = range(2)


@checks_arguments
def local_vs_minibatch(
    *,
    problems: Sequence[_Name] = get_args(_Name),
    workers: Sequence[Annotated[int, Range(1, 10**4, "[]")]] = (1, 4, 16),
    local_steps: Sequence[Steps] = (1, 2, 4, 8, 16, 32, 64),
    rounds: Sequence[Annotated[int, Range(2, 10**6, "[]")]] = (4, 16, 64),
    noise: Sequence[Annotated[float, Range(1e-3, 1e3, "[]")]] = (0.1, 0.3, 1, 3, 10, 30),
    batch_sizes: Sequence[Annotated[int, Range(1, 512, "[]")]] = (1, 4, 16),
    beta1: Annotated[float, Range(0, 0.999, "[]")] = 0.9,
    quantile: Annotated[float, Range(0.5, 1)] = 0.95,
    runs: Runs = 100,
    seed: Seed = 0,
    progress: bool = False,
) -> Study:
    """Measures where local steps beat one large batch per round, and compares that with theory.

    M workers sample from the same distribution, and take K local steps in each of R rounds. The
    minibatch baseline averages the same M·K gradients into one step per round. M, K and R are swept
    in turn at every noise level, with the other two held at the middle of their lists. The results
    are set beside Cheng and Glasgow's bounds.

    The paper has no experiments, so this project chose the problems. The first three have 8
    dimensions, smoothness L = 1 and Gaussian noise. μ is the strong convexity, τ is the weak
    convexity, and D is the distance from the start to the minimum. SGDM is SGD with momentum.

    | problem | loss | constants | optimizer |
    |---|---|---|---|
    | `strongly-convex` | tilted softplus terms and a ridge | μ = 0.05 | SGDM |
    | `convex` | the same without the ridge | D = √8 | SGDM |
    | `weakly-convex` | Σ (7x²/2 + 9(1 − cos x))/16 | τ = 1/8 | Adam |
    | `logistic` | ridge logistic regression | μ = 0.01; L from the data | both |

    The regression uses the ten mean features of the Wisconsin breast cancer data (Wolberg, Street
    and Mangasarian). Its noise comes from sampling minibatches, and the noise's size σ is measured
    at the starting point.

    Errors are measured at an extrapolated iterate z, averaged over the workers, at each of the T
    points from which a step is taken. H is Adam's preconditioner, and v is its second moment:

        z_t = (x_t − β1·x_(t−1)) / (1 − β1)
        H = diag √(v + λ²), for the averaged v with which the round began

    | measure | definition |
    |---|---|
    | f(x̂) − f* | x̂ averages z_t with the weights (1 − lr·μ/2)^(T−t). |
    | preconditioned gradient | The mean of λ·‖∇f(z)‖² in the H⁻¹ norm. |
    | Moreau gradient | The same for min_y f(y) + ‖y − z‖²_H/(2γ), with 1/γ = L/λ. |
    | plain gradient | The mean of ‖∇f(z)‖². No theorem bounds this measure. |

    Each method's learning rate is tuned for each combination of settings, to within a factor of √2,
    on random draws other than the reported ones. SGDM is tuned for the first measure, and Adam for
    the second. λ is set to the typical size of a coordinate of the first gradient, because at
    `LocalAdam`'s default of 10⁻⁸ the Adam measure and the drift bound are uninformative. β2 and the
    clipping threshold are set as the theory requires:

        1 − β2 = K^(−3/2)·R^(−1/2)
        clip_value = max(3·max σ_j, 2·max |∇f(x0)|_j), at the highest noise

    The theory also requires K ≳ log(MKR/δ), where δ is the probability that a bound fails. The
    smallest values of K do not meet this condition.

    Args:
        problems: These name the problems to run. The default lists all four.
        workers: These are the values of M, the number of workers.
        local_steps: These are the values of K, the number of local steps in a round.
        rounds: These are the values of R, the number of rounds.
        noise: These are the values of σ, the size of the Gaussian gradient noise in every problem
            except the logistic regression.
        batch_sizes: Each batch size gives one noise level for the logistic regression.
        beta1: This is the momentum β1.
        quantile: Methods are tuned for, and compared by, this quantile of the error over runs. The
            default is high because the theorems hold with high probability.
        runs: This many runs are made for each combination of settings.
        seed: The seed determines every random draw.
        progress: If this is true, a progress bar is shown.

    Returns:
        A `Study`, with the tables "local-vs-minibatch" and "local-vs-minibatch-drift".

    Raises:
        InputError: If a setting is out of range, or the study would take hours or exhaust memory.

    Examples:
        >>> from fewsync import studies
        >>> study = studies.local_vs_minibatch(
        ...     problems="convex", workers=2, local_steps=8, rounds=2, noise=0.1, runs=10
        ... )
        >>> study.tables["local-vs-minibatch"]["method"].tolist()
        ['local', 'minibatch']

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """
    settings = {name: value for name, value in locals().items() if name != "progress"}
    middle = Budget(*map(median_high, (workers, local_steps, rounds)))
    sweeps = {"M": workers, "K": local_steps, "R": rounds}
    swept = (replace(middle, **{name: n}) for name, values in sweeps.items() for n in values)
    budgets = list(dict.fromkeys(swept))
    # Tuning holds 100 runs at a time, however few are reported.
    width = max(runs, 100) * max(len(noise), len(batch_sizes))
    gradients = sum(budget.M * budget.K * budget.R for budget in budgets)
    for factors, size, most in (
        ("", 1, 1e5),
        (" × workers × batch size (at least 16)", max(workers) * max(*batch_sizes, 16), 3e7),
        (" × local steps", max(local_steps), 1e8),
        (" × the sum of M·K·R", gradients, 1e9),
    ):
        check_size(f"runs × noise levels{factors}", width * size, most)

    errors: list[dict[str, Any]] = []
    drifts = []
    with small_tensors():
        contests = list(_contests(problems, noise, batch_sizes, beta1))
        parts = list(product(contests, budgets, get_args(Side)))
        for contest, budget, side in tracked(parts, "local-vs-minibatch", progress):
            rates = contest.tune(side, budget, quantile, generator(seed, _TUNING))
            errors += _errors(contest, side, budget, rates, runs, quantile, seed)
            if side == "local" and budget == replace(middle, K=max(local_steps)):
                drifts.append(_drift(contest, budget, rates, runs, quantile, seed))
    table, drift = pd.DataFrame(errors), pd.concat(drifts, ignore_index=True)
    name = "local-vs-minibatch"
    figures = {
        name: draw_map(table, contests, middle, quantile),
        f"{name}-sweeps": draw_sweeps(table, contests, middle, quantile),
        f"{name}-drift": draw_drift(drift, quantile),
    }
    summary = summarise(table, drift, contests, middle, quantile)
    return Study(name, settings, summary, {name: table, f"{name}-drift": drift}, figures)


def _contests(
    problems: Sequence[_Name], noise: Sequence[float], batch_sizes: Sequence[int], beta1: float
) -> Iterator[Contest]:
    gap, preconditioned, moreau, plain = MEASURES
    if "strongly-convex" in problems:
        yield Contest("strongly-convex", Softplus(0.05, noise), "SGDM", (gap,), beta1)
    if "convex" in problems:
        yield Contest("convex", Softplus(0, noise), "SGDM", (gap,), beta1)
    if "weakly-convex" in problems:
        yield Contest(
            "weakly-convex", Rippled(noise), "Adam", (preconditioned, moreau, plain), beta1
        )
    if "logistic" in problems:
        logistic = Logistic(batch_sizes)
        yield Contest("logistic", logistic, "SGDM", (gap,), beta1)
        yield Contest("logistic", logistic, "Adam", (preconditioned,), beta1)


def _errors(
    contest: Contest,
    side: Side,
    budget: Budget,
    rates: Tensor,
    runs: int,
    quantile: float,
    seed: int,
) -> Iterator[dict[str, Any]]:
    found = contest.errors(side, budget, rates, runs, generator(seed, _REPORTED), contest.measures)
    for measure, errors in zip(contest.measures, found, strict=True):
        medians, highs = quantile_of(errors, 0.5), quantile_of(errors, quantile)
        for level, sigma in enumerate(contest.problem.sigmas):
            yield {
                "problem": contest.name,
                "optimizer": contest.optimizer,
                "measure": measure,
                "method": side,
                **vars(budget),
                "sigma": sigma,
                "lr": rates[level].item(),
                "median": medians[level].item(),
                "high_quantile": highs[level].item(),
                "bound": sum(getattr(contest.bound(budget, sigma), side).values()),
            }


def _drift(
    contest: Contest, budget: Budget, rates: Tensor, runs: int, quantile: float, seed: int
) -> pd.DataFrame:
    budget = replace(budget, M=max(budget.M, 2))
    distances = contest.drift(budget, rates, runs, generator(seed, _REPORTED))
    medians, highs = quantile_of(distances, 0.5), quantile_of(distances, quantile)
    return pd.DataFrame(
        {
            "problem": contest.name,
            "optimizer": contest.optimizer,
            **vars(budget),
            "sigma": sigma,
            "step": step + 1,
            "median": medians[step, level].item(),
            "high_quantile": highs[step, level].item(),
            "predicted": (rates[level].item() * sigma / contest.lam) ** 2 * budget.K,
        }
        for level, sigma in enumerate(contest.problem.sigmas)
        for step in range(budget.K)
    )
