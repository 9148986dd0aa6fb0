"""A stack of clients that take plain SGD steps, without a copy of the large weights for each.

After a few steps on small batches, a client's weight is the server's plus a matrix of low rank::

    W = W0 + Δᵀ·X        X: the layer's inputs so far;  Δ: −lr times its outputs' gradients
    x·Wᵀ = x·W0ᵀ + (x·Xᵀ)·Δ

The first term reads one matrix, which stays in the cache, and the second is small. So a step does
not read and write every client's weights, which is what bounds the batched engine. They are
formed once, when the round ends or the rank has grown too large to pay.
"""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor

from fewsync.simulation.engines.batched import BatchedEngine, stacked_linear
from fewsync.simulation.engines.factored import LinearCall, add_product
from fewsync.simulation.engines.randomness import Randomness
from fewsync.simulation.replica import Replica


def rank_limit(weight: Tensor) -> int:
    """Past this many examples, the correction costs more than a client's own weight would."""
    outputs, inputs = weight.shape[-2:]
    return 6 * outputs * inputs // (5 * (outputs + inputs))


class _Updates:
    """The steps that one layer's weights have yet to take."""

    def __init__(self, weights: Tensor) -> None:
        workers, outputs, inputs = weights.shape
        self.weights = weights
        self.shared = weights[0].T.contiguous().expand(workers, -1, -1).requires_grad_()
        self.limit = rank_limit(weights)
        self.inputs = weights.new_empty(workers, self.limit, inputs)
        self.deltas = weights.new_empty(workers, self.limit, outputs)
        self.ranks = [0] * workers

    def product(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        workers, rank = inputs.shape[0], self.ranks[0]
        outputs = stacked_linear(inputs, self.shared[:workers], bias)
        if not rank:
            return outputs
        overlaps = torch.bmm(inputs, self.inputs[:workers, :rank].mT)
        return torch.baddbmm(outputs, overlaps, self.deltas[:workers, :rank])

    def append(self, inputs: Tensor, deltas: Tensor, scale: float) -> None:
        workers, rows = deltas.shape[:2]
        new = slice(self.ranks[0], self.ranks[0] + rows)
        self.inputs[:workers, new] = inputs
        torch.mul(deltas.to(self.deltas.dtype), scale, out=self.deltas[:workers, new])
        self.ranks[:workers] = [new.stop] * workers

    def apply(self) -> None:
        start = 0
        for rank, run in groupby(self.ranks):
            rows = slice(start, start := start + len(list(run)))
            if rank:
                add_product(self.weights[rows], self.deltas[rows, :rank], self.inputs[rows, :rank])


class DeferredEngine(BatchedEngine):
    """For algorithms that look at the local model only once its steps are over."""

    def __init__(self, replica: Replica, randomness: Randomness) -> None:
        super().__init__(replica, randomness)
        self._pending: dict[int, _Updates] = {}
        self._fresh = False
        # Anything else that read these weights would find them out of date. Without them it fails,
        # and the trial then chooses the ordinary batched engine.
        for position in self._factored:
            while self._slots[position]:
                table, name = self._slots[position].pop()
                table[name] = None

    def begin(self, buffers: Mapping[str, Tensor], workers: int) -> None:
        super().begin(buffers, workers)
        self._pending, self._fresh = {}, True

    def settle(self) -> None:
        while self._pending:
            self._pending.popitem()[1].apply()

    def _descend(self, y: Tensor, lr: float, weight_decay: float) -> None:
        if self._fresh and not weight_decay:  # Every row of `y` is still the server's model.
            views, width = self._views_of("weights", y), max(self._step.counts)
            worthwhile = (p for p in self._factored if rank_limit(views[p]) >= 2 * width)
            self._pending = {position: _Updates(views[position]) for position in worthwhile}
        self._fresh = False
        super()._descend(y, lr, weight_decay)

    def _product(self, position: int, inputs: Tensor, bias: Tensor | None) -> Tensor:
        if (updates := self._pending.get(position)) is None:
            return super()._product(position, inputs, bias)
        return updates.product(inputs, bias)

    def _update(
        self, target: Tensor, call: LinearCall, delta: Tensor, keep: float, scale: float
    ) -> None:
        if (updates := self._pending.get(call.position)) is not None:
            if updates.ranks[0] + delta.shape[1] <= updates.limit:
                updates.append(call.inputs, delta, scale)
                return
            self._pending.pop(call.position).apply()
        super()._update(target, call, delta, keep, scale)
