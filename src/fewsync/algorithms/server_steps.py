"""Algorithms with plain SGD on the workers, whose server works out the length of its own step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, sgd_step
from fewsync.core.settings import NonNegative, Positive
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedNova(Algorithm):
    """Divides each worker's delta by its number of local steps before averaging (Wang et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   x += η·mean(K)·mean((y − x) / K), with K a worker's steps

    If all workers take the same number of steps, FedNova equals FedAvg.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedNova(lr=0.1)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Wang et al.
    """

    server_lr: NonNegative = 1.0

    can_overlap = True

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"server_lr": (0.32, 3.2)}

    def begin(self, worker: Worker) -> None:
        worker.state = {"steps": torch.zeros_like(worker.y[..., :1])}

    def step(self, worker: Worker, gradient: Gradient) -> None:
        sgd_step(self, worker, gradient)
        worker.state["steps"].add_(1)

    def finish(self, worker: Worker) -> State:
        steps = worker.state["steps"]
        return {"delta": worker.y.sub_(worker.x).div_(steps), "steps": steps}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        x.addcmul_(mean["delta"], mean["steps"], value=self.server_lr)


@dataclass(frozen=True, kw_only=True)
class FedExP(Algorithm):
    """Lengthens the server's step when the workers disagree (Jhunjhunwala et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   D = mean(y − x)
                     x += max(1, mean‖y − x‖² / (2·(‖D‖² + ε)))·D

    The paper evaluates the mean of the server's last two models. fewsync evaluates the last model,
    as it does for every algorithm.

    Args:
        lr: The workers take their local steps at this learning rate.
        eps: The larger ε is, the nearer the step stays to FedAvg's.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedExP(lr=0.1)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Jhunjhunwala et al.
    """

    eps: Positive = 1e-3

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"eps": (1e-4, 1e-2)}

    def step(self, worker: Worker, gradient: Gradient) -> None:
        sgd_step(self, worker, gradient)

    def finish(self, worker: Worker) -> State:
        delta = worker.y.sub_(worker.x)
        return {"delta": delta, "squared_norm": delta.square().sum(-1, keepdim=True)}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        agreed = mean["delta"].square().sum(-1, keepdim=True)
        x.addcmul_(mean["delta"], (mean["squared_norm"] / (2 * (agreed + self.eps))).clamp_(min=1))
