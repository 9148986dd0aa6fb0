"""A stack of clients at once, each with its own weights, through `torch.vmap`.

A small model's step is nearly all overhead, and a stack pays that once for all its clients.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fewsync.core.state import State
from fewsync.simulation.engines.factored import FactoredEngine, LinearCall
from fewsync.simulation.engines.randomness import Randomness
from fewsync.simulation.engines.stacked_loss import stacked_loss
from fewsync.simulation.replica import Replica


class BatchedEngine(FactoredEngine):
    stacks = True

    def __init__(self, replica: Replica, randomness: Randomness) -> None:
        super().__init__(replica, randomness)
        self._slots = [replica.slots(parameter) for parameter in replica.parameters]
        self._buffers: State = {}
        self._bound: Tensor | None = None
        self._leaves: list[Tensor] = []
        self._positions: list[int] = []

    def begin(self, buffers: Mapping[str, Tensor], workers: int) -> None:
        start = self.replica.initial_buffers | dict(buffers)
        self._buffers = {name: torch.stack([buffer] * workers) for name, buffer in start.items()}

    def buffers(self) -> State:
        return self._buffers

    def _forward(self, at: Tensor) -> tuple[Tensor, Sequence[Tensor], Sequence[LinearCall]]:
        replica, workers = self.replica, at.shape[0]
        if at is not self._bound:
            views = self._views_of("weights", at)
            self._leaves = [view.detach().requires_grad_() for view in views * 2]
            self._bound = at
        inputs, targets = self._step.batch.pair()
        buffers = [buffer[:workers] for buffer in self._buffers.values()]
        rows = torch.arange(workers, device=at.device)
        # "same" lets `DropoutMasks` draw the whole stack's masks as one ordinary tensor.
        draws = "same" if self._randomness is Randomness.DROPOUT else "error"
        each_client = torch.vmap(self._one_client, randomness=draws)
        with replica.precision():
            outputs, *factors = each_client(self._leaves, buffers, rows, inputs)
            losses = stacked_loss(replica.loss, outputs, replica.widen(targets), self._step.counts)
        calls = list(map(LinearCall, self._positions, factors[::2], factors[1::2]))
        return losses, self._leaves[: len(self._slots)], calls

    def _one_client(
        self, leaves: list[Tensor], buffers: list[Tensor], row: Tensor, inputs: Any
    ) -> tuple[Any, ...]:
        # `torch.func.functional_call` would do this too, but it is slower, and it corrupts a module
        # that appears twice.
        for slots, leaf in zip(self._slots, leaves, strict=False):
            for table, name in slots:
                table[name] = leaf
        self._aliases = leaves[len(self._slots) :]
        self.replica.set_buffers(dict(zip(self._buffers, buffers, strict=True)))
        with self._randomness.of(self._step, self.replica.device, row):
            outputs = self.replica(inputs)
        for given, now in zip(buffers, self.replica.buffers().values(), strict=True):
            if now is not given:
                given.copy_(now.detach())
        calls, self._calls = self._calls, []
        self._positions = [call.position for call in calls]
        return outputs, *(factor for call in calls for factor in (call.inputs, call.outputs))
