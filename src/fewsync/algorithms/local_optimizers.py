"""Algorithms with momentum or Adam on the workers, after Cheng and Glasgow (arXiv 2409.13155)."""

from dataclasses import dataclass, replace

import torch

from fewsync import rules
from fewsync.algorithms.interface import Gradient, Worker, add_scaled
from fewsync.algorithms.local_steps import LocalSteps, StatePolicy
from fewsync.core.settings import Count, Decay, Fraction, NonNegative, Positive
from fewsync.rules.adam import average_square


def _decoupled_step(algorithm: LocalSteps, worker: Worker, gradient: Gradient) -> None:
    """Takes a step with weight decay added after the rule, so that it stays out of the moments."""
    y, round = worker.y, worker.round
    g = algorithm.prepare(gradient(y), y, replace(round, weight_decay=0.0))
    direction = algorithm._worker_rule.update(g, worker.state)
    add_scaled(y, add_scaled(direction, y, round.weight_decay), round.lr, -1)


@dataclass(frozen=True, kw_only=True)
class LocalSGDM(LocalSteps):
    """Runs SGD with momentum on the workers, and averages the momentum too (Cheng and Glasgow).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     y −= lr·u
        each round   x += η·mean(y − x)
                     u = mean(u)

    The server hands u to the next cohort.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: β1 is the decay of u, the running mean of g.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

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
    """Runs Adam on the workers, and averages both moments too (Cheng and Glasgow).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     v = β2·v + (1−β2)·g²
                     y −= lr·u / √(v + λ²)
        each round   x += η·mean(y − x)
                     u = mean(u),  v = mean(v)

    The server hands u and v to the next cohort. Without `bias_correction`, early steps are several
    times larger than those of `torch.optim.Adam`. With `bias_correction` and a single worker, the
    steps match those of `torch.optim.Adam`.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: β1 is the decay of u, the running mean of g.
        beta2: β2 is the decay of v, the running mean of g².
        lam: λ keeps the denominator away from zero.
        bias_correction: If true, u is divided by 1 − β1^t and v by 1 − β2^t in step t.
        decoupled_weight_decay: If true, the weight decay does not enter u and v, as in AdamW. Turn
            this on with settings that were tuned for AdamW.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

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
    """Runs Local Adam on the workers and FedAdamom on the server. This pairing is unpublished.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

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
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: β1 is the decay of u, the running mean of g.
        beta2: β2 is the decay of v, the running mean of g².
        lam: λ keeps the denominator away from zero.
        bias_correction: If true, u is divided by 1 − β1^t and v by 1 − β2^t in step t.
        decoupled_weight_decay: If true, the weight decay does not enter u and v, as in AdamW. Turn
            this on with settings that were tuned for AdamW.
        server_beta2: γ is the decay of s. It is `FedAdamom`'s `beta2`.
        eps: This ε caps the momentum. No coordinate's momentum on the server exceeds 1 − ε.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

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
    """Runs Local Adam, but averages the moments less often than the model (Iacob et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     v = β2·v + (1−β2)·g²
                     y −= lr·u / √(v + λ²)
        each round   x += η·mean(y − x)
                     u = mean(u), if u_every divides the round's number
                     v = mean(v), if v_every does

    Workers keep their own u and v between averages, so every client must take part in every round.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: β1 is the decay of u, the running mean of g.
        beta2: β2 is the decay of v, the running mean of g².
        lam: λ keeps the denominator away from zero.
        bias_correction: If true, u is divided by 1 − β1^t and v by 1 − β2^t in step t.
        decoupled_weight_decay: If true, the weight decay does not enter u and v, as in AdamW. Turn
            this on with settings that were tuned for AdamW.
        u_every: The first moment u is averaged once in this many rounds.
        v_every: The second moment v is averaged once in this many rounds.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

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
    """The base of algorithms in which each worker runs AdamW and keeps its own moments."""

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
    """Runs AdamW on the workers, and Nesterov momentum on the server (Douillard et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y takes a step of torch.optim.AdamW on g
        each round   D = mean(y − x)
                     m = μ·m + D
                     x += η·(D + μ·m)

    A worker keeps AdamW's moments from round to round, and never sends them.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: AdamW's β1 is the decay of the running mean of g.
        beta2: AdamW's β2 is the decay of the running mean of g².
        eps: AdamW's ε keeps the denominator away from zero.
        momentum: μ is the server's momentum.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: The weights decay at this rate as in AdamW, so the decay does not enter the
            moments.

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
    """Runs Local Adam with both moments damped in early rounds (Zhou et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     v = β2·v + (1−β2)·g²
                     y −= lr·(u / (1+β1^t)) / (√(v / (1+β2^t)) + ε), in round t
        each round   x += η·mean(y − x)
                     u = mean(u),  v = mean(v)

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: β1 is the decay of u, the running mean of g.
        beta2: β2 is the decay of v, the running mean of g².
        eps: ε keeps the denominator away from zero.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedCAda(lr=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Zhou et al., arXiv 2405.11811. The formulas are reconstructed from its abstract and
        summaries.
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
