"""The Dirichlet split by class, against a plain loop that follows NIID-Bench's description."""

import numpy as np
import pytest
from scipy import stats

from fewsync.core.errors import InputError
from fewsync.data import dirichlet_by_class

LABELS = np.repeat(np.arange(5), [200, 100, 150, 50, 100])


def plain_counts(clients, alpha, rng):
    while True:
        counts = np.zeros((5, clients), int)
        for label, examples in enumerate(np.bincount(LABELS)):
            shares = rng.dirichlet([alpha] * clients) * (counts.sum(0) < len(LABELS) / clients)
            cuts = (np.cumsum(shares / shares.sum()) * examples).astype(int)[:-1]
            counts[label] = [len(part) for part in np.split(np.arange(examples), cuts)]
        if counts.sum(0).min() >= 10:
            return counts


def test_sizes_and_mixes_have_the_distribution_of_the_plain_loop():
    rng, splits = (
        np.random.default_rng(0),
        (dirichlet_by_class(LABELS, 6, 0.5, s) for s in range(300)),
    )
    ours = np.array([[np.bincount(LABELS[p], minlength=5) for p in parts] for parts in splits])
    theirs = np.array([plain_counts(6, 0.5, rng).T for _ in range(300)])
    for statistic in (
        lambda counts: counts.sum(2).max(1),
        lambda counts: counts.sum(2).min(1),
        lambda counts: counts[:, 0, 4],
        lambda counts: (counts.max(2) / counts.sum(2)).mean(1),
    ):
        assert stats.ks_2samp(statistic(ours), statistic(theirs), method="asymp").pvalue > 0.01


@pytest.mark.parametrize(("alpha", "min_size"), [(1e-9, 0), (0.3, 10), (1e6, 50)])
def test_every_example_is_used_once_and_the_seed_decides(alpha, min_size):
    labels = np.random.default_rng(0).permutation(LABELS)
    parts, again = (dirichlet_by_class(labels, 8, alpha, 3, min_size=min_size) for _ in range(2))
    assert len(parts) == 8
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    assert min(map(len, parts)) >= min_size
    assert all(map(np.array_equal, parts, again))


@pytest.mark.parametrize(("clients", "alpha"), [(100, 1.0), (20, 1e-6)])
def test_a_split_that_cannot_be_drawn_is_refused(clients, alpha):
    with pytest.raises(InputError, match="fewer clients, a larger α"):
        dirichlet_by_class(LABELS, clients, alpha)
