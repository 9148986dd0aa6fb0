"""Local AdamW that sends only its largest changes (Sarfi et al., arXiv 2508.15706)."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from fewsync.algorithms.interface import Packing, Worker, overrides
from fewsync.algorithms.local_optimizers import AdamWSteps
from fewsync.algorithms.sparse import CHUNK, Sparse
from fewsync.core.settings import Fraction, Range
from fewsync.core.slabs import slab_length
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class SparseLoCo(AdamWSteps):
    """Runs AdamW on workers that send only their largest changes, quantised (Sarfi et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y takes a step of torch.optim.AdamW on g
        each round   e = β·e + (y − where it started)
                     s = quantise(the largest of each 4,096 values of e)
                     e −= s
                     x += η·mean(s)

    Each worker keeps AdamW's moments, and the error e, which is the change that it has not yet
    sent. Each coordinate is averaged over all workers, whether or not they sent that coordinate.
    The paper's chunks are 64×64 tiles of each matrix, whereas here they are consecutive values of
    the flat vector.

    `LocalOptimizer` and Flower send s in packed form, and a simulation's `bytes_up` counts the same
    bytes. By default a chunk of float32 takes 144 bytes instead of 16,384: 104 for its 128 indices
    (6.5 bits each, against an entropy of 6.4), 32 for the values, and 8 for the two magnitudes.
    Buffers are sent uncompressed, and so is the model that a Flower server sends to its nodes.
    Packed messages cannot be summed on the way, so each rank receives every other rank's message.
    The saving in traffic over an all-reduce therefore shrinks by the factor 2/ranks.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate. The server has no momentum.
        beta1: AdamW's β1 is the decay of the running mean of g.
        beta2: AdamW's β2 is the decay of the running mean of g².
        eps: AdamW's ε keeps the denominator away from zero.
        density: This fraction of each chunk's values is sent. The count is rounded up, also in a
            shorter last chunk.
        error_decay: β is the share of the error that a worker carries into the next round.
        bits: Each kept value is sent in this many bits. With 2, a chunk's kept values are split
            into two groups at their mean magnitude, and each value becomes its sign times the mean
            magnitude of its group. With 1, all the kept values share one magnitude. With None, they
            are sent at full precision.
        retain: A worker starts its round at x + retain·e, so it builds on part of what it has
            learnt but not yet sent. The paper uses 0.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: The weights decay at this rate as in AdamW, so the decay does not enter the
            moments.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.SparseLoCo(lr=0.01, density=1 / 4)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Sarfi et al., arXiv 2508.15706.
    """

    density: Annotated[float, Range(0, 1, "(]")] = 1 / 32
    error_decay: Fraction = 0.95
    bits: Annotated[int, Range(1, 2, "[]")] | None = 2
    retain: Fraction = 0.0

    can_overlap = True

    def packings(self) -> dict[str, Packing]:
        as_made_here = not overrides(self, SparseLoCo, "finish")
        return {"delta": Sparse(self.density, self.bits, always_fits=as_made_here)}

    def init_memory(self, x: Tensor) -> State:
        return super().init_memory(x) | {"error": torch.zeros_like(x)}

    def begin(self, worker: Worker) -> None:
        error = worker.memory.pop("error")  # The rest is the worker rule's state.
        super().begin(worker)
        worker.memory = worker.memory | {"error": error}
        if self.retain:
            worker.y.add_(error, alpha=self.retain)

    def finish(self, worker: Worker) -> State:
        error = worker.memory["error"]
        upload = super().finish(worker)
        delta = upload["delta"]  # This is y − x, so it includes the retain·e that `begin` added.
        sparse, length = Sparse(self.density, self.bits), slab_length(error, CHUNK)
        for e, change in zip(error.split(length, -1), delta.split(length, -1), strict=True):
            e.mul_(self.error_decay - self.retain).add_(change)
            e.sub_(sparse.largest(e, out=change))
        worker.memory = worker.memory | {"error": error}
        return upload
