"""The plain engine: one client at a time, through the user's module and `backward`."""

from torch import Tensor

from fewsync.simulation.engines.engine import Engine


class LoopEngine(Engine):
    def _write_gradient(self, at: Tensor, out: Tensor) -> Tensor:
        replica = self.replica
        replica.bind(at)
        for parameter, view in zip(replica.parameters, replica.layout.views(out), strict=True):
            parameter.grad = view
        out.zero_()
        loss = self._single_loss()
        if loss.requires_grad:  # A branch may bypass every trainable parameter.
            loss.backward()
        return loss
