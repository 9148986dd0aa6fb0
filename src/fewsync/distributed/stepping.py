"""A rank's local steps by the algorithm's own rule, and what any way of stepping must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker
from fewsync.algorithms.rehearsal import blank_upload
from fewsync.core.errors import InputError
from fewsync.core.seeding import GeneratorStates, preserved_generators
from fewsync.core.state import State, cloned, prefixed, under
from fewsync.distributed.link import Link
from fewsync.distributed.live_weights import LiveWeights


@dataclass(frozen=True)
class Backward:
    """How this step's gradients came about."""

    scale: Tensor | None
    """The factor that a `GradScaler` has left on them."""
    closure: Callable[[], Any] | None
    loss: Any
    """What the closure returned."""
    generators: GeneratorStates | None
    """As they were before the closure ran."""


class Stepper(ABC):
    def __init__(self, algorithm: Algorithm, weights: LiveWeights) -> None:
        self._algorithm, self._weights = algorithm, weights

    @abstractmethod
    def init_server(self, x: Tensor) -> State: ...

    @abstractmethod
    def begin(self, x: Tensor, server: State, round: Round) -> None:
        """Open a window, with the local model at `x`."""

    @abstractmethod
    def step(self, round: Round, backward: Backward) -> None: ...

    @abstractmethod
    def upload(self) -> State:
        """Close a window in which this rank took steps. It may overwrite the local model."""

    @abstractmethod
    def blank(self) -> State:
        """Zeros in the shape of an upload."""

    @abstractmethod
    def forget(self) -> None:
        """Drop the rank's own state, which is no longer finite."""

    def is_finite(self) -> bool:
        """Whether the state that is not in the upload can be used."""
        return True

    def share_state(self, link: Link, counts: bool, total: Callable[[State, State], State]) -> None:  # noqa: B027
        """Average any state that is not in the upload. `total` takes compressible, then exact."""

    @abstractmethod
    def tensors(self) -> State:
        """What a checkpoint needs."""

    @abstractmethod
    def restore(self, x: Tensor, server: State, round: Round, tensors: State) -> None:
        """Carry on in a window, leaving the local model as it is."""


class _LoopGradient(Gradient):
    """The gradient that the user's loop has computed, and through its closure any further one."""

    def __init__(self, model: nn.Module, weights: LiveWeights, backward: Backward) -> None:
        self._model, self._weights, self._backward = model, weights, backward
        self._used = False

    def __call__(self, at: Tensor) -> Tensor:
        if self._used or at.data_ptr() != self._weights.y.data_ptr():
            self._recompute(at)
        self._used = True
        return self._weights.gradient(self._backward.scale)[0]

    def _recompute(self, at: Tensor) -> None:
        weights, closure, generators = (
            self._weights,
            self._backward.closure,
            self._backward.generators,
        )
        if closure is None or generators is None:
            raise InputError(
                "This algorithm takes two gradients on each batch. Call optimizer.step(closure), "
                "with a closure that computes the loss and calls backward."
            )
        y, buffers = weights.y.clone(), cloned(dict(self._model.named_buffers()))
        weights.y.copy_(at)
        weights.push()
        for parameter in weights.parameters:
            parameter.grad = None
        with preserved_generators(y.device), torch.enable_grad():
            generators.restore()  # the same dropout masks
            closure()
        weights.y.copy_(y)
        for name, buffer in self._model.named_buffers():
            buffer.copy_(buffers[name])


class RuleStepper(Stepper):
    def __init__(self, algorithm: Algorithm, weights: LiveWeights, model: nn.Module) -> None:
        super().__init__(algorithm, weights)
        self._model = model
        self._memory: State | None = None
        self._worker: Worker

    def init_server(self, x: Tensor) -> State:
        return self._algorithm.init_server(x)

    def begin(self, x: Tensor, server: State, round: Round) -> None:
        if self._memory is None:
            self._memory = self._algorithm.init_memory(x)
        received = self._algorithm.broadcast(server, round)
        self._worker = self._algorithm.start(self._weights.y, x, received, self._memory, round)

    def step(self, round: Round, backward: Backward) -> None:
        worker, y = self._worker, self._weights.y
        worker.round = round
        self._algorithm.step(worker, _LoopGradient(self._model, self._weights, backward))
        if worker.y is not y:  # The step assigned, and did not work in place.
            worker.y = y.copy_(worker.y)

    def upload(self) -> State:
        upload = self._algorithm.finish(self._worker)
        self._memory = cloned(self._worker.memory)  # It may hold on to the local model.
        return upload

    def blank(self) -> State:
        worker = self._worker
        return blank_upload(self._algorithm, worker.x, worker.received, worker.round)

    def forget(self) -> None:
        self._memory = None

    def tensors(self) -> State:
        return prefixed("memory", self._worker.memory) | prefixed("state", self._worker.state)

    def restore(self, x: Tensor, server: State, round: Round, tensors: State) -> None:
        self._memory, received = under("memory", tensors), self._algorithm.broadcast(server, round)
        state = under("state", tensors)
        self._worker = Worker(x, self._weights.y, received, self._memory, round, state)
