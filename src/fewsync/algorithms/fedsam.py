"""FedSAM (Qu et al.; Caldarola et al.)."""

from dataclasses import dataclass

import torch

from fewsync.algorithms.interface import Gradient, Worker, add_scaled
from fewsync.algorithms.local_steps import MeanChange
from fewsync.core.settings import NonNegative


@dataclass(frozen=True, kw_only=True)
class FedSAM(MeanChange):
    """Sharpness-aware local steps; two gradients a step (Qu et al.; Caldarola et al.).

    With x the server's model, y a worker's copy of it, and g the worker's gradient:

        each step    y −= lr·(the gradient at y + ρ·g/‖g‖), on the same batch
        each round   x += η·mean(y − x)

    Only the second gradient is clipped, and its weight decay acts on y.

    Args:
        lr: The workers' learning rate.
        server_lr: η, the server's learning rate.
        rho: ρ, the length of the move uphill.
        clip_value: Clamp each coordinate of a gradient to this size.
        clip_norm: Then scale a gradient down to this norm, over the whole model.
        weight_decay: Then add this multiple of the weights to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedSAM(lr=0.1, rho=0.05)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Qu et al.; Caldarola et al.
    """

    rho: NonNegative = 0.1

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"rho": (0.01, 1)}

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        g = gradient(y)
        norm = torch.linalg.vector_norm(g, dim=-1, keepdim=True)
        uphill = torch.addcdiv(y, g, norm.masked_fill_(norm == 0, 1), value=self.rho)
        add_scaled(y, self.prepare(gradient(uphill), y, round), round.lr, -1)
