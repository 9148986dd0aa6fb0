"""The interface of an algorithm, which `simulate`, `LocalOptimizer` and Flower all call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import isfunction
from typing import Any, ClassVar, Literal, Protocol, Self, TypeAlias

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError
from fewsync.core.layers import WithLayout
from fewsync.core.layout import Layout
from fewsync.core.settings import NonNegative, Positive
from fewsync.core.state import State

Rate: TypeAlias = float | Tensor
"""A rate is one number, or one per coordinate if an optimizer's parameter groups differ."""

FACTS = ("client", "examples", "full_loss")
"""The properties of a `Worker` that an algorithm may list in `Algorithm.asks_for`."""

NO_FORWARD = (
    "The algorithm adds a term to the loss, as MOON does, so it needs to run the model on each "
    "batch. simulate and fewsync.flower.train can do that."
)


def add_scaled(target: Tensor, values: Tensor, rate: Rate, sign: float = 1.0) -> Tensor:
    """Computes target += sign · rate · values in place, with no temporary, and returns `target`."""
    if isinstance(rate, Tensor):
        return target.addcmul_(values, rate, value=sign)
    return target.add_(values, alpha=sign * rate) if rate else target


@dataclass(frozen=True)
class Round:
    """The round's number and rates, as an algorithm's hooks receive them.

    Attributes:
        number: Rounds count from 1. This is one more than the number of server steps that produced
            the current model.
        lr: This is the workers' current learning rate, after any decay or schedule. If an
            optimizer's parameter groups differ, it is a tensor with a rate for each coordinate.
        weight_decay: This is the current weight decay. Like `lr`, it may be a tensor.
        staleness: On a worker, this is the number of server steps that its update misses. On the
            server, it is the largest such number in the cohort.
        share: On the server, this function returns the cohort's weight divided by the weight of all
            clients. It can be costly to call.
        on_clip: If this is not None, `Algorithm.clip` calls it with the fraction of each gradient's
            coordinates that clipping changed.
        clients: In `apply` and `apply_uploads`, this is the number of all clients, apart from those
            that are known to have no examples. Elsewhere it is None.
        facts: On a worker, this holds what the algorithm `asks_for`. Read it through the `Worker`.
        layout: This `Layout` says which parameters lie where in the vectors that the hook is given.
            With `personal`, those vectors are whole during the steps, and are one part of the model
            in `broadcast`, `finish` and `apply`.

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
    clients: int | None = None
    facts: State = field(default_factory=dict)
    layout: Layout = field(default_factory=lambda: Layout({}, torch.float32))


@dataclass
class Worker:
    """The tensors that an algorithm works on for one client during a round.

    Each vector has shape `[D]`, for D trainable values. When C clients train together as a stack,
    each has shape `[C, D]`. An algorithm may also read `client`, `examples` and `full_loss`, which
    have shape `[1]` or `[C, 1]`, if it lists them in `Algorithm.asks_for`. Do not change them.

    Attributes:
        x: This is the model that the server sent. Do not change it.
        y: This is the local model, which the steps move.
        received: This holds whatever else the server sent, from `Algorithm.broadcast`. Do not
            change it.
        memory: The client keeps these tensors from one of its rounds to the next.
        round: This holds the round's number and rates.
        state: These tensors last for this round only.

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

    @property
    def client(self) -> Tensor:
        """The client's index, as int64: its place among the clients, its rank, or its node's."""
        return self._fact("client")

    @property
    def examples(self) -> Tensor:
        """The client's number of training examples, in the dtype of `x`."""
        return self._fact("examples")

    @property
    def full_loss(self) -> Tensor:
        """The loss at `x` on all of the client's training data, with the model in eval mode."""
        return self._fact("full_loss")

    def _fact(self, name: str) -> Tensor:
        if name not in self.round.facts:
            raise InputError(
                f'The algorithm reads worker.{name}, so give its class asks_for = ("{name}",).'
            )
        return self.round.facts[name]


@dataclass(frozen=True)
class Upload:
    """One client's upload, as `Algorithm.apply_uploads` receives it.

    Args:
        client: This is the client's index, as in `Worker.client`.
        weight: The upload would have this weight in the mean. It is the client's number of
            examples, or 1 if clients count equally, times `importance`.
        tensors: These are the tensors that `Algorithm.finish` returned, after any compression. The
            algorithm may overwrite or keep them.
        importance: This is the factor that a sampler put on the client's weight in this round.

    Examples:
        >>> import torch, fewsync
        >>> class Shortest(fewsync.FedAvg):
        ...     def apply_uploads(self, x, state, uploads, round):
        ...         x += min((upload.tensors["delta"] for upload in uploads), key=torch.norm)
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> fewsync.simulate(torch.nn.Linear(3, 3), clients, Shortest(), rounds=2).round
        2
    """

    client: int
    weight: float
    tensors: State
    importance: float = 1.0


