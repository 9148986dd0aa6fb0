"""One client at a time, for models whose arithmetic is too heavy to gain from a stack."""

from collections.abc import Sequence

from torch import Tensor

from fewsync.simulation.engines.factored import FactoredEngine, LinearCall


class TunedEngine(FactoredEngine):
    _bound: Tensor | None = None

    def _forward(self, at: Tensor) -> tuple[Tensor, Sequence[Tensor], Sequence[LinearCall]]:
        if at is not self._bound:
            self.replica.bind(at)
            self._aliases = [p.detach().requires_grad_() for p in self.replica.parameters]
            self._bound = at
        loss = self._single_loss()
        calls, self._calls = self._calls, []
        return loss, self.replica.parameters, calls
