"""Algorithms that correct the workers' gradients, to keep unlike clients from drifting apart."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, add_scaled
from fewsync.core.settings import Fraction, NonNegative
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedProx(Algorithm):
    """SGD pulled back towards the server's model (Li et al.).

    y −= lr·(g + μ·(y − x)).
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
    """SGD with a control variate on each client and on the server (Karimireddy et al.).

    y −= lr·(g − c_i + c); after the round, c_i += (x − y) / (the sum of the rates) − c.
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
    """A regulariser that makes each client's optimum the federation's (Acar et al.).

    y −= lr·(g + α·(y − x + h_i)); after the round, h_i += y − x. The server's h is the mean of all
    clients' h_i, and x += D + h.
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
    """Each step leans towards the last cohort's mean direction (Xu et al.).

    y −= lr·(α·g + (1−α)·d). The next d is the mean of (x − y) / (the sum of the worker's rates).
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
