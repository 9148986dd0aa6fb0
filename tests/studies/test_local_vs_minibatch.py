import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize

from fewsync.studies.local_steps.contest import (
    MEASURES,
    Budget,
    Contest,
    MoreauGradient,
    quantile_of,
)
from fewsync.studies.local_steps.findings import summarise
from fewsync.studies.local_steps.problems import Logistic, Rippled, Softplus

GAP, PRECONDITIONED, MOREAU, PLAIN = MEASURES


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.fixture(scope="module", params=["strongly convex", "convex", "weakly convex", "logistic"])
def problem(request):
    if request.param == "logistic":
        return Logistic((1, 4))
    if request.param == "weakly convex":
        return Rippled((0.5, 2))
    return Softplus(0.05 if request.param == "strongly convex" else 0, (0.5, 2))


def test_the_constants_are_true_and_tight(problem):
    points = [torch.full_like(problem.start, at).double() for at in (-30, 0, math.log(3), math.pi)]
    hessians = [torch.autograd.functional.hessian(problem.gap, at) for at in points]
    curvatures = torch.linalg.eigvalsh(torch.stack(hessians))
    assert curvatures.max().item() == pytest.approx(problem.L, rel=1e-5)
    assert curvatures.min().item() == pytest.approx(problem.mu - problem.tau, abs=1e-4)

    start = problem.start.double().numpy()
    best = minimize(lambda x: problem.gap(torch.from_numpy(x)).item(), start, tol=1e-7)
    assert best.fun == pytest.approx(0, abs=1e-8)
    assert np.linalg.norm(best.x - start) == pytest.approx(problem.distance, rel=1e-3)


def test_gradients_are_unbiased_and_as_noisy_as_stated(problem):
    x = problem.start + torch.from_numpy(rng().normal(size=(3, len(problem.start)))).float()
    problem.gap(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(problem.gradient(x.detach()), x.grad)

    stack = problem.start.expand(2, 2, 1, 4000, -1)
    noise = problem.batch(2, 4000, rng())(stack) - problem.gradient(stack)
    assert noise.mean((0, 2, 3)).abs().max() < 0.03
    sizes = noise.square().sum(-1).mean((0, 2, 3)).sqrt()
    assert sizes.tolist() == pytest.approx(problem.sigmas, rel=0.03)
    assert abs((noise[0] * noise[1]).mean()) < 0.01


def test_the_moreau_gradient_comes_from_the_proximal_point():
    problem, lam = Rippled((1,)), 0.4
    z, H = torch.linspace(-3, 2, 8), torch.linspace(lam, 2, 8)
    meter = MoreauGradient(problem, torch.ones(1), lam)
    meter.add(z, H)

    z, H, gamma = z.double().numpy(), H.double().numpy(), lam / problem.L

    def penalised(y):
        return problem.gap(torch.from_numpy(y)).item() + (H * (y - z) ** 2).sum() / (2 * gamma)

    nearest = minimize(penalised, z).x
    expected = lam * ((H * (z - nearest) / gamma) ** 2 / H).sum()
    assert meter.value().item() == pytest.approx(expected, rel=1e-3)


def plain_path(contest, side, budget, lr):
    """The papers' recursions for one run: each z_t, each H, and each step's two-worker distance."""
    problem, draws, beta1 = contest.problem, rng(), contest.beta1
    beta2 = 1 - budget.K**-1.5 * budget.R**-0.5 if contest.optimizer == "Adam" else 1
    rho, lam = contest.algorithm(side, budget).clip_value, contest.lam
    x = problem.start.expand(budget.M, 1, 1, 1, -1)
    u = v = torch.zeros_like(x)
    means, preconditioners, distances = [problem.start] * 2, [], []
    for _ in range(budget.R):
        H = (v[0].flatten() + lam**2).sqrt()
        batches = [problem.batch(budget.M, 1, draws) for _ in range(budget.K)]
        for batch in batches if side == "local" else [None]:
            g = batch(x) if batch else torch.stack([each(x) for each in batches]).mean((0, 1))
            g = g.clamp(-rho, rho)
            u, v = beta1 * u + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
            x = x - lr * u / (v + lam**2).sqrt()
            means.append(x.mean(0).flatten())
            preconditioners.append(H)
            distances.append(torch.pdist(x.flatten(1)).square().mean())
        x, u, v = (value.mean(0).expand_as(value) for value in (x, u, v))
    means = torch.stack(means)
    z = (means[1:-1] - beta1 * means[:-2]) / (1 - beta1)
    return z, torch.stack(preconditioners), torch.stack(distances)


@pytest.mark.parametrize("side", ["local", "minibatch"])
def test_the_measures_are_the_papers(side):
    budget, rates = Budget(M=3, K=4, R=5), torch.tensor([[0.5]])

    sgdm = Contest("", Softplus(0.2, (2,)), "SGDM", (GAP,), 0.8)
    z, _, _ = plain_path(sgdm, side, budget, 0.5)
    weights = (1 - 0.5 * 0.2 / 2) ** torch.arange(len(z), 0, -1)
    (found,) = sgdm.errors(side, budget, rates, 1, rng(), [GAP])
    expected = sgdm.problem.gap(weights @ z / weights.sum())
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)

    adam = Contest("", Rippled((2,)), "Adam", (PRECONDITIONED,), 0.8)
    z, H, _ = plain_path(adam, side, budget, 0.5)
    squares = adam.problem.gradient(z) ** 2
    expected = [(adam.lam * squares / H).sum(1).mean(), squares.sum(1).mean()]
    found = adam.errors(side, budget, rates, 1, rng(), [PRECONDITIONED, PLAIN])
    assert [error.item() for error in found] == pytest.approx(
        torch.stack(expected).tolist(), rel=1e-4
    )