class Forward(Protocol):
    """Runs the model on the current step's batch, for `Algorithm.added_loss`.

    `forward()` returns the model's output, which can be differentiated. `forward(at)` returns the
    output at the flat weights `at`, which cannot be differentiated. Both calls use the step's
    dropout masks, and leave the model's buffers unchanged.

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
        """Returns the model's output at its own weights, or at the weights `at` if given."""


class Gradient(ABC):
    """Computes the gradient of the loss on the current step's batch, for `Algorithm.step`.

    `gradient(at)` returns the gradient at the flat weights `at`. The next call overwrites the
    returned tensor, so clone it to keep it. All calls in one step see the same batch and the same
    dropout masks. Under ``Privacy(unit="example")``, however, each call draws a new batch.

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
        """Returns the gradient at the weights `at`, in a tensor that the next call overwrites."""

    @property
    def loss(self) -> Tensor:
        """The batch's loss at the weights of the latest gradient, with shape `[1]` or `[C, 1]`.

        It does not include `Algorithm.added_loss`.
        """
        raise InputError("gradient.loss comes with a gradient of a model, and none has been taken.")

    def descend(self, y: Tensor, lr: Rate, weight_decay: Rate) -> None:
        """Takes a plain SGD step in place: y −= lr·(g + weight_decay·y).

        An engine may do this without ever storing the whole gradient g.
        """
        add_scaled(y, add_scaled(self(y), y, weight_decay), lr, -1)

    def add_to_loss(self, term: Callable[[Forward], Tensor]) -> None:
        """Adds `term` to the loss, so that later calls return the gradient of the sum."""
        raise InputError(NO_FORWARD)


class Packing(ABC):
    """A lossless encoding that sends a special vector, such as a sparse one, in fewer bytes.

    Any rounding or dropping of values belongs in `Algorithm.finish`, before the vector is packed. A
    packing must also be able to encode a vector of zeros.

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
    """Whether the algorithm's uploads are certain to have the form that this packing needs.

    If so, a simulation only counts the bytes, and skips the packing itself.
    """

    @abstractmethod
    def nbytes(self, like: Tensor) -> int:
        """Returns the size in bytes of any packed vector with the length and dtype of `like`."""

    @abstractmethod
    def pack(self, values: Tensor) -> Tensor:
        """Returns one worker's `values` as bytes, or raises an `InputError` if they do not fit."""

    @abstractmethod
    def add(self, messages: Tensor, total: Tensor) -> Tensor:
        """Unpacks each row of `messages`, adds it to `total` in place, and returns `total`.

        `messages` has shape `[workers, nbytes]`, and its rows must be added in order.
        """


@dataclass(frozen=True)
class Asynchrony:
    """How many clients train at any time, and how slow the slow ones are."""

    concurrency: int | None
    delays: Literal["mild", "large"]


