"""Choosing test rows and a sample of the clients, alike for every run."""

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.raw import Indices, Labels
from fewsync.data.splits import Owners

# Not the run's seed: runs that are compared must be judged on the same rows.
_SEED = 0


def held_out(
    size: int, test_share: float, groups: NDArray[np.generic] | None = None
) -> NDArray[np.bool_]:
    """A mask of the test rows: `test_share` of them, and never none.

    With `groups`, a sortable value a row, each group gives that share to within one row, and
    keeps at least one row for training.
    """
    check_share(test_share)
    if size < 2:
        raise InputError(f"Holding out a test set needs at least 2 examples, not {size}.")
    if groups is None:
        groups = np.zeros(size, np.int8)
    if groups.shape != (size,):
        raise InputError(f"Expected a group for each of {size:,} rows, not shape {groups.shape}.")
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == size:
        raise InputError(
            f"Each of the {size:,} examples is alone in its class or client, "
            "so none can be held out for testing."
        )
    rng = np.random.default_rng(_SEED)
    shuffled = rng.permutation(size)
    by_group = shuffled[np.argsort(group_of[shuffled], kind="stable")]
    place_in_group = np.arange(size) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    mask = np.empty(size, np.bool_)
    mask[by_group] = place_in_group < np.repeat(_quotas(sizes, test_share, rng), sizes)
    return mask


def sample_clients(
    clients: Labels, train: Indices, test: Indices, most: int | None
) -> tuple[Owners, Indices, Indices]:
    """At `most` so many of the clients that train, and that share of those that only test.

    Also gives their training and test rows. Those that train come first among the names. A larger
    sample includes every smaller one.
    """
    count = len(clients.names)
    trains, tests = (np.bincount(clients.codes[r], minlength=count) > 0 for r in (train, test))
    order = np.random.default_rng(_SEED).permutation(count)
    training, testing = order[trains[order]][:most], order[(tests & ~trains)[order]]
    testing = testing[: -(-len(testing) * len(training) // trains.sum())]

    kept = np.concatenate([np.sort(training), np.sort(testing)])
    renumbered = np.full(count, -1, np.int64)
    renumbered[kept] = np.arange(len(kept))
    owner = renumbered[clients.codes]
    train, test = train[owner[train] >= 0], test[owner[test] >= 0]
    if not len(test):
        raise InputError(f"No test examples are left with max_clients={most}: raise it.")
    return Owners(tuple(clients.names[at] for at in kept), owner[train], owner[test]), train, test


def check_share(test_share: float) -> None:
    if not 0 < test_share < 1:
        raise InputError(f"test_share must be above 0 and below 1, not {test_share!r}.")


def _quotas(sizes: NDArray[np.int64], share: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """Rounded by largest remainder, since many small groups would each round to nothing."""
    exact = sizes * share
    quotas = np.minimum(exact.astype(np.int64), sizes - 1)
    owed = max(1, round(exact.sum())) - quotas.sum()
    with_room = rng.permutation(np.flatnonzero(quotas < sizes - 1))
    neediest = with_room[np.argsort((quotas - exact)[with_room], kind="stable")]
    quotas[neediest[:owed]] += 1
    return quotas
