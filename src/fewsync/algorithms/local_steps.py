"""The base of most algorithms, which combines a worker rule, a server rule and a state policy."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NoReturn, TypeAlias

from torch import Tensor

from fewsync.algorithms.interface import (
    Algorithm,
    Gradient,
    Round,
    Worker,
    add_scaled,
    changes_gradients,
    overrides,
)
from fewsync.core.errors import InputError
from fewsync.core.settings import NonNegative
from fewsync.core.state import State, cloned, prefixed, under
from fewsync.rules import SGD, Rule

StatePolicy: TypeAlias = Literal["reset", "keep", "average"]

_SGD = SGD()


def fitted(rule: Rule, algorithm: Algorithm) -> Rule:
    """Returns `rule` with the layout of the `algorithm` that it belongs to, if it needs one."""
    return rule.with_layout(algorithm.layout) if rule.needs_layout else rule


@dataclass(frozen=True, kw_only=True)
class MeanChange(Algorithm):
    """The base of algorithms that define only `step`. The server takes x += η·mean(y − x).

    Here x is the server's model, y is a worker's copy of it, and η is `server_lr`. A comparison
    tunes only `lr`, unless the subclass adds its own settings in `search_space`.
    """

    server_lr: NonNegative = 1.0

    def finish(self, worker: Worker) -> State:
        return {"delta": worker.y.sub_(worker.x)}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        x.add_(mean["delta"], alpha=self.server_lr)


@dataclass(frozen=True, kw_only=True)
class LocalSteps(Algorithm):
    """The base class of algorithms that use one update rule on workers and another on the server.

    A subclass is a frozen dataclass whose fields are its settings. It overrides any of
    `worker_rule`, `server_rule` and `state_policy`. If it overrides none of them, it is FedAvg.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·worker_rule(g)
        each round   x += η·server_rule(mean(y − x))

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True, kw_only=True)
        ... class FedNesterov(fewsync.LocalSteps):
        ...     momentum: float = 0.9
        ...     def server_rule(self):
        ...         return fewsync.rules.Nesterov(momentum=self.momentum)
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = FedNesterov(server_lr=0.5)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True
    """

    server_lr: NonNegative = 1.0

    worker_settings: ClassVar[tuple[str, ...]] = ()
    """The names of the settings that only the worker rule reads, besides `lr` and `weight_decay`.

    A class that sets this, even to ``()``, allows an inner optimizer to replace its `worker_rule`.
    """
    can_overlap = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for rule in (self.worker_rule(), self.server_rule()):
            if not isinstance(rule, Rule):
                raise InputError(f"Expected a rule, such as fewsync.rules.Adam(), not {rule!r}.")
            if rule.needs_layout:
                vars(self)["needs_layout"] = True

    def worker_rule(self) -> Rule:
        """Returns the rule that turns a worker's gradient into a direction, by default SGD."""
        return _SGD

    def server_rule(self) -> Rule:
        """Returns the rule that turns the mean delta into a direction, by default SGD."""
        return _SGD

    def state_policy(self) -> StatePolicy:
        """Returns what happens to the worker rule's state between rounds.

        With "reset", the default, the state starts afresh. With "keep", each client keeps its own.
        With "average", the server averages the state and hands it to the next cohort.
        """
        return "reset"

    def averages(self, name: str, round_number: int) -> bool:
        """Returns whether the worker rule's state `name` is averaged after `round_number`."""
        return self.state_policy() == "average"

    def server_rate(self, round: Round) -> float:
        """Returns the server's learning rate in this `round`, which by default is `server_lr`."""
        return self.server_lr

    def search_space(self) -> dict[str, tuple[float, float]]:
        reach = 10**0.5
        rates = self.server_lr / reach, self.server_lr * reach
        return super().search_space() | {"server_lr": rates}

    def init_server(self, x: Tensor) -> State:
        shared = self._averaged(fitted(self.worker_rule(), self).init(x), 0)
        own = fitted(self.server_rule(), self).init(x)
        return prefixed("server", own) | prefixed("worker", shared)

    def broadcast(self, state: State, round: Round) -> State:
        return self._averaged(under("worker", state), round.number - 1)

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        rule, own = fitted(self.server_rule(), self), under("server", state)
        x.add_(rule.update(mean["delta"], own), alpha=self.server_rate(round))
        state.update(prefixed("server", own) | prefixed("worker", under("worker", mean)))

    def describe(self, state: State) -> dict[str, float]:
        return fitted(self.server_rule(), self).describe(under("server", state))

    def init_memory(self, x: Tensor) -> State:
        return fitted(self.worker_rule(), self).init(x) if self.state_policy() == "keep" else {}

    def begin(self, worker: Worker) -> None:
        carried = worker.memory | cloned(worker.received)
        worker.state = carried or fitted(self.worker_rule(), self).init(worker.y)

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        if self._is_plain_sgd:
            gradient.descend(y, round.lr, round.weight_decay)
        else:
            g = self.prepare(gradient(y), y, round)
            add_scaled(y, self._worker_rule.update(g, worker.state), round.lr, -1)

    def finish(self, worker: Worker) -> State:
        if self.state_policy() == "keep":
            worker.memory = worker.state
        shared = self._averaged(worker.state, worker.round.number)
        return {"delta": worker.y.sub_(worker.x)} | prefixed("worker", shared)

    @property
    def only_descends(self) -> bool:
        hooks = "start", "begin", "step", "added_loss"
        return self._is_plain_sgd and not overrides(self, LocalSteps, *hooks)

    @cached_property
    def _worker_rule(self) -> Rule:
        return fitted(self.worker_rule(), self)

    @cached_property
    def _is_plain_sgd(self) -> bool:
        return type(self.worker_rule()) is SGD and not changes_gradients(self)

    def _averaged(self, state: State, round_number: int) -> State:
        return {name: value for name, value in state.items() if self.averages(name, round_number)}


