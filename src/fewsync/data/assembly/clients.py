"""Natural clients: whose each example is, and a sample of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.assembly.targets import numbered
from fewsync.data.splits import Owners, Splits

Mask = NDArray[np.bool_]

# Not the run's seed: runs that are compared must have the same clients.
_SEED = 0


class Clients(NamedTuple):
    names: Sequence[str]
    of_row: NDArray[np.integer]


class Sample(NamedTuple):
    """The kept clients, and which training and test examples are theirs."""

    owners: Owners
    train: Mask
    test: Mask
    note: str


def clients_from(ids: NDArray[Any]) -> Clients:
    return Clients(*numbered(ids, "client ids"))


def sample(owners: Owners, max_clients: int | None) -> Sample:
    """At most `max_clients` of the clients that train, and that share of those that only test.

    Those that train come first in the new names. A larger sample includes every smaller one.
    """
    trains, tests = (np.bincount(rows, minlength=len(owners.names)) > 0 for rows in owners[1:])
    order = np.random.default_rng(_SEED).permutation(len(owners.names))
    training, testing = order[trains[order]], order[(tests & ~trains)[order]]
    available = len(training)
    training = training[:max_clients]
    testing = testing[: -(-len(testing) * len(training) // available)]

    kept = np.concatenate([np.sort(training), np.sort(testing)])
    renumbered = np.full(len(owners.names), -1, np.int64)
    renumbered[kept] = np.arange(len(kept))
    train, test = renumbered[owners.train], renumbered[owners.test]
    if not (test >= 0).any():
        raise InputError(f"No test examples are left with max_clients={max_clients}: raise it.")
    note = f"Natural clients: {len(training):,}"
    note += f", sampled from {available:,}" if len(training) < available else ""
    note += f", and {len(testing):,} more with only test examples." if len(testing) else "."
    names = tuple(owners.names[index] for index in kept)
    return Sample(Owners(names, train[train >= 0], test[test >= 0]), train >= 0, test >= 0, note)


def thinned(splits: Splits, max_clients: int | None) -> Splits:
    """`splits` with the examples of a sample of its clients."""
    if max_clients is None or splits.owners is None:
        return splits
    owners, *masks, note = sample(splits.owners, max_clients)
    train, test = map(torch.from_numpy, masks)
    return replace(
        splits,
        train=(splits.train[0][train], splits.train[1][train]),
        test=(splits.test[0][test], splits.test[1][test]),
        owners=owners,
        notes=(*splits.notes, note),
    )
