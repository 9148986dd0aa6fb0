"""A stack of clients at once, each with its own weights, under `torch.vmap`.

A small model's step is nearly all overhead, and a stack pays that once for all its clients.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fewsync.core.state import State
from fewsync.simulation.engines.factored import FactoredEngine
from fewsync.simulation.engines.randomness import Randomness
from fewsync.simulation.engines.stack_axis import StackAxis, stack_axis
from fewsync.simulation.engines.stacked_loss import stacked_loss
from fewsync.simulation.replica import Replica


def stacked_linear(inputs: Tensor, transposed: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return torch.bmm(inputs, transposed)
    return torch.baddbmm(bias, inputs, transposed)


class BatchedEngine(FactoredEngine):
    stacks = True

    def __init__(self, replica: Replica, randomness: Randomness) -> None:
        super().__init__(replica, randomness)
        self._slots = [replica.slots(parameter) for parameter in replica.parameters]
        self._buffers: State = {}
        self._bound: Tensor | None = None
        self._leaves: list[Tensor] = []
        self._axis: StackAxis

    def begin(self, buffers: Mapping[str, Tensor], workers: int) -> None:
        start = self.replica.initial_buffers | dict(buffers)
        self._buffers = {name: torch.stack([buffer] * workers) for name, buffer in start.items()}

    def buffers(self) -> State:
        return self._buffers

    def _forward(self, at: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        replica, step, workers = self.replica, self._step, at.shape[0]
        if at is not self._bound:
            self._leaves = [
                view.detach().requires_grad_() for view in self._views_of("weights", at)
            ]
            self._aliases = {
                p: self._leaves[p].mT.detach().requires_grad_() for p in self._factored
            }
            self._bound = at
        inputs, targets = step.batch.pair()
        drops = self._randomness is Randomness.DROPOUT
        with replica.precision():
            with stack_axis(workers, allow_draws=drops) as self._axis:
                hide, expose = self._axis.hide, self._axis.expose
                # `torch.func.functional_call` is slower, and corrupts a module that appears twice.
                for slots, leaf in zip(self._slots, map(hide, self._leaves), strict=True):
                    for table, name in slots:
                        table[name] = leaf
                given = {name: hide(buffer[:workers]) for name, buffer in self._buffers.items()}
                replica.set_buffers(given)
                with self._randomness.of(step, replica.device, hide):
                    outputs = replica(pytree.tree_map(hide, inputs))
                for name, buffer in replica.buffers().items():
                    if buffer is not given[name]:
                        given[name].copy_(buffer.detach())
                outputs = pytree.tree_map_only(Tensor, expose, outputs)
            losses = stacked_loss(replica.loss, outputs, replica.widen(targets), step.counts)
        return losses, self._leaves

    def _linear(self, layer: nn.Linear, position: int, input: Tensor) -> Tensor:
        # One product on the whole stack, where `vmap` would make a dozen operations of it.
        stacked = self._axis.expose(input)
        inputs = (
            stacked if stacked.dim() == 3 else stacked.reshape(len(stacked), -1, layer.in_features)
        )
        bias = None if layer.bias is None else self._axis.expose(layer.bias).unsqueeze(1)
        if position in self._factored:
            outputs = self._noted(position, inputs, self._product(position, inputs, bias))
        else:
            outputs = stacked_linear(inputs, self._leaves[position].mT, bias)
        return self._axis.hide(
            outputs if inputs is stacked else outputs.view(*stacked.shape[:-1], -1)
        )

    def _product(self, position: int, inputs: Tensor, bias: Tensor | None) -> Tensor:
        return stacked_linear(inputs, self._aliases[position], bias)
