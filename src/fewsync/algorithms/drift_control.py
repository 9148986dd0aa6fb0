"""Algorithms that correct the workers' gradients, to keep unlike clients from drifting apart."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, add_scaled
from fewsync.core.settings import NonNegative
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedProx(Algorithm):
    """SGD pulled back towards the server's model (Li et al.).

    y −= lr·(g + μ·(y − x)).
    """

    mu: NonNegative = 0.01
    server_lr: NonNegative = 1.0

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
