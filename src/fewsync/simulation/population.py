"""All the clients of a run."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.simulation.examples import CPU, Examples, as_examples
from fewsync.simulation.options import Options


class Population:
    """The clients, numbered from 0.

    A list or tuple is read and checked at once, and its empty clients get no number, so that they
    change nothing. Any other sequence is lazy: a client is loaded each time that it trains.
    """

    def __init__(self, clients: Sequence[Any], options: Options, device: torch.device) -> None:
        if not (hasattr(clients, "__len__") and hasattr(clients, "__getitem__")):
            raise InputError(f"clients must be a sequence, not {type(clients).__name__}.")
        if isinstance(clients, dict):
            raise InputError("clients must be a sequence; pass list(clients.values()).")
        self._clients, self._options, self._device = clients, options, device
        self.loaded: list[Examples] | None = None
        self.ids: Sequence[int] = range(len(clients))
        """For each client's number, its index in the user's sequence."""
        if isinstance(clients, list | tuple):
            everyone = [as_examples(data, f"client {i}", device) for i, data in enumerate(clients)]
            self.ids = [i for i, examples in enumerate(everyone) if examples.size]
            self.loaded = [everyone[i] for i in self.ids]
        self.given = len(clients)
        if not self.ids:
            raise InputError("There is no client with any examples.")

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, client: int) -> Examples:
        if self.loaded is not None:
            return self.loaded[client]
        seed_globals(derive(self._options.seed, Purpose.LOADING, client), CPU)
        return as_examples(self._clients[client], f"client {client}", self._device)

    @cached_property
    def total_weight(self) -> int:
        if self._options.weighting == "uniform":
            return len(self)
        return sum(self[client].size for client in range(len(self)))

    def inspectable(self) -> dict[int, Examples]:
        """The clients to check before training, by the user's index: all, or a few lazy ones."""
        if self.loaded is not None:
            return dict(zip(self.ids, self.loaded, strict=True))
        found = {}
        for client in range(len(self)):
            if (examples := self[client]).size:
                found[client] = examples
            if len(found) == 4:
                break
        if not found:
            raise InputError("There is no client with any examples.")
        return found
