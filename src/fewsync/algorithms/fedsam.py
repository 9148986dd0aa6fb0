"""FedSAM (Qu et al.; Caldarola et al.)."""

from dataclasses import dataclass

import torch

from fewsync.algorithms.interface import Gradient, Worker, add_scaled
from fewsync.algorithms.local_steps import MeanChange
from fewsync.core.settings import NonNegative


@dataclass(frozen=True, kw_only=True)
class FedSAM(MeanChange):
    """Sharpness-aware steps on the workers; two gradients a step (Qu et al.; Caldarola et al.).

    With g the raw gradient at y, a worker steps on the gradient at y + ρ·g/‖g‖, on the same batch.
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
