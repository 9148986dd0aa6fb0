"""A sync between its sending and its landing, and its place in a checkpoint."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from fewsync.algorithms.interface import Algorithm
from fewsync.core.state import State, prefixed, under
from fewsync.distributed.exchange import Outcome, Shared, Status
from fewsync.distributed.moments import Moments
from fewsync.distributed.overlap import Sent


@dataclass
class Flight:
    outcome: Future[Outcome]
    sent: Sent
    memory: State | None
    """The client's, should its update count."""
    ticks: int

    def state_dict(self, shared: Shared) -> dict[str, Any]:
        """It waits for the sums, so that resuming sends nothing again."""
        outcome = self.outcome.result()
        tensors = (
            prefixed("sums", outcome.sums)
            | prefixed("residuals", outcome.residuals)
            | prefixed("means", _named(outcome.moments))
            | prefixed("moments", _named(self.sent.moments))
            | prefixed("buffers", self.sent.buffers)
            | prefixed("memory", self.memory or {})
        )
        if outcome.shared.server is not shared.server:
            tensors |= prefixed("shared", outcome.shared.tensors())
        return {
            "tensors": tensors,
            "statuses": [list(status) for status in outcome.statuses],
            "shared": [outcome.shared.server.steps, outcome.shared.steps],
            "names": outcome.names,
            "rank": outcome.rank,
            "nbytes": outcome.nbytes,
            "ticks": self.ticks,
        }

    @classmethod
    def loaded(cls, saved: dict[str, Any], algorithm: Algorithm, shared: Shared) -> "Flight":
        device: torch.device = shared.server.x.device
        tensors = {name: tensor.to(device) for name, tensor in saved["tensors"].items()}
        if healed := under("shared", tensors):
            shared = Shared.of(algorithm, healed, *saved["shared"])
        statuses = [Status._make(row) for row in saved["statuses"]]
        outcome = Outcome(shared, saved["rank"], saved["names"], statuses, under("sums", tensors))
        outcome.moments, outcome.nbytes = _slotted(under("means", tensors)), saved["nbytes"]
        outcome.residuals = under("residuals", tensors)
        future: Future[Outcome] = Future()
        future.set_result(outcome)
        sent = Sent(under("buffers", tensors), _slotted(under("moments", tensors)))
        return cls(future, sent, under("memory", tensors), saved["ticks"])


def _named(moments: Moments) -> State:
    return {f"{position}/{name}": value for (name, position), value in moments.items()}


def _slotted(named: State) -> Moments:
    return {(key.split("/", 1)[1], int(key.split("/")[0])): value for key, value in named.items()}
