"""Algorithms whose server steps as soon as enough updates have arrived, however stale."""

from dataclasses import dataclass
from typing import Literal

from fewsync import rules
from fewsync.algorithms.interface import Asynchrony, Round, Worker
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.algorithms.server_optimizers import FedAdam
from fewsync.core.settings import Count, NonNegative, Positive
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class _Buffered(LocalSteps):
    concurrency: Count | None = None
    delays: Literal["mild", "large"] = "mild"

    @property
    def asynchrony(self) -> Asynchrony:
        return Asynchrony(self.concurrency, self.delays)


@dataclass(frozen=True, kw_only=True)
class FADAS(_Buffered, FedAdam):
    """Asynchronous, with AMSGrad on the server (Wang et al.).

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    y −= lr·g
        each round   D = mean(y − the x that the worker was handed)
                     m = β1·m + (1−β1)·D
                     v = β2·v + (1−β2)·D²
                     x += η·m / (√(the largest v so far) + ε)

    Updates arrive as they do for `FedBuff`.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        beta1: β1, the decay of m, the running mean of D.
        beta2: β2, the decay of v, the running mean of D².
        eps: ε. The larger it is, the less the step adapts.
        bias_correction: Whether to divide m by 1 − β1^t and v by 1 − β2^t in round t.
        initial_v: The value that v starts from.
        concurrency: The clients that train at any time. By default one cohort, which is
            synchronous.
        delays: "mild" or "large", as for `FedBuff`.
        delay_adaptive: Whether to divide η by the cohort's largest staleness, if that is above
            `max_delay`.
        max_delay: The staleness up to which η is left as it is.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FADAS(concurrency=4, delay_adaptive=True)
        >>> model = torch.nn.Linear(3, 3)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=20, clients_per_round=2)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Wang et al., ICML 2024. The rule follows their code.
    """

    server_lr: NonNegative = 1e-3
    eps: Positive = 1e-8
    delay_adaptive: bool = False
    max_delay: NonNegative = 1

    def server_rule(self) -> rules.Rule:
        return self._configured(rules.AMSGrad)

    def server_rate(self, round: Round) -> float:
        late = self.delay_adaptive and round.staleness > self.max_delay
        return self.server_lr / round.staleness if late else self.server_lr


@dataclass(frozen=True, kw_only=True)
class FedBuff(_Buffered):
    """Asynchronous FedAvg that scales an update of staleness s by (1+s)^−p (Nguyen et al.).

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    y −= lr·g
        each round   x += η·mean((1+s)^−p·(y − the x that the worker was handed))

    Each client trains from the x, and at the rate, that it was handed. When `clients_per_round`
    updates have arrived, the server steps, and then refills the free places from the idle clients.
    An update's staleness is the number of server steps that it missed. A client that drops out
    takes its place in the cohort, and adds nothing.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        concurrency: The clients that train at any time. By default one cohort, which is
            synchronous.
        delays: How slow the slowest 8% of the clients are. A job of theirs lasts 5 to 8 units of
            virtual time if "mild", and 50 to 80 if "large". For 64% of the clients it lasts 1 to 2,
            and for the rest 3 to 5. A client keeps its class, and each job's length is uniform.
        staleness_power: p. With 0, stale updates count in full.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedBuff(concurrency=4)
        >>> model = torch.nn.Linear(3, 3)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=20, clients_per_round=2)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Nguyen et al.
    """

    staleness_power: NonNegative = 0.5

    def finish(self, worker: Worker) -> State:
        upload = super().finish(worker)
        upload["delta"].mul_((1 + worker.round.staleness) ** -self.staleness_power)
        return upload
