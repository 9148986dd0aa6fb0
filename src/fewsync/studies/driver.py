"""Many independent runs of one algorithm, side by side in one tensor."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.algorithms.rehearsal import FunctionGradient

Batch: TypeAlias = Callable[[Tensor], Tensor]
"""One step's stochastic gradient, as a new tensor, at the workers' models ``[M, ..., D]``."""


class Ensemble:
    """Runs that start from `start`, ``[..., D]``, each with its own server and `workers` workers.

    Algorithms reduce over the last axis only, so the runs never mix. `lr` may give each run its own
    rate. Workers weigh the same and remember nothing between rounds but what the server averages.
    """

    def __init__(
        self, algorithm: Algorithm, start: Tensor, workers: int = 1, lr: Tensor | None = None
    ) -> None:
        self.x = start.clone(memory_format=torch.contiguous_format)
        self.state = algorithm.init_server(self.x)
        self._algorithm, self._workers, self._done = algorithm, workers, 0
        self._lr = algorithm.lr if lr is None else lr

    def round(
        self, batches: Iterable[Batch], watch: Callable[[Tensor], None] | None = None
    ) -> None:
        """Take a local step for each batch, then the server's. `watch` sees each step's outcome."""
        algorithm, shape = self._algorithm, (self._workers, *self.x.shape)
        self._done += 1
        round = Round(self._done, self._lr, algorithm.weight_decay)
        received = {
            name: value.expand(self._workers, *value.shape)
            for name, value in algorithm.broadcast(self.state, round).items()
        }
        worker = algorithm.start(self.x.new_empty(shape), self.x.expand(shape), received, {}, round)
        for batch in batches:
            algorithm.step(worker, FunctionGradient(batch))
            if watch:
                watch(worker.y)
        mean = {name: worker_mean(value) for name, value in algorithm.finish(worker).items()}
        algorithm.apply(self.x, self.state, mean, round)

    def keep(self, rows: Tensor) -> None:
        """Carry on with these rows alone. Not for runs with rates of their own."""
        self.x = self.x[rows]
        self.state = {name: value[rows] for name, value in self.state.items()}


def worker_mean(stack: Tensor) -> Tensor:
    return stack[0] if len(stack) == 1 else stack.mean(0)


def normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


@contextmanager
def small_tensors() -> Iterator[None]:
    """One thread and no autograd: at these sizes, both cost more than the arithmetic."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(threads)
