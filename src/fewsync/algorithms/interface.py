"""What an algorithm is: the one interface that the simulator, the optimizer and Flower drive.

The round itself is in `fewsync.rounds`. It calls the hooks in this order::

    broadcast                 on the server
    start, which calls begin  on each worker, or a stack of them
    step                      once a batch; most call prepare, which calls clip
    added_loss                within each gradient, if it is overridden
    finish                    on each worker
    apply                     on the server, with the weighted mean of the uploads

A hook may run more than once, run on stand-in data, or be recorded once and replayed. It must
therefore have no side effects outside the worker or the state that it is given.

Outside `added_loss`, an algorithm knows nothing of models, data or transport. Tensors are flat,
``[..., D]``, and reductions run over the last axis only.
"""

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


class Forward(Protocol):
    """The model, on one step's batch."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def batch(self) -> tuple[Any, Any]:
        """The inputs and the targets."""

    def __call__(self, at: Tensor | None = None) -> Any:
        """The model's output, with the step's dropout masks. It leaves the buffers as they are.

        It can be differentiated, unless it is taken `at` other weights.
        """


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

    def add_to_loss(self, term: Callable[[Forward], Tensor]) -> None:
        """From now on, be the gradient of the loss plus `term`."""
        raise InputError(NO_FORWARD)


class Packing(ABC):
    """How a vector of some special form, such as a sparse one, travels in fewer bytes.

    It loses nothing: whatever is to be lost is lost in `Algorithm.finish`. Zeros must fit too.
    """

    always_fits = False
    """Whether the algorithm is sure to upload that form, so a simulation need only count bytes."""

    @abstractmethod
    def nbytes(self, like: Tensor) -> int:
        """The size of every message for a vector of this length and dtype."""

    @abstractmethod
    def pack(self, values: Tensor) -> Tensor:
        """One worker's vector as bytes. Raises an `InputError` if it does not have the form."""

    @abstractmethod
    def add(self, messages: Tensor, total: Tensor) -> Tensor:
        """Add to `total`, in order and in place, the vectors in ``[workers, nbytes]``."""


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

    def packings(self) -> dict[str, Packing]:
        """The entries of the upload that travel packed, by name. `compression` passes over them."""
        return {}

    def added_loss(self, worker: Worker, forward: Forward) -> Tensor:
        """A term that joins the loss in each gradient. The history's loss stays without it."""
        return worker.y.new_zeros(())

    def client_weights(self, x: Tensor, memory: State) -> Tensor:
        """The model that a client with this `memory` would use, and is scored with. Read only."""
        return x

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
        raise InputError(
            f"{type(algorithm).__name__} has a setting called {hook}, which hides the method "
            "of that name. Give the setting another name."
        )
