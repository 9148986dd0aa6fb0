"""A client's side of a round: the only caller of an algorithm's `start`, `step` and `finish`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Self

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Forward, Gradient, Round, Worker, adds_to_loss
from fewsync.core.buffers import buffer_changes
from fewsync.core.state import State, prefixed
from fewsync.rounds.aggregate import Update
from fewsync.rounds.server import Broadcast


class Client:
    """Runs one round of an algorithm for one client ``[D]``, or a stack of clients ``[C, D]``."""

    def __init__(self, algorithm: Algorithm, broadcast: Broadcast, worker: Worker) -> None:
        self.algorithm, self.broadcast, self.worker = algorithm, broadcast, worker

    @classmethod
    def start(
        cls, algorithm: Algorithm, broadcast: Broadcast, y: Tensor, memory: State, round: Round
    ) -> Self:
        """Starts a client's round, with its local model stored in `y`. It may change `memory`."""
        worker = algorithm.start(y, broadcast.x, dict(broadcast.received), memory, round)
        client = cls(algorithm, broadcast, worker)
        client._keep_in(y)
        return client

    def step(self, gradient: Gradient) -> None:
        y = self.worker.y
        if adds_to_loss(self.algorithm):
            gradient.add_to_loss(partial(self.algorithm.added_loss, self.worker))
        self.algorithm.step(self.worker, gradient)
        self._keep_in(y)

    def finish(self, buffers: Mapping[str, Tensor]) -> Update:
        """Returns the client's update, given its final `buffers`. This may overwrite its model.

        If the server uses the update, the caller should keep `worker.memory` for the next round.
        """
        changes = buffer_changes(buffers, self.broadcast.buffers)
        return prefixed("upload", self.algorithm.finish(self.worker)) | prefixed("buffer", changes)

    def _keep_in(self, y: Tensor) -> None:
        """Copies the local model back into `y` if a hook has rebound `worker.y`.

        The module computes with `y`, and would not see the new tensor.
        """
        if self.worker.y is not y:
            self.worker.y = y.copy_(self.worker.y)


class FunctionGradient(Gradient):
    """A gradient that is given as a plain function."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    def __call__(self, at: Tensor) -> Tensor:
        return self._function(at)


class StandInGradient(FunctionGradient):
    def add_to_loss(self, term: Callable[[Forward], Tensor]) -> None:
        """Does nothing, since a dummy gradient already stands for the whole loss."""


def stand_in_update(algorithm: Algorithm, broadcast: Broadcast, round: Round, g: float) -> Update:
    """Returns the update after one step on a dummy gradient whose coordinates all equal `g`."""
    x = broadcast.x
    client = Client.start(
        algorithm, broadcast, torch.empty_like(x), algorithm.init_memory(x), round
    )
    client.step(StandInGradient(lambda at: torch.full_like(at, g)))
    return client.finish(broadcast.buffers)


def blank_update(algorithm: Algorithm, broadcast: Broadcast, round: Round) -> Update:
    """Returns zeros in the shape of this round's update, for a process with nothing to add."""
    update = stand_in_update(algorithm, broadcast, round, 0.0)
    return {name: torch.zeros_like(value) for name, value in update.items()}
