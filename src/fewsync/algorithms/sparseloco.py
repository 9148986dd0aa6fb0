"""Local AdamW that sends only its largest changes (Sarfi et al., arXiv 2508.15706)."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from fewsync.algorithms.interface import Packing, Worker, overrides
from fewsync.algorithms.local_optimizers import AdamWSteps
from fewsync.algorithms.sparse import Sparse
from fewsync.core.settings import Fraction, Range
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class SparseLoCo(AdamWSteps):
    """AdamW on the workers, which send only their largest changes, coarsely (Sarfi et al.).

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    y takes a step of torch.optim.AdamW on g
        each round   e = β·e + (y − where it started)
                     s = quantise(the largest of each 4,096 values of e)
                     e −= s
                     x += η·mean(s)

    Each worker keeps AdamW's moments, and the error e of what it has not sent. The mean is over all
    workers, whether or not they sent that coordinate. The paper's chunks are 64×64 tiles of each
    matrix; here they are runs of the flat vector.

    `LocalOptimizer` and Flower really pack s, and `bytes_up` counts the same bytes. By default a
    chunk of float32 takes 144 bytes in place of 16,384: 104 for its 128 places (6.5 bits each,
    against an entropy of 6.4), 32 for the values, and 8 for the two magnitudes. Buffers are sent
    whole, and so is the model that a Flower server sends down. Between ranks, messages are gathered
    and not summed, so the saving on the wire falls as 2/ranks.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate. The server has no momentum.
        beta1: AdamW's β1, the decay of the running mean of g.
        beta2: AdamW's β2, the decay of the running mean of g².
        eps: AdamW's ε, which keeps the denominator from zero.
        density: The share of each chunk that is sent, rounded up, in a last, shorter chunk too.
        error_decay: β, the share of the error that a worker carries into the next round.
        bits: With 2, a chunk's kept values are split at their mean magnitude, and each becomes its
            sign times the mean magnitude of its half. With 1, they share one magnitude. With None,
            they are sent whole.
        retain: A worker starts its round at x + retain·e, so it goes on from some of what it has
            learnt but not yet sent. The paper has 0.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: AdamW's, which stays out of the moments.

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
        change = upload["delta"]  # From x, so it is Δ + retain·e.
        error.mul_(self.error_decay - self.retain).add_(change)
        sent = Sparse(self.density, self.bits).largest(error, out=change)
        worker.memory = worker.memory | {"error": error.sub_(sent)}
        return upload | {"delta": sent}
