import numpy as np
import pytest
import torch
from torch import nn

import fewsync
from fewsync.studies.ensemble import Ensemble
from tests.support import flat

RUNS, WORKERS, STEPS, ROUNDS = 3, 2, 3, 4
NAMES = ["fedadamom", "local-adam", "minibatch-adam"]


def regressions():
    """A problem for each run and worker. The runs differ in scale, so that mixing them shows."""
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(WORKERS, RUNS, 5, 4, generator=random, dtype=torch.float64)
    targets = torch.randn(WORKERS, RUNS, 5, 1, generator=random, dtype=torch.float64)
    return inputs, targets * torch.tensor([0.1, 1, 10]).view(-1, 1, 1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("extra", [{}, {"clip_norm": 1.0, "weight_decay": 0.1}])
def test_each_run_is_what_the_simulator_gives_alone(name, extra):
    inputs, targets = regressions()
    model = nn.Linear(4, 1, bias=False).double()
    nn.init.constant_(model.weight, 0.3)
    rates = torch.tensor([[0.01], [0.03], [0.05]], dtype=torch.float64)

    def gradient(y):
        return (inputs.mT @ (inputs @ y[..., None] - targets))[..., 0] * 2 / 5

    start = flat(model).expand(RUNS, -1)
    ensemble = Ensemble(fewsync.algorithm(name, **extra), start, WORKERS, rates)
    for _ in range(ROUNDS):
        ensemble.round([gradient] * STEPS)

    for run in range(RUNS):
        alone = fewsync.simulate(
            model,
            list(zip(inputs[:, run], targets[:, run], strict=True)),
            fewsync.algorithm(name, lr=rates[run].item(), **extra),
            rounds=ROUNDS,
            local_steps=STEPS,
            batch_size=5,
            loss=nn.functional.mse_loss,
            engine="loop",
            workers=1,
        )
        torch.testing.assert_close(ensemble.x[run], flat(alone.model), rtol=1e-10, atol=1e-12)


def test_fedadamom_follows_its_recursion_while_runs_leave():
    noise = np.random.default_rng(0).normal(size=(6, RUNS, 4)) * np.array([[0.1], [1], [10]])
    ensemble = Ensemble(fewsync.FedAdamom(lr=0.1), torch.ones(RUNS, 4, dtype=torch.float64))
    rows = [0, 1, 2]
    for number, drawn in enumerate(noise):
        if number == 3:
            rows = [0, 2]
            ensemble.keep(torch.tensor([True, False, True]))
        ensemble.round([torch.from_numpy(drawn[rows]).add])

    for found, run in zip(ensemble.x, rows, strict=True):
        x, m, v = np.ones(4), 0, 0
        for drawn in noise[:, run]:
            change = -0.1 * (x + drawn)
            v = 0.05 * v + 0.95 * change**2
            b = np.clip(1 - v / v.mean(), 0, 0.999)
            m = b * m + (1 - b) * change
            x = x + m
        np.testing.assert_allclose(found, x, rtol=1e-12)