def test_drift_is_the_distance_between_two_workers():
    adam, budget = Contest("", Rippled((2,)), "Adam", (PLAIN,), 0.8), Budget(M=3, K=4, R=5)
    _, _, distances = plain_path(adam, "local", budget, 0.5)
    found = adam.drift(budget, torch.tensor([[0.5]]), 1, rng())
    torch.testing.assert_close(found.flatten(), distances.view(5, 4).mean(0), rtol=1e-4, atol=0)


@pytest.mark.parametrize("side", ["local", "minibatch"])
def test_a_tuned_rate_is_nearly_the_best_on_other_draws(side):
    contest, budget = Contest("", Softplus(0, (0.3, 10)), "SGDM", (GAP,), 0.9), Budget(2, 4, 8)
    tuned = contest.tune(side, budget, 0.9, rng(1))
    rates = torch.cat([tuned, torch.logspace(-3, 2, 30).expand(2, -1)], dim=1)
    errors = quantile_of(contest.errors(side, budget, rates, 200, rng(2), [GAP])[0], 0.9)
    assert tuned[0] > tuned[1]
    assert (errors[:, 0] < 1.4 * errors.amin(1)).all()


def test_the_predicted_boundary_is_where_the_bounds_cross():
    adam, budget = Contest("", Rippled((1,)), "Adam", (PLAIN,), 0.9), Budget(M=4, K=16, R=16)
    bound = adam.bound(budget, adam.break_even(budget))
    assert sum(bound.local.values()) == pytest.approx(sum(bound.minibatch.values()), rel=1e-3)
    assert adam.break_even(Budget(M=4, K=1, R=16)) < 1e-8


def test_a_diverged_run_counts_as_the_worst():
    errors = torch.tensor([[1.0, 2, 3, math.nan], [4, 3, 2, 1]])
    assert quantile_of(errors, 0.5).tolist() == [2, 2]
    assert quantile_of(errors, 0.95).tolist() == [math.inf, 4]


def test_wins_are_counted_on_each_side_of_the_predicted_boundary():
    contest, middle = Contest("convex", Softplus(0, (1,)), "SGDM", (GAP,), 0.9), Budget(2, 2, 8)
    case = {"problem": "convex", "optimizer": "SGDM", "measure": GAP, "R": 8, "sigma": 1.0}
    # M, K, and the local error and bound where the baseline's are 1. The last is off the map.
    cells = [(2, 1, 1.1, 2), (2, 2, 3, 2), (2, 4, 0.5, 0.5), (2, 8, 0.1, 0.5), (4, 2, 0.1, 0.5)]
    table = pd.DataFrame(
        case | {"M": M, "K": K, "method": method, "high_quantile": error, "bound": bound}
        for M, K, *local in cells
        for method, (error, bound) in {"local": local, "minibatch": (1, 1)}.items()
    )
    drift = pd.DataFrame({"high_quantile": [1, 6], "predicted": [4, 8]})
    summary = summarise(table, drift, [contest], middle, 0.95)
    assert summary.splitlines()[1].split()[-2:] == ["2/0/0", "0/1/1"]
    assert "reached 0.75 times" in summary
