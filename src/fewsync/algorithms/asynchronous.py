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
    """Clients that train at any time. By default one cohort, which is synchronous."""
    delays: Literal["mild", "large"] = "mild"

    @property
    def asynchrony(self) -> Asynchrony:
        return Asynchrony(self.concurrency, self.delays)


@dataclass(frozen=True, kw_only=True)
class FADAS(_Buffered, FedAdam):
    """Asynchronous, with AMSGrad on the server (Wang et al.).

    With `delay_adaptive`, a largest staleness s above `max_delay` divides the server's rate by s.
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
    """Asynchronous FedAvg that scales an update of staleness s by (1+s)^−p (Nguyen et al.)."""

    staleness_power: NonNegative = 0.5

    def finish(self, worker: Worker) -> State:
        upload = super().finish(worker)
        upload["delta"].mul_((1 + worker.round.staleness) ** -self.staleness_power)
        return upload
