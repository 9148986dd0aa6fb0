"""Cheng and Glasgow's baselines, which spend all of a round's gradients on one server step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync import rules
from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, add_scaled
from fewsync.algorithms.local_steps import fitted
from fewsync.core.settings import Decay, Fraction, NonNegative, Positive
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class MinibatchSGD(Algorithm):
    """Takes one SGD step a round, on the mean of all the gradients computed in that round.

    This is a fair baseline for `FedAvg`, because it uses as many gradients and rounds.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    take g at y = x
        each round   G = the mean of all those gradients, clipped and with weight decay
                     x −= lr·G

    Args:
        lr: The server steps at this learning rate.
        clip_value: Each coordinate of the mean gradient is clamped to ± this value.
        clip_norm: After clamping, the mean gradient is scaled down to at most this norm, taken over
            the whole model.
        weight_decay: After clipping, this multiple of the weights is added to the mean gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.MinibatchSGD(lr=0.1)
        >>> model = torch.nn.Linear(3, 3)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=5, local_steps=2)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """

    steps_on_server = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rule().needs_layout:  # Making the rule also checks its settings.
            vars(self)["needs_layout"] = True

    def rule(self) -> rules.Rule:
        """Returns the rule that turns the mean gradient into the server's direction."""
        return rules.SGD()

    def init_server(self, x: Tensor) -> State:
        return fitted(self.rule(), self).init(x)

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        g = self.prepare(mean["gradient"], x, round)
        add_scaled(x, fitted(self.rule(), self).update(g, state), round.lr, -1)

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
    """Takes one momentum step a round, on the mean of all the gradients computed in that round.

    This is a fair baseline for `LocalSGDM`, because it uses the same rule, and as many gradients
    and rounds.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    take g at y = x
        each round   G = the mean of all those gradients, clipped and with weight decay
                     u = β1·u + (1−β1)·G
                     x −= lr·u

    Args:
        lr: The server steps at this learning rate.
        beta1: β1 is the decay of u, the running mean of G.
        clip_value: Each coordinate of the mean gradient is clamped to ± this value.
        clip_norm: After clamping, the mean gradient is scaled down to at most this norm, taken over
            the whole model.
        weight_decay: After clipping, this multiple of the weights is added to the mean gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.MinibatchSGDM(lr=0.1)
        >>> model = torch.nn.Linear(3, 3)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=5, local_steps=2)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """

    beta1: Decay = 0.9

    def rule(self) -> rules.Rule:
        return rules.SGDM(beta1=self.beta1)


@dataclass(frozen=True, kw_only=True)
class MinibatchAdam(MinibatchSGD):
    """Takes one Adam step a round, on the mean of all the gradients computed in that round.

    This is a fair baseline for `LocalAdam`, because it uses the same rule, and as many gradients
    and rounds.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    take g at y = x
        each round   G = the mean of all those gradients, clipped and with weight decay
                     u = β1·u + (1−β1)·G
                     v = β2·v + (1−β2)·G²
                     x −= lr·u / √(v + λ²)

    Args:
        lr: The server steps at this learning rate.
        beta1: β1 is the decay of u, the running mean of G.
        beta2: β2 is the decay of v, the running mean of G².
        lam: λ keeps the denominator away from zero.
        bias_correction: If true, u is divided by 1 − β1^t and v by 1 − β2^t in step t.
        clip_value: Each coordinate of the mean gradient is clamped to ± this value.
        clip_norm: After clamping, the mean gradient is scaled down to at most this norm, taken over
            the whole model.
        weight_decay: After clipping, this multiple of the weights is added to the mean gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.MinibatchAdam(lr=0.01)
        >>> model = torch.nn.Linear(3, 3)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=5, local_steps=2)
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

    def rule(self) -> rules.Rule:
        return rules.SmoothAdam(
            beta1=self.beta1, beta2=self.beta2, lam=self.lam, bias_correction=self.bias_correction
        )
