"""What an algorithm is: the one interface that the simulator, the optimizer and Flower drive."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field, fields
from inspect import isfunction
from typing import Any, ClassVar, Literal, Protocol, Self, TypeAlias

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError
from fewsync.core.settings import NonNegative, Positive, Settings
from fewsync.core.state import State

Rate: TypeAlias = float | Tensor
"""One number, or one per coordinate when an optimizer's parameter groups differ."""

NO_FORWARD = (
    "The algorithm adds a term to the loss, as MOON does, so it needs to run the model on each "
    "batch. simulate and fewsync.flower.train can do that."
)

_ALWAYS_CALLED = (
    *("init_server", "broadcast", "apply"),
    *("init_memory", "step_limit", "start", "begin", "step", "finish", "packings"),
)


def add_scaled(target: Tensor, values: Tensor, rate: Rate, sign: float = 1.0) -> Tensor:
    """target += sign · rate · values, in one pass and with no temporary."""
    if isinstance(rate, Tensor):
        return target.addcmul_(values, rate, value=sign)
    return target.add_(values, alpha=sign * rate) if rate else target


@dataclass(frozen=True)
class Round:
    """What a driver tells an algorithm about the round.

    Attributes:
        number: One more than the server steps that led to the model in hand.
        lr: The workers' rate now, after any decay or schedule. It is a tensor, with a rate for each
            coordinate, if an optimizer's parameter groups differ.
        weight_decay: Likewise.
        staleness: The server steps that a worker's update misses. On the server, the cohort's
            largest.
        share: On the server, a function that gives the cohort's share of all clients' weight. It
            can be costly to call.
        on_clip: If not None, it takes the share of coordinates that each gradient had clipped.

    Examples:
        >>> import torch, fewsync
        >>> class FadingServer(fewsync.FedAvg):
        ...     def finish(self, worker):
        ...         return {"change": worker.y - worker.x}
        ...     def apply(self, x, state, mean, round):
        ...         x += mean["change"] / round.number**0.5
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> fewsync.simulate(torch.nn.Linear(3, 3), clients, FadingServer(), rounds=2).round
        2
    """

    number: int
    lr: Rate
    weight_decay: Rate = 0.0
    staleness: int = 0
    share: Callable[[], float] = lambda: 1.0
    on_clip: Callable[[Tensor], None] | None = None


@dataclass
class Worker:
    """One worker `[D]`, or a stack of them `[C, D]`, in the course of a round.

    Attributes:
        x: The model that the server sent. Read only.
        y: The local model.
        received: What else the server sent, from `Algorithm.broadcast`. Read only.
        memory: What this client keeps from one of its rounds to the next.
        round: The round's number and rates.
        state: What lasts for this round only.

    Examples:
        >>> import torch, fewsync
        >>> class HalfWay(fewsync.FedAvg):
        ...     def finish(self, worker):
        ...         worker.y.lerp_(worker.x, 0.5)
        ...         return super().finish(worker)
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> fewsync.simulate(torch.nn.Linear(3, 3), clients, HalfWay(), rounds=2).round
        2
    """

    x: Tensor
    y: Tensor
    received: State
    memory: State
    round: Round
    state: State = field(default_factory=dict)


class Forward(Protocol):
    """The model on one step's batch, as `Algorithm.added_loss` gets it.

    `forward()` gives the model's output, which can be differentiated. `forward(at)` gives the
    output at other weights, which cannot. Both use the step's dropout masks, and leave the buffers
    as they are.

    Examples:
        >>> import torch, fewsync
        >>> class Distilled(fewsync.FedAvg):
        ...     def added_loss(self, worker, forward):
        ...         return (forward() - forward(worker.x)).square().mean()
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> fewsync.simulate(torch.nn.Linear(3, 3), clients, Distilled(), rounds=2).round
        2
    """

    @property
    def model(self) -> nn.Module:
        """The worker's module."""

    @property
    def batch(self) -> tuple[Any, Any]:
        """The inputs and the targets."""

    def __call__(self, at: Tensor | None = None) -> Any:
        """The model's output, at its own weights or `at` others."""


