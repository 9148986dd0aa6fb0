import numpy as np
import pytest

import fewsync
from fewsync import studies
from fewsync.studies.displacement import predicted


@pytest.fixture(scope="module")
def table():
    study = studies.saddle(curvatures=(0.1, 1), lr=0.002, batch_size=4, rounds=50, warmup=40)
    return study.tables["saddle"]


def test_fedavg_moves_as_its_exact_variance_says(table):
    found = table[table["algorithm"] == "FedAvg"]
    H, T = found["eigenvalue"], found["rounds"]
    growth = (1 - 0.002 * H) ** 2
    exact = 0.002**2 * H.abs() / 4 * (growth**T - 1) / (growth - 1)
    assert len(found) == 12
    assert ((found["measured"] - exact).abs() < 3.5 * found["standard_error"]).all()
    np.testing.assert_allclose(found["standard_error"], exact * np.sqrt(2 / 2000), rtol=0.2)
    np.testing.assert_allclose(found["predicted"], exact, rtol=0.11)


def test_momentum_is_stationary_after_the_warmup(table):
    first = table[(table["algorithm"] == "FedAvgM") & (table["rounds"] == 1)]
    stationary = 0.002**2 * first["eigenvalue"].abs() / 4 / (1 - 0.9**2)
    np.testing.assert_allclose(first["measured"], stationary, rtol=0.12)


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        # By hand, with a = 0.25, T = 2 and [1 − e^(−1)]² = 0.399576.
        (fewsync.FedAvg(lr=0.5, server_lr=2), [0.5, 1.5]),
        (fewsync.FedAvgM(lr=0.5, server_lr=2, momentum=0.5), [2.399576, 7.198728]),
        (fewsync.FedAdam(lr=0.5, server_lr=2, beta1=0.5), [2.799152, 2.799152]),
        (fewsync.FedAdamom(lr=0.5, server_lr=2), [1, 2]),
    ],
)
def test_the_formulas_are_as_printed(algorithm, expected):
    np.testing.assert_allclose(predicted(algorithm, np.array([-1.0, 3]), 4, 2), expected, rtol=1e-6)
