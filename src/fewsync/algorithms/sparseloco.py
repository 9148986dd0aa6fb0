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

    Each worker keeps its AdamW state, and an error e of what it has not sent. With Δ its change in
    the round::

        e = β·e + Δ;  s = quantise(the largest of each 4,096 values of e);  e −= s;  upload s
        server: x += η·mean(s)

    >>> algorithm = SparseLoCo(lr=1e-3, density=1 / 32)

    Args:
        density: The share of each chunk that is sent, rounded up.
        error_decay: β.
        bits: With 2, a value becomes its sign times the mean magnitude of its chunk's larger kept
            values, or of the smaller ones. With 1, of them all. With None, it is sent whole.
        retain: A worker starts its round at x + retain·e, and measures Δ from there, so it goes on
            from some of what it has learnt but not yet sent. The paper has 0.
        server_lr: η.

    The paper is arXiv 2508.15706. Its chunks are tiles of each matrix, and these are runs of the
    flat vector.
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
