"""Momentum or Adam on the workers (Cheng and Glasgow, arXiv 2409.13155), and what builds on it."""

from dataclasses import dataclass, replace

import torch

from fewsync import rules
from fewsync.algorithms.interface import Gradient, Worker, add_scaled
from fewsync.algorithms.local_steps import LocalSteps, StatePolicy
from fewsync.core.settings import Count, Decay, Fraction, NonNegative, Positive
from fewsync.rules.adam import average_square


def _decoupled_step(algorithm: LocalSteps, worker: Worker, gradient: Gradient) -> None:
    """The weight decay joins after the rule, and so stays out of the moments."""
    y, round = worker.y, worker.round
    g = algorithm.prepare(gradient(y), y, replace(round, weight_decay=0.0))
    direction = algorithm._worker_rule.update(g, worker.state)
    add_scaled(y, add_scaled(direction, y, round.weight_decay), round.lr, -1)


@dataclass(frozen=True, kw_only=True)
class LocalSGDM(LocalSteps):
    """SGD with momentum on the workers, the momentum averaged too (Cheng and Glasgow)."""

    beta1: Decay = 0.9

    worker_settings = ("beta1",)

    def worker_rule(self) -> rules.Rule:
        return rules.SGDM(beta1=self.beta1)

    def state_policy(self) -> StatePolicy:
        return "average"


@dataclass(frozen=True, kw_only=True)
class LocalAdam(LocalSteps):
    """Adam on the workers, both moments averaged too (Cheng and Glasgow).

    Without `bias_correction`, early steps are several times larger than `torch.optim.Adam`'s.
    `weight_decay` joins the gradient, as in that optimizer. With `decoupled_weight_decay` it is
    AdamW's, which is the one to use with settings that were tuned for AdamW.
    """

    lr: NonNegative = 1e-3
    beta1: Decay = 0.9
    beta2: Fraction = 0.999
    lam: Positive = 1e-8
    bias_correction: bool = False
    decoupled_weight_decay: bool = False

    worker_settings = ("beta1", "beta2", "lam", "bias_correction", "decoupled_weight_decay")

    def worker_rule(self) -> rules.Rule:
        return rules.SmoothAdam(
            beta1=self.beta1, beta2=self.beta2, lam=self.lam, bias_correction=self.bias_correction
        )

    def state_policy(self) -> StatePolicy:
        return "average"

    def step(self, worker: Worker, gradient: Gradient) -> None:
        if self.decoupled_weight_decay:
            _decoupled_step(self, worker, gradient)
        else:
            super().step(worker, gradient)


@dataclass(frozen=True, kw_only=True)
class LocalAdamom(LocalAdam):
    """Local Adam's workers under FedAdamom's server. Unpublished."""

    server_beta2: Decay = 0.05
    eps: Fraction = 1e-3

    def server_rule(self) -> rules.Rule:
        return rules.Adamom(beta2=self.server_beta2, eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class DESLOC(LocalAdam):
    """Local Adam that averages its moments less often than the model (Iacob et al.)."""

    u_every: Count = 3
    v_every: Count = 6

    needs_everyone = True

    def state_policy(self) -> StatePolicy:
        return "keep"

    def averages(self, name: str, round_number: int) -> bool:
        return round_number % (self.v_every if name == "v" else self.u_every) == 0


@dataclass(frozen=True, kw_only=True)
class AdamWSteps(LocalSteps):
    """AdamW on the workers, each with its own state."""

    lr: NonNegative = 1e-3
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Positive = 1e-8

    worker_settings = ("beta1", "beta2", "eps")

    def worker_rule(self) -> rules.Rule:
        return rules.Adam(beta1=self.beta1, beta2=self.beta2, eps=self.eps, bias_correction=True)

    def state_policy(self) -> StatePolicy:
        return "keep"

    def step(self, worker: Worker, gradient: Gradient) -> None:
        _decoupled_step(self, worker, gradient)


@dataclass(frozen=True, kw_only=True)
class DiLoCo(AdamWSteps):
    """AdamW on the workers, each with its own state; Nesterov on the server (Douillard et al.)."""

    server_lr: NonNegative = 0.7
    momentum: Decay = 0.9

    def server_rule(self) -> rules.Rule:
        return rules.Nesterov(momentum=self.momentum)


@dataclass(frozen=True, kw_only=True)
class FedCAda(LocalSteps):
    """Local Adam with both moments damped in early rounds (Zhou et al.).

    In round t, y −= lr·(u / (1+β1^t)) / (√(v / (1+β2^t)) + ε).
    """

    lr: NonNegative = 1e-3
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    eps: Positive = 1e-8

    worker_settings = ("beta1", "beta2", "eps")

    def worker_rule(self) -> rules.Rule:
        return rules.Adam(beta1=self.beta1, beta2=self.beta2, eps=self.eps)

    def state_policy(self) -> StatePolicy:
        return "average"

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        g = self.prepare(gradient(y), y, round)
        u = worker.state["u"].lerp_(g, 1 - self.beta1)
        v = average_square(worker.state["v"], g, self.beta2)
        root = torch.div(v, 1 + self.beta2**round.number, out=g).sqrt_().add_(self.eps)
        add_scaled(y, torch.div(u, root, out=g), round.lr, -1 / (1 + self.beta1**round.number))