@dataclass(frozen=True, kw_only=True)
class Composed(LocalSteps):
    """Combines any update rule on the workers with any update rule on the server.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·worker(g)
        each round   x += η·server(mean(y − x))

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        worker: The workers step with this rule, which is one of `fewsync.rules` or a `Rule` of your
            own. The default is plain SGD.
        server: The server steps with this rule. The default is plain SGD.
        state: This says what happens to the worker rule's state between rounds. With "reset", the
            state starts afresh. With "keep", each client keeps its own. With "average", the server
            averages the state and hands it to the next cohort.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> from fewsync import rules
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.Composed(worker=rules.SGDM(), server=rules.Adamom(), state="keep")
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True
    """

    worker: Rule = field(default_factory=SGD)
    server: Rule = field(default_factory=SGD)
    state: StatePolicy = "reset"

    worker_settings = ("worker",)

    def worker_rule(self) -> Rule:
        return self.worker

    def server_rule(self) -> Rule:
        return self.server

    def state_policy(self) -> StatePolicy:
        return self.state


def for_inner_optimizer(algorithm: Algorithm) -> LocalSteps:
    """Returns a copy of `algorithm` without its worker rule, for use with an inner optimizer.

    The inner optimizer takes the local steps, so the rule's state would be stored and sent for
    nothing. An `InputError` is raised if that would ignore a setting that the user passed, or a
    hook that the user wrote.
    """
    name = type(algorithm).__name__
    # An inner AdamW can stand in for a built-in Adam, but not for a rule that works by layer.
    if not isinstance(algorithm, LocalSteps) or (
        algorithm.worker_rule().needs_layout and not _users_class(algorithm, "worker_rule")
    ):
        raise InputError(f"{name} is defined by its workers' step, so it cannot take inner=.")
    if _users_class(algorithm, "step"):
        raise InputError(
            f"{name} overrides step, which the inner optimizer would replace. Leave out inner=, or "
            "move the change to prepare or finish."
        )
    if (cls := _users_class(algorithm, "worker_rule")) and "worker_settings" not in vars(cls):
        raise InputError(
            f"{name} overrides worker_rule, which the inner optimizer would replace. Leave out "
            f"inner=, or to allow it, list that rule's settings in {cls.__name__}.worker_settings."
        )
    settings = ("lr", "weight_decay", *algorithm.worker_settings)
    if twice := [setting for setting in settings if algorithm.was_given(setting)]:
        raise InputError(
            f"The inner optimizer takes the local steps, so {name}'s "
            f"{' and '.join(twice)} would be ignored. Give such settings to the inner one alone, "
            "and make the algorithm from its class, since dataclasses.replace passes them all."
        )
    chosen = algorithm.was_given("state") or _users_class(algorithm, "state_policy")
    if chosen and algorithm.state_policy() == "reset":
        raise InputError(
            f"{name}'s state_policy is 'reset'. An inner optimizer's state can be kept or "
            "averaged, but not reset."
        )
    stripped = copy.copy(algorithm)
    vars(stripped).update(worker_rule=_Replaced, _worker_rule=_Replaced())
    return stripped


def with_state_reset(algorithm: Algorithm) -> Algorithm:
    """Returns `algorithm` with a worker rule whose state starts afresh in each round.

    A state policy that the user has chosen is left as it is.
    """
    if not isinstance(algorithm, LocalSteps) or isinstance(algorithm, Composed):
        return algorithm
    if _users_class(algorithm, "state_policy"):
        return algorithm
    reset = copy.copy(algorithm)
    vars(reset)["state_policy"] = lambda: "reset"
    return reset


def _users_class(algorithm: Algorithm, hook: str) -> type | None:
    """Returns the user's class that defines `hook`, or None if the hook is a built-in one."""
    cls = next(cls for cls in type(algorithm).__mro__ if hook in vars(cls))
    return None if cls.__module__.startswith("fewsync.algorithms.") else cls


class _NoState(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"The algorithm reads worker.state[{name!r}], but with inner= the worker rule has no "
            "state: the inner optimizer holds its own. Leave out inner=."
        )


class _Replaced(SGD):
    """A stateless placeholder for a worker rule that an inner optimizer has replaced."""

    def init(self, x: Tensor) -> State:
        return _NoState()
