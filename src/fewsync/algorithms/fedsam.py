"""FedSAM (Qu et al.; Caldarola et al.)."""

from dataclasses import dataclass

import torch

from fewsync.algorithms.interface import Gradient, Worker, add_scaled
from fewsync.algorithms.local_steps import MeanChange
from fewsync.core.settings import NonNegative


@dataclass(frozen=True, kw_only=True)
class FedSAM(MeanChange):
    """Takes sharpness-aware local steps, each with two gradients (Qu et al.; Caldarola et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·(the gradient at y + ρ·g/‖g‖), on the same batch
        each round   x += η·mean(y − x)

    Only the second gradient is clipped. Weight decay uses y, and not the uphill point y + ρ·g/‖g‖.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        rho: ρ is the length of the move uphill.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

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
