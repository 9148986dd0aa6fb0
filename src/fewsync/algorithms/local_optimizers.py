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
    """SGD with momentum on the workers, the momentum averaged too (Cheng and Glasgow).

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     y −= lr·u
        each round   x += η·mean(y − x)
                     u = mean(u)

    The server hands u to the next cohort.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        beta1: β1, the decay of u, the running mean of g.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.LocalSGDM(lr=0.1, beta1=0.9)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """

    beta1: Decay = 0.9

    worker_settings = ("beta1",)

    def worker_rule(self) -> rules.Rule:
        return rules.SGDM(beta1=self.beta1)

    def state_policy(self) -> StatePolicy:
        return "average"


@dataclass(frozen=True, kw_only=True)
class LocalAdam(LocalSteps):
    """Adam on the workers, both moments averaged too (Cheng and Glasgow).

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     v = β2·v + (1−β2)·g²
                     y −= lr·u / √(v + λ²)
        each round   x += η·mean(y − x)
                     u = mean(u),  v = mean(v)

    The server hands u and v to the next cohort. Without `bias_correction`, early steps are several
    times larger than those of `torch.optim.Adam`. With it and one worker, the two agree.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        beta1: β1, the decay of u, the running mean of g.
        beta2: β2, the decay of v, the running mean of g².
        lam: λ, which keeps the denominator from zero.
        bias_correction: Whether to divide u by 1 − β1^t and v by 1 − β2^t in step t.
        decoupled_weight_decay: Whether the weight decay stays out of u and v, as AdamW's does. Use
            it with settings that were tuned for AdamW.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.LocalAdam(lr=0.01, clip_value=1.0)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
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
    """Local Adam's workers under FedAdamom's server. Unpublished.

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     v = β2·v + (1−β2)·g²
                     y −= lr·u / √(v + λ²)
        each round   D = mean(y − x),  u = mean(u),  v = mean(v)
                     s = γ·s + (1−γ)·D²
                     b = clamp(1 − s / mean(s), 0, 1−ε)
                     m = b·m + (1−b)·D
                     x += η·m

    mean(s) is one number for the whole model.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        beta1: β1, the decay of u, the running mean of g.
        beta2: β2, the decay of v, the running mean of g².
        lam: λ, which keeps the denominator from zero.
        bias_correction: Whether to divide u by 1 − β1^t and v by 1 − β2^t in step t.
        decoupled_weight_decay: Whether the weight decay stays out of u and v, as AdamW's does. Use
            it with settings that were tuned for AdamW.
        server_beta2: γ, the decay of s. It is `FedAdamom`'s `beta2`.
        eps: ε. No coordinate's momentum on the server exceeds 1 − ε.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.LocalAdamom(lr=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.

        Hou et al., *FedAdamom: Adaptive Momentum for Improved Generalization in Federated
        Optimization*, CVPR 2026.
    """

    server_beta2: Decay = 0.05
    eps: Fraction = 1e-3

    def server_rule(self) -> rules.Rule:
        return rules.Adamom(beta2=self.server_beta2, eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class DESLOC(LocalAdam):
    """Local Adam that averages its moments less often than the model (Iacob et al.).

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     v = β2·v + (1−β2)·g²
                     y −= lr·u / √(v + λ²)
        each round   x += η·mean(y − x)
                     u = mean(u), if u_every divides the round's number
                     v = mean(v), if v_every does

    Workers keep their own u and v in between, so every client must be in every round.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        beta1: β1, the decay of u, the running mean of g.
        beta2: β2, the decay of v, the running mean of g².
        lam: λ, which keeps the denominator from zero.
        bias_correction: Whether to divide u by 1 − β1^t and v by 1 − β2^t in step t.
        decoupled_weight_decay: Whether the weight decay stays out of u and v, as AdamW's does. Use
            it with settings that were tuned for AdamW.
        u_every: The rounds from one average of u to the next.
        v_every: The rounds from one average of v to the next.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.DESLOC(lr=0.01, u_every=2, v_every=4)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Iacob et al., arXiv 2505.22549.
    """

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
    """AdamW on the workers, with their own state; Nesterov on the server (Douillard et al.).

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    y takes a step of torch.optim.AdamW on g
        each round   D = mean(y − x)
                     m = μ·m + D
                     x += η·(D + μ·m)

    A worker keeps AdamW's moments from round to round, and never sends them.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        beta1: AdamW's β1, the decay of the running mean of g.
        beta2: AdamW's β2, the decay of the running mean of g².
        eps: AdamW's ε, which keeps the denominator from zero.
        momentum: μ, the server's momentum.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: AdamW's, which stays out of the moments.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.DiLoCo(lr=0.01, server_lr=0.7)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Douillard et al.
    """

    server_lr: NonNegative = 0.7
    momentum: Decay = 0.9

    def server_rule(self) -> rules.Rule:
        return rules.Nesterov(momentum=self.momentum)


@dataclass(frozen=True, kw_only=True)
class FedCAda(LocalSteps):
    """Local Adam with both moments damped in early rounds (Zhou et al.).

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     v = β2·v + (1−β2)·g²
                     y −= lr·(u / (1+β1^t)) / (√(v / (1+β2^t)) + ε), in round t
        each round   x += η·mean(y − x)
                     u = mean(u),  v = mean(v)

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        beta1: β1, the decay of u, the running mean of g.
        beta2: β2, the decay of v, the running mean of g².
        eps: ε, which keeps the denominator from zero.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedCAda(lr=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Zhou et al., arXiv 2405.11811. The rule is reconstructed from its abstract and summaries.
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
