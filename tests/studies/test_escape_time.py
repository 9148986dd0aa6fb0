import math

import numpy as np
import pandas as pd
import pytest
import torch

from fewsync import studies
from fewsync.studies.escape_time import CONTENDERS, NoisyWells, escape_rate, fit


def rng(seed=0):
    return np.random.default_rng(seed)


def h(u):
    return (u**4 - 16 * u**2 + 5 * u).sum(-1) / 2


@pytest.fixture(scope="module")
def wells():
    return NoisyWells(4, rng())


def test_the_gradient_is_that_of_the_batch_loss(wells):
    examples = torch.from_numpy(rng().integers(50_000, size=(3, 10)))
    root_k = torch.tensor([[1.0], [1.3], [2.0]])
    x = torch.linspace(-2, 1, 30).view(3, 10).requires_grad_()
    h((root_k * x)[:, None] - wells.z[examples]).mean(1).sum().backward()
    found = wells.batch(examples, root_k)(x.detach())
    torch.testing.assert_close(found, x.grad, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", CONTENDERS)
def test_sharpness_only_rescales_the_rate(wells, name):
    method = CONTENDERS[name]
    rate, factor = {"FedAdam": (2**-5, 2), "FedAvgM": (2**-13, 4)}.get(name, (2**-10, 4))
    sharp = wells.escape_times(method.at_rate(rate), np.full(20, 4.0), 300, rng())
    fast = wells.escape_times(method.at_rate(rate * factor), np.ones(20), 300, rng())
    assert 4**method.power == factor
    assert len(set(sharp)) > 3
    np.testing.assert_array_equal(sharp, fast)


@pytest.mark.parametrize(("variance", "minima"), [(0.1, 2), (1.5, 2), (2.3, 1), (4, 1)])
def test_the_wells_are_those_of_the_data(variance, minima):
    wells = NoisyWells(variance, rng())
    u = np.linspace(-4, 4, 161)
    loss = np.array([h(float(at) - wells.z[:5000].double()).mean() for at in u])
    turns = np.diff(np.sign(np.diff(loss)))
    assert (turns > 0).sum() == minima == 1 + wells.has_two_wells
    expected = (u[loss.argmin()], u[1:-1][turns < 0].item()) if minima == 2 else (-2.9035, 0.1567)
    assert (wells.start, wells.exit) == pytest.approx(expected, abs=0.06)


def test_the_estimator_is_the_papers_when_nothing_is_censored():
    times = np.arange(1.0, 101)
    found = escape_rate(times, 100)
    assert found["gamma"] == pytest.approx(98 / 5050)
    assert found["gamma_low"] == pytest.approx(98 / 5050 * 0.804)
    assert found["gamma_high"] == pytest.approx(98 / 5050 * 1.196)


def test_the_interval_covers_the_rate_when_half_of_the_runs_are_censored():
    times = rng().exponential(100, (1000, 100))
    times[times > 70] = math.inf
    found = pd.DataFrame(escape_rate(sample, 70) for sample in times)
    assert found["gamma"].mean() == pytest.approx(0.01, rel=0.05)
    assert 0.9 < ((found["gamma_low"] < 0.01) & (found["gamma_high"] > 0.01)).mean() < 0.98


def test_a_fit_leaves_out_what_has_no_estimate():
    k = np.array([1, 2, 4, 8.0])
    rates = pd.DataFrame({"k": k, "gamma": np.exp(-3 - 5 / np.sqrt(k))})
    rates.loc[0, "gamma"] = escape_rate(np.array([5, math.inf, math.inf]), 10)["gamma"]
    assert fit(rates, 0.5) == pytest.approx({"slope": 5, "intercept": 3, "pearson": 1})
    assert fit(rates, 1)["pearson"] < 0.999
    assert math.isnan(fit(rates[:3], 1)["pearson"])


def test_the_pilot_finds_a_rate_at_which_other_runs_escape_on_time(wells):
    method = CONTENDERS["FedAdam"]
    rate = wells.rate_for(method, 3, 50, rng(1))
    times = wells.escape_times(method.at_rate(rate), np.full(100, 3.0), 200, rng(2))
    assert 35 < np.median(times) < 70


def test_a_study_in_which_nothing_escapes_says_so():
    study = studies.escape(sharpness=(1, 2, 3), variance=4, runs=10, pilot_rounds=30, max_rounds=1)
    assert (study.tables["escape"]["censored"] == 10).all()
    assert study.tables["escape-fits"]["pearson"].isna().all()
    assert "nan" not in study.summary
