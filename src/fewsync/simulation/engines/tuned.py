"""One client at a time, for models whose arithmetic is too heavy to gain from a stack."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fewsync.simulation.engines.factored import FactoredEngine


class TunedEngine(FactoredEngine):
    _bound: Tensor | None = None

    def _forward(self, at: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        parameters = self.replica.parameters
        if at is not self._bound:
            self.replica.bind(at)
            self._aliases = {p: parameters[p].detach().requires_grad_() for p in self._factored}
            self._bound = at
        return self._single_loss(), parameters

    def _linear(self, layer: nn.Linear, position: int, input: Tensor) -> Tensor:
        if position not in self._factored:
            return F.linear(input, layer.weight, layer.bias)
        return self._noted(position, input, F.linear(input, self._aliases[position], layer.bias))