@dataclass(frozen=True, kw_only=True)
class Algorithm(WithLayout, ABC):
    """The base class of every algorithm, which defines what the server and the workers do.

    A subclass is a frozen dataclass whose fields are its settings. Once it defines `step`, `finish`
    and `apply`, it runs in `simulate`, in `LocalOptimizer` and on Flower. If an algorithm only
    pairs a worker rule with a server rule, subclass `LocalSteps`, which needs less code. A round
    calls the algorithm's methods, or hooks, in this order:

        broadcast                 on the server
        start, which calls begin  on each worker, or a stack of them
        step                      once a batch; most call prepare, which calls clip
        added_loss                within each gradient, if it is overridden
        finish                    on each worker
        apply                     on the server, with the weighted mean of the uploads
        apply_uploads             in place of apply, with each upload, if it is overridden

    `simulate`, `LocalOptimizer` and Flower all call whichever hooks a subclass overrides. A hook
    may run more than once, run on dummy data, or be recorded once and replayed. It must therefore
    change nothing but the worker, state or gradient that it is given. A setting cannot have the
    same name as a hook.

    Outside `added_loss`, an algorithm knows nothing of models, data or transport. All D trainable
    values form one flat vector, and a state is a dict of such tensors. A tensor has shape `[D]` for
    one worker or `[C, D]` for a stack of C workers, so reduce over the last axis only.

    To work by layer, use `round.layout.views(vector)`. A hook that is given no round, such as
    `init_server`, finds the same layout in `self.layout` if the class sets `needs_layout = True`.

    Args:
        lr: The workers take their local steps at this learning rate.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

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

    asks_for: ClassVar[tuple[str, ...]] = ()
    """Which of a `Worker`'s `client`, `examples` and `full_loss` the hooks read."""
    counts_equally: ClassVar[bool] = False
    """Whether every client has the same weight in the mean, whatever `weighting` says."""
    needs_everyone: ClassVar[bool] = False
    """Whether every client must take part in every round."""
    steps_on_server: ClassVar[bool] = False
    """Whether workers only gather gradients, so that their model never moves."""
    pools_memory: ClassVar[bool] = False
    """Whether the server's state is the mean of all clients' memory, as in SCAFFOLD.

    If so, that mean becomes wrong when a client leaves for good.
    """
    has_server_model: ClassVar[bool] = True
    """Whether the server's model is worth scoring.

    If it is not, a simulation reports the mean score of the models from `client_weights`.
    """
    can_overlap: ClassVar[bool] = True
    """Whether a worker may begin a round from its own model, and move to the server's later.

    The flag covers only the `start`, `begin` and `broadcast` of the class that sets it. A subclass
    that overrides one of those hooks must set the flag again to allow `overlap`. It may do so if
    what it sets up does not depend on the server.
    """

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_given"] = frozenset(settings)
        return self

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_no_hook_is_hidden(self)
        _check_declarations(self)

    def was_given(self, setting: str) -> bool:
        """Returns whether `setting` was passed to the constructor, even with its default value.

        An inner optimizer, `TrainingArguments` and a Flower config each have a learning rate too.
        This method lets fewsync refuse a conflict, instead of ignoring a rate that you wrote. Note
        that `dataclasses.replace` passes every setting.
        """
        return setting in vars(self)["_given"]

    @property
    def asynchrony(self) -> Asynchrony | None:
        """How clients train asynchronously, or None if the server waits for its whole cohort."""
        return None

    @property
    def only_descends(self) -> bool:
        """Whether `step` only calls `Gradient.descend`, which lets a driver defer the step."""
        return False

    def search_space(self) -> dict[str, tuple[float, float]]:
        """Returns a likely (low, high) range for each setting that a comparison should tune.

        The most important setting comes first.
        """
        return {"lr": (self.lr / 10, self.lr * 10)}

    # The server.

    def init_server(self, x: Tensor) -> State:
        """Returns the server's state before round 1, given the initial model `x`."""
        return {}

    def broadcast(self, state: State, round: Round) -> State:
        """Returns the tensors that the server sends with the model in this `round`.

        They come from the server's `state`, and workers find them in `worker.received`.
        """
        return {}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        """Takes the server's step, which updates the model `x` and `state` in place.

        `mean` is the weighted mean of the uploads that `finish` returned in this `round`. The
        algorithm may overwrite or keep its tensors.
        """
        raise NotImplementedError

    def apply_uploads(
        self, x: Tensor, state: State, uploads: Sequence[Upload], round: Round
    ) -> None:
        """Takes the server's step from the single `uploads`, which are sorted by client.

        Override this instead of `apply` if the mean is not enough. The server then holds a whole
        cohort in memory, and refuses `privacy` and an `aggregator`. An entry of `state` is copied
        only if the step reads it, so a table with an entry for each client costs little time.

        The default calls `apply` with the weighted mean, so an override may filter or change the
        uploads and then pass them on.
        """
        total = sum(upload.weight for upload in uploads)
        mean = {name: torch.zeros_like(value) for name, value in uploads[0].tensors.items()}
        for upload in uploads:
            for name, value in upload.tensors.items():
                mean[name].add_(value, alpha=upload.weight / total)
        self.apply(x, state, mean, round)

    def describe(self, state: State) -> dict[str, float]:
        """Returns statistics of the server's `state`, for the history of a run with diagnostics."""
        return {}

    # A worker.

    def init_memory(self, x: Tensor) -> State:
        """Returns a client's initial `worker.memory`, given the first model `x` that it receives.

        By default a client remembers nothing.
        """
        return {}

    def step_limit(self, round: Round) -> int | None:
        """Returns the most steps that a worker may take in this `round`, or None for no limit."""
        return None

    def start(self, y: Tensor, x: Tensor, received: State, memory: State, round: Round) -> Worker:
        """Copies `x` into the local model `y`, makes a `Worker`, and calls `begin` on it.

        `Worker` describes the arguments, and `y` may be a stack of models. To set up a round,
        override `begin` rather than this method.
        """
        if y.dim() > x.dim():
            x = x.expand_as(y)
            received = {
                name: value.expand(len(y), *value.shape) for name, value in received.items()
            }
        worker = Worker(x, y.copy_(x), received, memory, round)
        self.begin(worker)
        return worker

    def begin(self, worker: Worker) -> None:
        """Sets up `worker.state` before the round's first step."""

    @abstractmethod
    def step(self, worker: Worker, gradient: Gradient) -> None:
        """Takes one local step, which moves `worker.y` using the batch's `gradient`."""

    @abstractmethod
    def finish(self, worker: Worker) -> State:
        """Updates `worker.memory`, and returns the tensors that the worker uploads.

        The upload may overwrite `worker.y` and reuse its storage, as `worker.y.sub_(worker.x)`
        does.
        """

    def packings(self) -> dict[str, Packing]:
        """Returns a `Packing` for each entry of the upload that is sent packed, by name.

        The `compression` setting does not apply to those entries.
        """
        return {}

    def added_loss(self, worker: Worker, forward: Forward) -> Tensor:
        """Returns a term that is added to the loss whenever `worker` computes a gradient.

        Use `forward` to run the model on the batch. The loss that the history reports does not
        include this term.
        """
        return worker.y.new_zeros(())

    def client_weights(self, x: Tensor, memory: State) -> Tensor:
        """Returns the weights that a client with this `memory` uses, given the server's `x`.

        The client is scored with these weights. The caller does not change them.
        """
        return x

    def prepare(self, g: Tensor, at: Tensor, round: Round) -> Tensor:
        """Clips the gradient `g` and adds the `round`'s weight decay, in place, and returns `g`.

        `at` holds the weights that decay, which are usually those where `g` was computed.
        """
        return add_scaled(self.clip(g, round), at, round.weight_decay)

    def clip(self, g: Tensor, round: Round) -> Tensor:
        """Clips each coordinate of `g` and then its norm, in place, and returns `g`.

        If `round.on_clip` is set, it is called with the fraction of coordinates that changed.
        """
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
    """Returns whether `algorithm` overrides any of these `hooks` of the class `base`."""
    return any(
        callable(own := getattr(algorithm, hook))
        and getattr(own, "__func__", None) is not getattr(base, hook)
        for hook in hooks
    )


