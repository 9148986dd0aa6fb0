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
    """Trains asynchronously, with AMSGrad on the server (Wang et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   D = mean(y − the x that the worker was handed)
                     m = β1·m + (1−β1)·D
                     v = β2·v + (1−β2)·D²
                     x += η·m / (√(the largest v so far) + ε)

    Updates arrive as they do for `FedBuff`.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: β1 is the decay of m, the running mean of D.
        beta2: β2 is the decay of v, the running mean of D².
        eps: The larger ε is, the less the step adapts.
        bias_correction: If true, m is divided by 1 − β1^t and v by 1 − β2^t in round t.
        initial_v: The second moment v starts from this value.
        concurrency: This many clients train at any time. The default is the size of one cohort,
            which makes the rounds synchronous.
        delays: This sets how slow the slowest clients are. It is "mild" or "large", as for
            `FedBuff`.
        delay_adaptive: If true, η is divided by the cohort's largest staleness whenever that
            staleness exceeds `max_delay`.
        max_delay: With `delay_adaptive`, η is left unchanged up to this staleness.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FADAS(concurrency=4, delay_adaptive=True)
        >>> model = torch.nn.Linear(3, 3)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=20, clients_per_round=2)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Wang et al., ICML 2024. The formulas follow their code.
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
    """Runs FedAvg asynchronously, and gives stale updates less weight (Nguyen et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   x += η·mean((1+s)^−p·(y − the x that the worker was handed))

    An update's staleness s is the number of server steps that were taken while its client trained.
    Each client keeps the x and the learning rate that it was handed. When `clients_per_round`
    updates have arrived, the server steps, and then starts idle clients in place of those that
    finished. A client that drops out counts towards `clients_per_round`, but adds nothing to the
    mean.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        concurrency: This many clients train at any time. The default is the size of one cohort,
            which makes the rounds synchronous.
        delays: This sets how slow the slowest 8% of the clients are. Their local training lasts 5
            to 8 units of virtual time if "mild", and 50 to 80 if "large". It lasts 1 to 2 units for
            64% of the clients, and 3 to 5 for the rest. A client always stays in the same group,
            and each duration is drawn uniformly from that group's range.
        staleness_power: p sets how fast an update's weight falls with its staleness. With 0, stale
            updates count in full.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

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
