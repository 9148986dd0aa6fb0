"""What an engine is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from fewsync.algorithms.interface import Gradient, Rate
from fewsync.core.state import State, cloned
from fewsync.simulation.batches import Step
from fewsync.simulation.engines.randomness import Randomness
from fewsync.simulation.replica import Replica


class Engine(Gradient, ABC):
    """The gradient function that an algorithm's step is given. Each thread has its own."""

    stacks: ClassVar[bool] = False
    """Whether it takes a stack of workers ``[C, D]``, or one ``[D]``."""

    def __init__(self, replica: Replica, randomness: Randomness) -> None:
        self.replica = replica
        self._randomness = randomness
        self._step: Step
        self._scratch = torch.empty(0, dtype=replica.layout.dtype, device=replica.device)
        self.calls = 0
        """Gradients taken in this step."""
        self.loss: Tensor
        """Each worker's loss at the first of them."""

    def begin(self, buffers: Mapping[str, Tensor], workers: int) -> None:
        """Start some workers from the server's buffers."""
        self.replica.load_buffers(buffers)

    def buffers(self) -> State:
        """The buffers of the workers that began, as they stand."""
        return self.replica.buffers()

    def settle(self) -> None:
        """Finish any work on the workers' models that was put off."""

    def advance(self, step: Step) -> None:
        self._step, self.calls = step, 0

    def __call__(self, at: Tensor) -> Tensor:
        if self._scratch.shape != at.shape:
            self._scratch.resize_(at.shape)
        # Only a step's first gradient may move the buffers.
        kept = cloned(self.buffers()) if self.calls else {}
        self._count(self._write_gradient(at, self._scratch))
        for name, buffer in self.buffers().items() if kept else ():
            buffer.copy_(kept[name])
        return self._scratch

    def descend(self, y: Tensor, lr: Rate, weight_decay: Rate) -> None:
        if self.calls or isinstance(lr, Tensor) or isinstance(weight_decay, Tensor):
            super().descend(y, lr, weight_decay)
        else:
            self._descend(y, lr, weight_decay)

    def _count(self, loss: Tensor) -> None:
        if not self.calls:
            self.loss = loss.detach()
        self.calls += 1

    def _descend(self, y: Tensor, lr: float, weight_decay: float) -> None:
        super().descend(y, lr, weight_decay)

    @abstractmethod
    def _write_gradient(self, at: Tensor, out: Tensor) -> Tensor:
        """Write the gradient at `at` into `out`, and return the loss."""

    def _single_loss(self) -> Tensor:
        inputs, targets = self._step.batch.pair()
        with self._randomness.of(self._step, self.replica.device), self.replica.precision():
            return self.replica.loss(self.replica(inputs), self.replica.widen(targets))
