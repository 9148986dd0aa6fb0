"""Ditto (Li, Hu, Beirami and Smith)."""

from dataclasses import dataclass

from torch import Tensor

from fewsync.algorithms.interface import Gradient, Worker, add_scaled, sgd_step
from fewsync.algorithms.local_steps import MeanChange
from fewsync.core.settings import NonNegative
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class Ditto(MeanChange):
    """FedAvg, and each client trains a model of its own, held near the server's (Li et al.).

    On the same batches, v −= lr·(g(v) + λ·(v − x)). v starts from the first x that the client
    gets, and is the model that it is scored with.
    """

    lam: NonNegative = 1.0

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"lam": (0.1, 10)}

    def init_memory(self, x: Tensor) -> State:
        return {"v": x.clone()}

    def step(self, worker: Worker, gradient: Gradient) -> None:
        sgd_step(self, worker, gradient)
        v, round = worker.memory["v"], worker.round
        g = self.prepare(gradient(v), v, round)
        add_scaled(v, g.add_(v, alpha=self.lam).sub_(worker.x, alpha=self.lam), round.lr, -1)

    def client_weights(self, x: Tensor, memory: State) -> Tensor:
        return memory["v"]
