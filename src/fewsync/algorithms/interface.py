"""What an algorithm is: the one interface that the simulator, the optimizer and Flower drive.

A round, as every driver runs it::

    received = algorithm.broadcast(state, round)          # server
    worker = algorithm.start(y, x, received, memory, round)  # each worker, or a stack
    for each batch: algorithm.step(worker, gradient)
    upload = algorithm.finish(worker)
    algorithm.apply(x, state, weighted mean of the uploads, round)   # server

An algorithm knows nothing of models, data or transport. Tensors are flat, ``[..., D]``, and
reductions run over the last axis only.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self, TypeAlias

import torch
from torch import Tensor

from fewsync.core.settings import NonNegative, Positive, Settings
from fewsync.core.state import State

Rate: TypeAlias = float | Tensor
"""One number, or one per coordinate when an optimizer's parameter groups differ."""


def add_scaled(target: Tensor, values: Tensor, rate: Rate, sign: float = 1.0) -> Tensor:
    """target += sign · rate · values, in one pass and with no temporary."""
    if isinstance(rate, Tensor):
        return target.addcmul_(values, rate, value=sign)
    return target.add_(values, alpha=sign * rate) if rate else target


@dataclass(frozen=True)
class Round:
    """What a driver tells an algorithm about the round."""

    number: int
    """One more than the server steps that led to the model in hand."""
    lr: Rate
    """The workers' rate now, after any decay or schedule."""
    weight_decay: Rate = 0.0
    staleness: int = 0
    """Server steps that a worker's update misses. On the server: the cohort's largest."""
    share: Callable[[], float] = lambda: 1.0
    """On the server: the cohort's share of all clients' weight. It can be costly to find."""
    on_clip: Callable[[Tensor], None] | None = None
    """Takes the share of coordinates that each worker's gradient had clipped."""


@dataclass
class Worker:
    """One worker ``[D]``, or a stack of them ``[C, D]``, in the course of a round."""

    x: Tensor
    """The model that the server sent. Read only."""
    y: Tensor
    """The local model."""
    received: State
    """What else the server sent. Read only."""
    memory: State
    """What this client keeps from one of its rounds to the next."""
    round: Round
    state: State = field(default_factory=dict)
    """What lasts for this round only."""


class Gradient(ABC):
    """The gradient of the loss on one step's batch, as a function of the parameters."""

    @abstractmethod
    def __call__(self, at: Tensor) -> Tensor:
        """The gradient at `at`, in scratch space that the next call overwrites.

        Further calls in one step see the same batch and the same dropout masks.
        """

    def descend(self, y: Tensor, lr: Rate, weight_decay: Rate) -> None:
        """One plain SGD step, which a driver may be able to take without forming the gradient."""
        add_scaled(y, add_scaled(self(y), y, weight_decay), lr, -1)


@dataclass(frozen=True)
class Asynchrony:
    """How many clients train at any time, and how slow the slow ones are."""

    concurrency: int | None
    delays: Literal["mild", "large"]


@dataclass(frozen=True, kw_only=True)
class Algorithm(Settings, ABC):
    """A way to train with few synchronisations. Most are a `LocalSteps`, which needs less code."""

    lr: NonNegative = 0.1
    clip_value: Positive | None = None
    clip_norm: Positive | None = None
    weight_decay: NonNegative = 0.0

    needs_everyone: ClassVar[bool] = False
    """Whether every client must take part in every round."""

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        self = super().__new__(cls)
        # Tells a setting that was given from one left at its default, even where they are equal.
        self.__dict__["_given"] = frozenset(settings)
        return self

    def was_given(self, setting: str) -> bool:
        return setting in self.__dict__["_given"]

    @property
    def asynchrony(self) -> Asynchrony | None:
        """None if the server waits for the whole cohort that it sent the model to."""
        return None

    @property
    def only_descends(self) -> bool:
        """Whether a step is `Gradient.descend` and nothing else, so a driver may put it off."""
        return False

    def search_space(self) -> dict[str, tuple[float, float]]:
        """The ranges that `fewsync compare` tunes over. The first gets the most grid points."""
        return {"lr": (self.lr / 10, self.lr * 10)}

    # The server.

    def init_server(self, x: Tensor) -> State:
        """The server's state before round 1."""
        return {}

    def broadcast(self, state: State, round: Round) -> State:
        """What the server sends besides the model."""
        return {}

    @abstractmethod
    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        """Update `x` in place, and `state`, from the weighted mean of the uploads.

        `mean` is the algorithm's own, to overwrite or to keep.
        """

    def describe(self, state: State) -> dict[str, float]:
        """Figures about the server's state for the history, when diagnostics are asked for."""
        return {}

    # A worker.

    def init_memory(self, x: Tensor) -> State:
        """What a client remembers before its first round. Empty if clients are stateless."""
        return {}

    def step_limit(self, round: Round) -> int | None:
        """The most steps that a worker may take in this round."""
        return None

    def start(self, y: Tensor, x: Tensor, received: State, memory: State, round: Round) -> Worker:
        """A new worker, or a stack of them, whose model lives in `y`. Algorithms define `begin`."""
        if y.dim() > x.dim():
            x = x.expand_as(y)
            received = {name: value.expand(len(y), -1) for name, value in received.items()}
        worker = Worker(x, y.copy_(x), received, memory, round)
        self.begin(worker)
        return worker

    def begin(self, worker: Worker) -> None:
        """Set up `worker.state`."""

    @abstractmethod
    def step(self, worker: Worker, gradient: Gradient) -> None:
        """Take one local step."""

    @abstractmethod
    def finish(self, worker: Worker) -> State:
        """Update `worker.memory` and return the upload, which may take over `worker.y`."""

    def prepare(self, g: Tensor, at: Tensor, round: Round) -> Tensor:
        """Clip the gradient `g`, taken at `at`, and then add weight decay. In place."""
        return add_scaled(self.clip(g, round), at, round.weight_decay)

    def clip(self, g: Tensor, round: Round) -> Tensor:
        """Clip each coordinate, and then the norm over a worker's whole model. In place."""
        before = g.clone() if round.on_clip else g
        if self.clip_value is not None:
            g.clamp_(-self.clip_value, self.clip_value)
        if self.clip_norm is not None:
            norm = torch.linalg.vector_norm(g, dim=-1, keepdim=True)
            g.mul_((self.clip_norm / norm).clamp_(max=1))
        if round.on_clip:
            round.on_clip((g != before).sum(-1) / g.shape[-1])
        return g
