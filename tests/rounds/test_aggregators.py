"""The aggregators, against Flower's functions, SciPy and what robustness means."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from fewsync import InputError, robust

RULES = [robust.Median(), robust.TrimmedMean(0.3), robust.Krum(3, 2), robust.GeometricMedian()]


def updates(count, size, seed=0, dtype=torch.float64):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(seed), dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("count", "size"), [(1, 3), (2, 3), (7, 5), (100, 4000)])
def test_the_median_and_the_trimmed_mean(count, size, dtype):
    rows = updates(count, size, dtype=dtype)
    before = rows.clone()
    np.testing.assert_allclose(robust.Median()(rows), np.median(rows, axis=0), atol=1e-6)
    np.testing.assert_allclose(robust.TrimmedMean()(rows), stats.trim_mean(rows, 0.2), atol=1e-6)
    assert rows.equal(before)


@pytest.mark.parametrize("keep", [1, 3])
def test_krum_is_flowers(keep):
    flower = pytest.importorskip("flwr.server.strategy.aggregate")
    rows = updates(11, 6) + 1e4  # Far from the origin, distances cancel.
    expected = flower.aggregate_krum([([row.numpy()], 1) for row in rows], 3, keep * (keep > 1))
    np.testing.assert_allclose(robust.Krum(3, keep)(rows), expected[0], rtol=1e-12)


@pytest.mark.parametrize(("count", "size"), [(3, 2), (9, 4), (20, 30)])
def test_the_geometric_median_has_the_least_summed_distance(count, size):
    rows = updates(count, size, seed=3)
    least = optimize.minimize(
        lambda at: np.linalg.norm(rows.numpy() - at, axis=1).sum(), rows.mean(0), tol=1e-12
    )
    np.testing.assert_allclose(robust.GeometricMedian()(rows), least.x, atol=1e-4)


def test_the_geometric_median_of_a_majority_is_its_point():
    rows = torch.cat([torch.ones(3, 4), updates(2, 4).float()])
    assert robust.GeometricMedian()(rows).tolist() == [1.0] * 4


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(RULES), st.integers(0, 99), st.floats(-1e17, 1e17))
def test_three_wild_updates_of_eleven_move_no_rule_far(rule, seed, wild):
    rows = updates(11, 5, seed, torch.float32)
    rows[:3] = wild
    assert rule(rows).abs().max() < 5


def test_buckets_are_means_of_a_shuffle():
    seen = []

    class Noting(robust.RobustRule):
        def combine(self, updates):
            seen.append(updates)
            return updates[0]

    for seed in (0, 0, 1):
        Noting(bucket=2)(torch.eye(7), seed)
    assert seen[0].count_nonzero(1).tolist() == [2, 2, 2, 1]
    assert seen[0].count_nonzero(0).tolist() == [1] * 7
    assert seen[0].sum(1).tolist() == [1.0] * 4
    assert seen[0].equal(seen[1])
    assert not seen[0].equal(seen[2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: robust.TrimmedMean(0.5),
        lambda: robust.Krum(-1),
        lambda: robust.Median(bucket=0),
        lambda: robust.SignFlip(3),
        lambda: robust.Mimic([-1]),
        lambda: robust.Krum(2)(torch.ones(4, 1)),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(InputError):
        make()
