"""Chooses test rows, validation rows and a sample of the clients.

Which of a client's rows are held out depends only on that client's name and rows. Adding or
removing another client therefore does not affect them, and differential privacy relies on this.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, derive, scramble
from fewsync.data.encoder import Characters
from fewsync.data.partition import rows_by_owner
from fewsync.data.raw import Labels, RawData
from fewsync.data.spellings import MAYBE_EMPTY, clean_name, label_key
from fewsync.data.splits import Indices, Mask, Owners, Splits

# This is fixed, and is not the run's seed, so that compared runs are tested on the same rows.
SEED = 0
_MIN_ROWS_A_CLASS = 4


class Holdout:
    """Chooses the rows to hold out from natural clients.

    `migration.rows` has the versions that runs from earlier releases used.
    """

    reads_classes = True
    """Whether the examples' classes may decide which rows are held out."""

    def test_rows(self, raw: RawData, share: float, classes: NDArray[Any] | None) -> Mask:
        """Returns a mask of the test rows, which `held_out` chooses from each client separately.

        The choice of `held_out` depends on little but the number of rows. Clients who each wrote
        the digits 0 to 9 would all hold out the same two digits. So small clients that share a file
        use a random draw that is seeded by their names instead.
        """
        assert raw.clients is not None
        names, owners = raw.clients.names, raw.clients.codes
        is_test = _drawn_by_name(names, owners, share, SEED)
        unstratified = cache(lambda size: held_out(size, share))
        for rows in rows_by_owner(owners):
            if len(rows) < (2 if raw.clients_are_files else 2 * _MIN_ROWS_A_CLASS):
                continue
            own = 1 if classes is None else len(np.unique(classes[rows]))
            if len(rows) < own * _MIN_ROWS_A_CLASS and not raw.clients_are_files:
                continue
            if classes is None or raw.is_table or own == len(rows):
                is_test[rows] = unstratified(len(rows))
            else:
                is_test[rows] = held_out(len(rows), share, classes[rows])
        return is_test

    def validation_rows(self, owners: Owners, share: float, seed: int) -> Indices:
        """Returns the indices of the training examples to hold out for validation."""
        salt = derive(seed, Purpose.VALIDATION)
        return np.flatnonzero(_drawn_by_name(owners.names, owners.train, share, salt))

    def passages(self, splits: Splits) -> list[Indices]:
        """Returns the training rows of each text whose windows start one character apart."""
        if splits.encoder is None or not isinstance(splits.encoder.inputs, Characters):
            return []
        windows = splits.train[0]
        texts = rows_by_owner(splits.owners.train) if splits.owners else [np.arange(len(windows))]
        starts = ((rows, windows[rows[:10]]) for rows in texts if len(rows) > 1)
        return [rows for rows, first in starts if first[:-1, 1:].equal(first[1:, :-1])]

    def client_order(self, names: Sequence[str]) -> Indices:
        """Returns the order in which `max_clients` takes the clients."""
        return np.argsort(_hashes(names), kind="stable")

    def renumbered(self, clients: Labels) -> Labels:
        """Returns the clients in an order that depends on their names alone, not on the format."""
        names = in_client_order(clients.names)
        index_of = {name: at for at, name in enumerate(names)}
        codes = np.array([index_of[name] for name in clients.names])[clients.codes]
        return Labels(tuple(names), codes, clients.remark)


def in_client_order(names: Iterable[str]) -> list[str]:
    """Returns the names in the order in which a simulation numbers its natural clients.

    Whole numbers are in numeric order. Other names are in the order of a table's categories, which
    ignores the case of words.
    """

    def as_category(name: str) -> tuple[bool, str]:
        key = label_key(clean_name(name))
        return key.lower() in MAYBE_EMPTY, key

    listed = sorted(names)
    if all(re.fullmatch(r"-?(0|[1-9]\d{0,99})(\.0)?", name) for name in listed):
        return sorted(listed, key=lambda name: int(name.removesuffix(".0")))
    return sorted(listed, key=as_category)


class BlindHoldout(Holdout):
    """Ignores the classes, so that no example's class decides whether another example trains."""

    reads_classes = False


def held_out(
    size: int, test_share: float, groups: NDArray[np.generic] | None = None
) -> NDArray[np.bool_]:
    """Returns a mask that selects `test_share` of the rows for testing, and at least one row.

    `groups` may give a sortable value for each row, such as its class. Each group then contributes
    that share to within one row, and keeps at least one row for training.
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
    rng = np.random.default_rng(SEED)
    shuffled = rng.permutation(size)
    by_group = shuffled[np.argsort(group_of[shuffled], kind="stable")]
    place_in_group = np.arange(size) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    mask = np.empty(size, np.bool_)
    mask[by_group] = place_in_group < np.repeat(_quotas(sizes, test_share, rng), sizes)
    return mask


def sample_clients(
    clients: Labels, order: Indices, train: Indices, test: Indices, most: int | None
) -> tuple[Owners, Indices, Indices]:
    """Samples the clients, and returns their `Owners`, training rows and test rows.

    The sample has up to `most` clients with training rows, and the same share of the clients that
    have only test rows. The training clients come first among the names. A larger sample includes
    every smaller one.
    """
    count = len(clients.names)
    trains, tests = (np.bincount(clients.codes[r], minlength=count) > 0 for r in (train, test))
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


def _hashes(names: Sequence[str]) -> NDArray[np.uint64]:
    # How a name is spelt can depend on the other names: "7.0" is read as 7 among numbers.
    texts = (name.casefold().removesuffix(".0").encode(errors="surrogatepass") for name in names)
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<u8")


def _drawn_by_name(names: Sequence[str], owners: Indices, share: float, salt: int) -> Mask:
    """Returns a mask of `share` of each client's rows, drawn with the client's name as the seed.

    Each client's count is rounded up or down at random, and never covers all of its rows.
    """
    keys = scramble(_hashes(names) ^ np.uint64(salt))
    sizes = np.bincount(owners, minlength=len(names))
    quotas = np.minimum((sizes * share + keys / 2.0**64).astype(np.int64), sizes - 1)
    rows = np.argsort(owners, kind="stable")
    owner = owners[rows]
    place = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[owner]
    shuffled = rows[np.lexsort((scramble(keys[owner] + place.astype(np.uint64)), owner))]
    mask = np.empty(len(rows), np.bool_)
    mask[shuffled] = place < quotas[owner]
    return mask


def _quotas(sizes: NDArray[np.int64], share: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """Returns the number of test rows to take from each group.

    The counts are rounded by largest remainder, since many small groups would each round to zero.
    """
    exact = sizes * share
    quotas = np.minimum(exact.astype(np.int64), sizes - 1)
    owed = max(1, round(exact.sum())) - quotas.sum()
    with_room = rng.permutation(np.flatnonzero(quotas < sizes - 1))
    neediest = with_room[np.argsort((quotas - exact)[with_room], kind="stable")]
    quotas[neediest[:owed]] += 1
    return quotas
