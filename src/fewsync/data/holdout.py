"""Choosing the test rows of data that comes without a test set."""

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError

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
