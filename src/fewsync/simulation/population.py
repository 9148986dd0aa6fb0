"""All the clients of a run."""

import logging
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from fewsync.adapters.batch import CPU
from fewsync.adapters.examples import Examples, Reader
from fewsync.adapters.labels import Classification
from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.robust.attacks import LabelFlip
from fewsync.simulation.attack import with_flipped_labels
from fewsync.simulation.loads import Loads, Role, watched
from fewsync.simulation.options import Options

logger = logging.getLogger("fewsync")

_NOBODY = "There is no client with any examples, or under drop_last, with a whole batch."


def load_client(clients: Sequence[Any], index: int, read: Reader, seed: int) -> Examples:
    """Reads one client, and seeds the global generators first so that every load is the same."""
    seed_globals(derive(seed, Purpose.LOADING, index), CPU)
    return read(clients[index], f"client {index}", is_lazy=True)


class Census(ABC):
    """How many clients there are, and how many examples each has. A server knows no more."""

    def __init__(self, count: int, options: Options) -> None:
        self.count, self._options = count, options
        self.ids: Sequence[int] = range(count)
        """For each client's number, its index in the user's sequence."""

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def size(self, client: int) -> int:
        """Returns the number of examples of the client with this number."""

    def number_of(self, index: int) -> int | None:
        """Returns the number of the client at `index`, or None if it was left out as empty."""
        client = bisect_left(self.ids, index)
        return client if client < len(self.ids) and self.ids[client] == index else None

    @cached_property
    def total_weight(self) -> int:
        if self._options.counts_equally:
            return len(self)
        return sum(map(self.size, range(len(self))))


class Population(Census):
    """The clients, numbered from 0.

    A list or a tuple is read and checked at once. Its empty clients get no number, so that they
    cannot affect the run. A client's number may therefore differ from its index in the user's
    sequence. Any other sequence is lazy: a client is loaded each time that it trains.
    """

    def __init__(
        self, clients: Sequence[Any], options: Options, read: Reader, loads: Loads | None = None
    ) -> None:
        if not (hasattr(clients, "__len__") and hasattr(clients, "__getitem__")):
            raise InputError(f"clients must be a sequence, not {type(clients).__name__}.")
        if isinstance(clients, dict):
            raise InputError("clients must be a sequence; pass list(clients.values()).")
        options.check_client_count(len(clients))
        super().__init__(len(clients), options)
        self._clients, self._read, self._loads = clients, read, loads
        self.classification: Classification | None = None
        """How the loss uses class labels. A lazy client's labels are checked against this."""
        self.loaded: list[Examples] | None = None
        if isinstance(clients, list | tuple):
            everyone = [read(data, f"client {i}") for i, data in enumerate(clients)]
            self.ids = [i for i, examples in enumerate(everyone) if examples.size]
            self.loaded = [watched(loads, everyone[i], Role.CLIENT, i) for i in self.ids]
            if self.ids and (small := [each.name for each in everyone if each.is_left_out]):
                logger.warning(
                    "fewsync: drop_last leaves out %s%s, for want of a whole batch.",
                    small[0],
                    f" and {len(small) - 1} more" if len(small) > 1 else "",
                )
        attack = options.attack
        self._flips = frozenset(attack.clients if isinstance(attack, LabelFlip) else ())
        self._flipped: dict[int, Examples] = {}
        if not self.ids:
            raise InputError(_NOBODY)

    def size(self, client: int) -> int:
        return self[client].size

    def __getitem__(self, client: int) -> Examples:
        if self.loaded is not None:
            return self.loaded[client]
        examples = self.load(client)
        if self._loads is not None:
            examples = self._loads.watched(examples, Role.CLIENT, client)
        if examples.size and self.classification is not None:
            examples.check_labels(self.classification)
        return examples

    def load(self, index: int) -> Examples:
        """Reads the client at `index` in the user's sequence, without using a cached copy."""
        return load_client(self._clients, index, self._read, self._options.seed)

    def in_training(self, client: int) -> Examples:
        """Returns a client's training examples, with flipped labels if it is an attacker."""
        examples = self[client]
        if self.ids[client] not in self._flips or not examples.size:
            return examples
        assert self.classification is not None
        if self.loaded is None:
            return with_flipped_labels(examples, self.classification)
        if client not in self._flipped:
            self._flipped[client] = with_flipped_labels(examples, self.classification)
        return self._flipped[client]

    def steps(self, client: int, examples: Examples) -> int:
        """Returns the number of local steps that a client takes in a round on its `examples`."""
        return self._options.steps(examples, self.ids[client])

    @cached_property
    def first_clients(self) -> dict[int, Examples]:
        """The clients to check before training, by number.

        These are all the clients, or the first four non-empty ones if they are lazy.
        """
        everyone = enumerate(map(self.__getitem__, range(len(self))))
        filled = ((client, each) for client, each in everyone if each.size)
        if found := dict(islice(filled, 4 if self.loaded is None else None)):
            return found
        raise InputError(_NOBODY)

    @cached_property
    def inspected(self) -> dict[Examples, int]:
        """The `first_clients`, each with its number of local steps in a round."""
        return {each: self.steps(client, each) for client, each in self.first_clients.items()}
