"""q-FedAvg, which gives more say to the clients that the model serves worst."""

import math
from dataclasses import dataclass

from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker
from fewsync.core.settings import NonNegative
from fewsync.core.state import State

_MIN_LOSS = 1e-10
"""A smaller loss is raised to this, since F^(q−1) is infinite at F = 0 if q < 1."""


@dataclass(frozen=True, kw_only=True)
class QFedAvg(Algorithm):
    """Weights each client's change by a power of its loss, so that clients fare more alike.

    Below, x is the server's model, y is a worker's copy of x, g is the worker's gradient, and F is
    the loss at x on all of the client's training data:

        each step    y −= lr·g
        each round   d = (x − y) / lr
                     x −= Σ F^q·d / Σ (q·F^(q−1)·‖d‖² + F^q / lr)

    The sums run over the cohort. Every client counts equally in them, whatever `weighting` says.
    The loss must not be negative, and a client whose F is negative is left out as not finite.

    Args:
        lr: The workers take their local steps at this learning rate.
        q: The larger q is, the more the clients with a high loss count. With 0, the algorithm is
            FedAvg with equal weights.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.QFedAvg(lr=0.1, q=1.0)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Li et al., Fair Resource Allocation in Federated Learning, arXiv 1905.10497.
    """

    q: NonNegative = 1.0

    asks_for = ("full_loss",)
    counts_equally = True

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"q": (0.1, 10)}

    def step(self, worker: Worker, gradient: Gradient) -> None:
        worker.y -= worker.round.lr * self.prepare(gradient(worker.y), worker.y, worker.round)

    def finish(self, worker: Worker) -> State:
        # Both sums are multiplied by lr, so that a learning rate of 0 gives a step of 0.
        delta = worker.y.sub_(worker.x)
        squares = (delta.square() / worker.round.lr).masked_fill(delta == 0, 0)
        loss = worker.full_loss.clamp(min=_MIN_LOSS).masked_fill(worker.full_loss < 0, math.nan)
        weight = loss**self.q
        divisor = weight + self.q * weight / loss * squares.sum(-1, keepdim=True)
        return {"delta": delta.mul_(weight), "divisor": divisor}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        x += mean["delta"] / mean["divisor"]