class Gradient(ABC):
    """The gradient of the loss on one step's batch, as `Algorithm.step` gets it.

    `gradient(at)` is the gradient at those weights, in scratch space that the next call overwrites.
    Further calls in one step see the same batch and the same dropout masks.

    Examples:
        >>> import torch, fewsync
        >>> class Extragradient(fewsync.FedAvg):
        ...     def step(self, worker, gradient):
        ...         ahead = worker.y - worker.round.lr * gradient(worker.y)
        ...         worker.y -= worker.round.lr * gradient(ahead)
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> fewsync.simulate(torch.nn.Linear(3, 3), clients, Extragradient(), rounds=2).round
        2
    """

    @abstractmethod
    def __call__(self, at: Tensor) -> Tensor:
        """The gradient at `at`, in scratch space."""

    def descend(self, y: Tensor, lr: Rate, weight_decay: Rate) -> None:
        """Take a plain SGD step, y −= lr·(g + weight_decay·y), perhaps without forming g."""
        add_scaled(y, add_scaled(self(y), y, weight_decay), lr, -1)

    def add_to_loss(self, term: Callable[[Forward], Tensor]) -> None:
        """From now on, be the gradient of the loss plus `term`."""
        raise InputError(NO_FORWARD)


class Packing(ABC):
    """How a vector of some special form, such as a sparse one, travels in fewer bytes.

    It loses nothing: whatever is to be lost is lost in `Algorithm.finish`. Zeros must fit too.

    Examples:
        >>> import torch, fewsync
        >>> class Signs(fewsync.algorithms.Packing):
        ...     def nbytes(self, like):
        ...         return like.shape[-1]
        ...     def pack(self, values):
        ...         return (values + 1).to(torch.uint8)
        ...     def add(self, messages, total):
        ...         return total.add_((messages.to(total.dtype) - 1).sum(0))
        >>> message = Signs().pack(torch.tensor([1.0, 0.0, -1.0]))
        >>> Signs().add(message[None], torch.zeros(3))
        tensor([ 1.,  0., -1.])
    """

    always_fits = False
    """Whether the algorithm is sure to upload that form, so a simulation need only count bytes."""

    @abstractmethod
    def nbytes(self, like: Tensor) -> int:
        """The size of every message for a vector with the length and dtype of `like`."""

    @abstractmethod
    def pack(self, values: Tensor) -> Tensor:
        """One worker's `values` as bytes. Raises an `InputError` if they lack the form."""

    @abstractmethod
    def add(self, messages: Tensor, total: Tensor) -> Tensor:
        """Add to `total`, in order and in place, the vectors in `messages`, `[workers, nbytes]`."""


@dataclass(frozen=True)
class Asynchrony:
    """How many clients train at any time, and how slow the slow ones are."""

    concurrency: int | None
    delays: Literal["mild", "large"]


