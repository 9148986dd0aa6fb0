"""Ditto (Li, Hu, Beirami and Smith)."""

from dataclasses import dataclass

from torch import Tensor

from fewsync.algorithms.interface import Gradient, Worker, add_scaled, sgd_step
from fewsync.algorithms.local_steps import MeanChange
from fewsync.core.settings import NonNegative
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class Ditto(MeanChange):
    """Runs FedAvg, while each client also trains its own model near the server's (Li et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
                     v −= lr·(the gradient at v + λ·(v − x)), on the same batch
        each round   x += η·mean(y − x)

    A client's own model v starts from the first x that the client receives, and is never sent. The
    client is scored with v, and `Result.client_model` returns v. BatchNorm's statistics for v are
    estimated by one pass over the client's training data.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        lam: λ is how strongly v is pulled towards the server's model.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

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
