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

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    y −= lr·g
                     v −= lr·(the gradient at v + λ·(v − x)), on the same batch
        each round   x += η·mean(y − x)

    A client's own model v starts from the first x that it gets, and is never sent. It is the model
    that the client is scored with, and that `Result.client_model` returns. Its BatchNorm statistics
    are estimated for v, by one pass over the client's training data.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        lam: λ, how strongly v is pulled towards the server's model.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.Ditto(lr=0.1, lam=1.0)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Li, Hu, Beirami and Smith.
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