@dataclass(frozen=True, kw_only=True)
class Algorithm(Settings, ABC):
    """The base of every algorithm: what is sent, and what each side does with it.

    A subclass is a frozen dataclass whose fields are its settings. It defines `step`, `finish` and
    `apply`, and then runs in `simulate`, in `LocalOptimizer` and on Flower. One that only pairs two
    rules needs less code as a `LocalSteps`. A round calls the hooks in this order:

        broadcast                 on the server
        start, which calls begin  on each worker, or a stack of them
        step                      once a batch; most call prepare, which calls clip
        added_loss                within each gradient, if it is overridden
        finish                    on each worker
        apply                     on the server, with the weighted mean of the uploads

    Every driver calls whatever a subclass overrides. A hook may run more than once, run on stand-in
    data, or be recorded once and replayed. It must therefore change nothing but the worker, state
    or gradient that it is given. A setting cannot share a hook's name.

    Outside `added_loss`, an algorithm knows nothing of models, data or transport. Tensors are flat,
    `[..., D]`, and reductions run over the last axis only. A state is a dict of them.

    Args:
        lr: The workers' learning rate.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> class SignVote(fewsync.Algorithm):
        ...     def step(self, worker, gradient):
        ...         g = self.prepare(gradient(worker.y), worker.y, worker.round)
        ...         worker.y -= worker.round.lr * g
        ...     def finish(self, worker):
        ...         return {"vote": (worker.y - worker.x).sign()}
        ...     def apply(self, x, state, mean, round):
        ...         x += round.lr * mean["vote"].sign()
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = SignVote(lr=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True
    """

    lr: NonNegative = 0.1
    clip_value: Positive | None = None
    clip_norm: Positive | None = None
    weight_decay: NonNegative = 0.0

    needs_everyone: ClassVar[bool] = False
    """Whether every client must take part in every round."""
    steps_on_server: ClassVar[bool] = False
    """Whether workers only gather gradients, so that their model never moves."""
    pools_memory: ClassVar[bool] = False
    """Whether the server holds the mean of all clients' memory, so that none may leave for good."""
    can_overlap: ClassVar[bool] = True
    """Whether a worker may begin a round from its own model, and move to the server's later.

    It speaks for the `start`, `begin` and `broadcast` of the class that sets it. A subclass that
    overrides one of them sets it again, if what it sets up does not depend on the server.
    """

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        self = super().__new__(cls)
        # Tells a setting that was given from one left at its default, even where they are equal.
        given = set(settings)
        declared = [setting for setting in fields(cls) if setting.init]
        if given >= {setting.name for setting in declared}:  # as `dataclasses.replace` calls it
            given -= {s.name for s in declared if _is_default(settings[s.name], s)}
        self.__dict__["_given"] = frozenset(given)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickling makes new floats, which `_is_default` would take for the caller's.
        self.__dict__.update(state)
        for setting in fields(self):
            name, default = setting.name, setting.default
            if type(default) is float and not self.was_given(name) and state.get(name) == default:
                self.__dict__[name] = default

    def __post_init__(self) -> None:
        super().__post_init__()
        check_not_hidden(self, *_ALWAYS_CALLED)
        if not isinstance(self.asynchrony, Asynchrony | None):
            raise _hidden(self, "asynchrony")

    def was_given(self, setting: str) -> bool:
        """Whether the caller chose `setting`. `dataclasses.replace` chooses no default."""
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
        """The settings that a comparison tunes, the chief first, and their likely ranges."""
        return {"lr": (self.lr / 10, self.lr * 10)}

    # The server.

    def init_server(self, x: Tensor) -> State:
        """The server's state before round 1, for the model `x`."""
        return {}

    def broadcast(self, state: State, round: Round) -> State:
        """What the server sends from its `state` in this `round`, besides the model."""
        return {}

    @abstractmethod
    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        """Update `x` in place, and `state`, from the weighted `mean` of this `round`'s uploads.

        `mean` is the algorithm's own, to overwrite or to keep.
        """

    def describe(self, state: State) -> dict[str, float]:
        """Figures about the server's `state` for the history, when diagnostics are asked for."""
        return {}

    # A worker.

    def init_memory(self, x: Tensor) -> State:
        """What a client remembers on first getting a model `x`. By default nothing."""
        return {}

    def step_limit(self, round: Round) -> int | None:
        """The most steps that a worker may take in this `round`, or None for no limit."""
        return None

    def start(self, y: Tensor, x: Tensor, received: State, memory: State, round: Round) -> Worker:
        """Make a worker, or a stack of them, whose model lives in `y`, and call `begin` on it.

        `x`, `received`, `memory` and `round` are as `Worker` describes them. Override `begin`, and
        not this.
        """
        if y.dim() > x.dim():
            x = x.expand_as(y)
            received = {name: value.expand(len(y), -1) for name, value in received.items()}
        worker = Worker(x, y.copy_(x), received, memory, round)
        self.begin(worker)
        return worker

    def begin(self, worker: Worker) -> None:
        """Set up `worker.state`, before the round's first step."""

    @abstractmethod
    def step(self, worker: Worker, gradient: Gradient) -> None:
        """Take one local step: move `worker.y`, with the `gradient` of the step's batch."""

    @abstractmethod
    def finish(self, worker: Worker) -> State:
        """Update `worker.memory` and return the upload, which may take over `worker.y`."""

    def packings(self) -> dict[str, Packing]:
        """The entries of the upload that travel packed, by name. `compression` passes over them."""
        return {}

    def added_loss(self, worker: Worker, forward: Forward) -> Tensor:
        """A term that joins the loss in each gradient of `worker`, made with `forward`.

        The history's loss stays without it.
        """
        return worker.y.new_zeros(())

    def client_weights(self, x: Tensor, memory: State) -> Tensor:
        """The model that a client with this `memory` would use, if the server's is `x`.

        The client is scored with it. The caller only reads it.
        """
        return x

    def prepare(self, g: Tensor, at: Tensor, round: Round) -> Tensor:
        """Clip the gradient `g`, taken at `at`, and add the `round`'s weight decay. In place."""
        return add_scaled(self.clip(g, round), at, round.weight_decay)

    def clip(self, g: Tensor, round: Round) -> Tensor:
        """Clip each coordinate of `g`, and then its norm, in place, and tell `round.on_clip`."""
        before = g.clone() if round.on_clip else g
        if self.clip_value is not None:
            g.clamp_(-self.clip_value, self.clip_value)
        if self.clip_norm is not None:
            norm = torch.linalg.vector_norm(g, dim=-1, keepdim=True)
            g.mul_((self.clip_norm / norm).clamp_(max=1))
        if round.on_clip:
            round.on_clip((g != before).sum(-1) / g.shape[-1])
        return g


