"""Algorithms that correct the workers' gradients, so that clients do not drift apart."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, add_scaled
from fewsync.core.settings import Fraction, NonNegative
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedProx(Algorithm):
    """Takes local SGD steps that are pulled back towards the server's model (Li et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·(g + μ·(y − x))
        each round   x += η·mean(y − x)

    Args:
        lr: The workers take their local steps at this learning rate.
        mu: μ is the strength of the pull. With 0, this is FedAvg.
        server_lr: η is the server's learning rate.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedProx(lr=0.1, mu=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Li et al.
    """

    mu: NonNegative = 0.01
    server_lr: NonNegative = 1.0

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"mu": (0.001, 1), "server_lr": (0.32, 3.2)}

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        g = self.prepare(gradient(y), y, round)
        add_scaled(y, g.add_(y, alpha=self.mu).sub_(worker.x, alpha=self.mu), round.lr, -1)

    def finish(self, worker: Worker) -> State:
        return {"delta": worker.y.sub_(worker.x)}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        x.add_(mean["delta"], alpha=self.server_lr)


@dataclass(frozen=True, kw_only=True)
class SCAFFOLD(Algorithm):
    """Corrects local SGD with control variates on the clients and server (Karimireddy et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·(g − cᵢ + c)
        each round   cᵢ += (x − y) / (the sum of the steps' rates) − c
                     x += η·mean(y − x)
                     c = the mean of all clients' cᵢ

    The control variate cᵢ estimates client i's gradient, and the client keeps it between rounds.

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
        >>> algorithm = fewsync.SCAFFOLD(lr=0.1)
        >>> model = torch.nn.Linear(3, 3)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=5, clients_per_round=2)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Karimireddy et al.
    """

    server_lr: NonNegative = 1.0

    pools_memory = True

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"server_lr": (0.32, 3.2)}

    def init_server(self, x: Tensor) -> State:
        return {"c": torch.zeros_like(x)}

    def init_memory(self, x: Tensor) -> State:
        return {"c": torch.zeros_like(x)}

    def broadcast(self, state: State, round: Round) -> State:
        return {"c": state["c"]}

    def begin(self, worker: Worker) -> None:
        worker.state = {
            "correction": worker.received["c"] - worker.memory["c"],
            "rates": torch.zeros_like(worker.y[..., :1]),
        }

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        g = self.prepare(gradient(y), y, round)
        add_scaled(y, g.add_(worker.state["correction"]), round.lr, -1)
        worker.state["rates"] = worker.state["rates"] + round.lr

    def finish(self, worker: Worker) -> State:
        delta, rates = worker.y.sub_(worker.x), worker.state["rates"]
        change = torch.addcdiv(worker.received["c"], delta, rates).neg_()
        change.masked_fill_(rates == 0, 0)
        worker.memory["c"].add_(change)
        return {"delta": delta, "c": change}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        x.add_(mean["delta"], alpha=self.server_lr)
        state["c"].add_(mean["c"], alpha=round.share())


@dataclass(frozen=True, kw_only=True)
class FedDyn(Algorithm):
    """Adds a regulariser that aligns each client's optimum with the global one (Acar et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·(g + α·(y − x + hᵢ))
        each round   hᵢ += y − x
                     h = the mean of all clients' hᵢ
                     x += mean(y − x) + h

    Client i keeps hᵢ from round to round.

    Args:
        lr: The workers take their local steps at this learning rate.
        alpha: α is the strength of the regulariser.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedDyn(lr=0.1, alpha=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Acar et al. The formulas follow their code.
    """

    alpha: NonNegative = 0.01

    pools_memory = True

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"alpha": (0.001, 0.1)}

    def init_server(self, x: Tensor) -> State:
        return {"h": torch.zeros_like(x)}

    def init_memory(self, x: Tensor) -> State:
        return {"h": torch.zeros_like(x)}

    def begin(self, worker: Worker) -> None:
        worker.state = {"centre": worker.x - worker.memory["h"]}

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        g = self.prepare(gradient(y), y, round).add_(y, alpha=self.alpha)
        add_scaled(y, g.sub_(worker.state["centre"], alpha=self.alpha), round.lr, -1)

    def finish(self, worker: Worker) -> State:
        delta = worker.y.sub_(worker.x)
        worker.memory["h"].add_(delta)
        return {"delta": delta}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        state["h"].add_(mean["delta"], alpha=round.share())
        x.add_(mean["delta"]).add_(state["h"])


@dataclass(frozen=True, kw_only=True)
class FedCM(Algorithm):
    """Mixes the previous cohort's mean direction into each local step (Xu et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·(α·g + (1−α)·d)
        each round   d = mean((x − y) / (the sum of the steps' rates))
                     x += η·mean(y − x)

    Args:
        lr: The workers take their local steps at this learning rate.
        alpha: α is the weight of the worker's own gradient. With 1, this is FedAvg.
        server_lr: η is the server's learning rate.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedCM(lr=0.1, alpha=0.1)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Xu et al.
    """

    alpha: Fraction = 0.1
    server_lr: NonNegative = 1.0

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"alpha": (0.01, 1)}

    def init_server(self, x: Tensor) -> State:
        return {"d": torch.zeros_like(x)}

    def broadcast(self, state: State, round: Round) -> State:
        return {"d": state["d"]}

    def begin(self, worker: Worker) -> None:
        worker.state = {"rates": torch.zeros_like(worker.y[..., :1])}

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        direction = self.prepare(gradient(y), y, round).lerp_(worker.received["d"], 1 - self.alpha)
        add_scaled(y, direction, round.lr, -1)
        worker.state["rates"] = worker.state["rates"] + round.lr

    def finish(self, worker: Worker) -> State:
        delta, rates = worker.y.sub_(worker.x), worker.state["rates"]
        return {"delta": delta, "d": (delta / -rates).masked_fill_(rates == 0, 0)}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        x.add_(mean["delta"], alpha=self.server_lr)
        state["d"] = mean["d"]
