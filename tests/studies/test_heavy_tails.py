import numpy as np
import pytest
from scipy import stats

from fewsync import studies
from fewsync.studies.tails import Descent, LastKick, StudentT, count_failures

RUNS = 20_000


def is_plausible(failures, probability):
    return stats.binomtest(int(failures), RUNS, probability).pvalue > 1e-3


def test_theorem_e1s_probability_is_exact():
    study = studies.heavy_tails(
        steps=(2, 10, 12), degrees=3, alpha=4, lr=0.25, target=0.09, runs=RUNS
    )
    found = study.tables["heavy-tails"].dropna(subset="exact")
    # Two steps are too few even without noise. Otherwise A = 2 · 0.3 / 0.25.
    np.testing.assert_allclose(found["exact"], [1, 2.4**-4, 2.4**-4])
    assert all(map(is_plausible, found["failures"], found["exact"]))
    assert (found["low"] <= found["probability"]).all()
    assert (found["high"] - found["low"]).between(0, 0.006).all()


def test_clipping_defeats_the_kick():
    trial = Descent(steps=40, lr=0.1, target=0.25)  # A kick of 10, where 3 moves x by only 0.3.
    counts = count_failures(LastKick(2.5), [trial], RUNS, np.random.default_rng(0))
    assert is_plausible(counts["none", trial], 10**-2.5)
    assert counts["coordinate-wise", trial] == counts["global", trial] == 0


def test_student_t_failures_are_those_of_a_plain_loop():
    trials = [Descent(3, 0.5, 0.4), Descent(6, 0.3, 0.4)]
    counts = count_failures(StudentT(3), trials, 2000, np.random.default_rng(0))
    noise = np.random.default_rng(0).standard_t(3, (6, 2000, 4)) / stats.t(3).std()
    clippings = {
        "none": lambda g: g,
        "coordinate-wise": lambda g: g.clip(-3, 3),
        "global": lambda g: g * np.minimum(1, 6 / np.linalg.norm(g, axis=1, keepdims=True)),
    }
    for (name, trial), found in counts.items():
        x = np.ones((2000, 4))
        for drawn in noise[: trial.steps]:
            x = x - trial.lr * clippings[name](x + drawn)
        assert found == ((x**2).sum(1) / 2 >= 0.4 * 2).sum()
    assert len(set(counts.values())) == 6


def test_a_rate_by_default_ends_at_a_hundredth_of_the_target():
    table = studies.heavy_tails(steps=(3, 9), degrees=3, runs=10).tables["heavy-tails"]
    assert list((1 - table["lr"]) ** (2 * table["steps"])) == pytest.approx([0.0025] * 12)