def overrides(algorithm: Algorithm, base: type, *hooks: str) -> bool:
    """Whether any of these hooks is not the one that `base` has."""
    return any(
        callable(own := getattr(algorithm, hook))
        and getattr(own, "__func__", None) is not getattr(base, hook)
        for hook in hooks
    )


def changes_gradients(algorithm: Algorithm) -> bool:
    """Whether `prepare` does more than add weight decay. If not, a shortcut may leave it out."""
    clips = algorithm.clip_value is not None or algorithm.clip_norm is not None
    return clips or overrides(algorithm, Algorithm, "prepare", "clip")


def adds_to_loss(algorithm: Algorithm) -> bool:
    return overrides(algorithm, Algorithm, "added_loss")


def has_client_models(algorithm: Algorithm) -> bool:
    """Whether a client would use anything but the server's model."""
    return overrides(algorithm, Algorithm, "client_weights")


def sgd_step(algorithm: Algorithm, worker: Worker, gradient: Gradient) -> None:
    """y −= lr·g, on the prepared gradient."""
    y, round = worker.y, worker.round
    if changes_gradients(algorithm):
        add_scaled(y, algorithm.prepare(gradient(y), y, round), round.lr, -1)
    else:
        gradient.descend(y, round.lr, round.weight_decay)


def _is_default(value: Any, setting: Field[Any]) -> bool:
    """A float must be the very object: an equal one, such as ``lr=0.1``, is the caller's."""
    default = setting.default if setting.default_factory is MISSING else setting.default_factory()
    if type(default) is float or not isinstance(value, int | float | str | tuple | Settings):
        return value is default
    return bool(value == default)


def blame_hidden_hook(algorithm: Algorithm, error: TypeError) -> None:
    """A setting may have the name of a hook that is never called, so this waits for the call."""
    if "is not callable" in str(error):
        for setting in fields(algorithm):
            if any(isfunction(vars(base).get(setting.name)) for base in type(algorithm).__mro__):
                check_not_hidden(algorithm, setting.name)


def check_not_hidden(algorithm: Algorithm, *hooks: str) -> None:
    if hook := next((hook for hook in hooks if not callable(getattr(algorithm, hook))), None):
        raise _hidden(algorithm, hook)


def _hidden(algorithm: Algorithm, hook: str) -> InputError:
    return InputError(
        f"{type(algorithm).__name__} has a setting called {hook}, which hides the hook of that "
        "name. Give the setting another name."
    )
