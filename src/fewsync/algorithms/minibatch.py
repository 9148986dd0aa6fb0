"""Cheng and Glasgow's fair baselines: the same gradients and rounds, but one step a round."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync import rules
from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, add_scaled
from fewsync.core.settings import Decay, Fraction, NonNegative, Positive
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class MinibatchSGD(Algorithm):
    """Every gradient of the round is taken at x; their mean is clipped and makes one step."""

    steps_on_server = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rule()  # A rule checks its own settings.

    def rule(self) -> rules.Rule:
        return rules.SGD()

    def init_server(self, x: Tensor) -> State:
        return self.rule().init(x)

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        g = self.prepare(mean["gradient"], x, round)
        add_scaled(x, self.rule().update(g, state), round.lr, -1)

    def begin(self, worker: Worker) -> None:
        y = worker.y
        worker.state = {"sum": torch.zeros_like(y), "count": torch.zeros_like(y[..., :1])}

    def step(self, worker: Worker, gradient: Gradient) -> None:
        worker.state["sum"].add_(gradient(worker.y))
        worker.state["count"].add_(1)

    def finish(self, worker: Worker) -> State:
        return {"gradient": worker.state["sum"].div_(worker.state["count"])}


@dataclass(frozen=True, kw_only=True)
class MinibatchSGDM(MinibatchSGD):
    """Local SGDM's rule, once a round, on the mean of all the round's gradients."""

    beta1: Decay = 0.9

    def rule(self) -> rules.Rule:
        return rules.SGDM(beta1=self.beta1)


@dataclass(frozen=True, kw_only=True)
class MinibatchAdam(MinibatchSGD):
    """Local Adam's rule, once a round, on the mean of all the round's gradients."""

    lr: NonNegative = 1e-3
    beta1: Decay = 0.9
    beta2: Fraction = 0.999
    lam: Positive = 1e-8
    bias_correction: bool = False

    def rule(self) -> rules.Rule:
        return rules.SmoothAdam(
            beta1=self.beta1, beta2=self.beta2, lam=self.lam, bias_correction=self.bias_correction
        )