def changes_gradients(algorithm: Algorithm) -> bool:
    """Returns whether `prepare` does more than add weight decay.

    If it does not, a fast path may skip it.
    """
    clips = algorithm.clip_value is not None or algorithm.clip_norm is not None
    return clips or overrides(algorithm, Algorithm, "prepare", "clip")


def adds_to_loss(algorithm: Algorithm) -> bool:
    return overrides(algorithm, Algorithm, "added_loss")


def takes_uploads(algorithm: Algorithm) -> bool:
    """Returns whether the server needs each client's upload, and not just their mean."""
    return overrides(algorithm, Algorithm, "apply_uploads")


def has_client_models(algorithm: Algorithm) -> bool:
    """Returns whether a client may use other weights than the server's, as in Ditto."""
    return overrides(algorithm, Algorithm, "client_weights")


def sgd_step(algorithm: Algorithm, worker: Worker, gradient: Gradient) -> None:
    """Takes the step y −= lr·g, where g is the gradient after clipping and weight decay."""
    y, round = worker.y, worker.round
    if changes_gradients(algorithm):
        add_scaled(y, algorithm.prepare(gradient(y), y, round), round.lr, -1)
    else:
        gradient.descend(y, round.lr, round.weight_decay)


def _check_declarations(algorithm: Algorithm) -> None:
    """Raises an error if the class has no server step, or asks for an unknown fact."""
    name, asked = type(algorithm).__name__, algorithm.asks_for
    if not overrides(algorithm, Algorithm, "apply", "apply_uploads"):
        raise TypeError(f"{name} must define apply or apply_uploads.")
    if not set(asked) <= set(FACTS):
        raise InputError(f"{name}.asks_for must be a tuple of names from {FACTS}, not {asked!r}.")


def _check_no_hook_is_hidden(algorithm: Algorithm) -> None:
    """Raises an `InputError` if a setting has the name of one of the algorithm's methods."""
    members = (member for cls in type(algorithm).__mro__ for member in vars(cls).items())
    hooks = [name for name, value in members if isfunction(value) and not name.startswith("_")]
    hidden = [hook for hook in hooks if not callable(getattr(algorithm, hook))]
    if not hidden and not isinstance(algorithm.asynchrony, Asynchrony | None):
        hidden = ["asynchrony"]
    if hidden:
        raise InputError(
            f"{type(algorithm).__name__} has a setting called {hidden[0]}, which hides the hook of "
            "that name. Give the setting another name."
        )
