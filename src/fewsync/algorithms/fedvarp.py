"""FedVARP, whose server stands in for the clients that sit a round out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.algorithms.interface import Round, Upload
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedVARP(LocalSteps):
    """Removes the variance that comes from sampling clients, by remembering each one's last change.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient. The
    server keeps client i's last change sᵢ, which starts at zero:

        each step    y −= lr·g
        each round   Δᵢ = yᵢ − x
                     x += η·(the mean of sᵢ over all clients + the mean of Δᵢ − sᵢ over the cohort)
                     sᵢ = Δᵢ, for each client in the cohort

    Both means follow `weighting`, and ``weighting="uniform"`` gives the paper's plain means. If
    every client takes part in every round, FedVARP equals FedAvg. The server's memory grows by one
    model for each client that has trained.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> model, clients = torch.nn.Linear(3, 3), [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedVARP(lr=0.1)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=5, clients_per_round=2)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Jhunjhunwala et al., FedVARP: Tackling the Variance Due to Partial Client Participation in
        Federated Learning, arXiv 2207.14130.
    """

    def init_server(self, x: Tensor) -> State:
        # "sum" is the weighted sum of all sᵢ, so a round need not read the absent clients' entries.
        return super().init_server(x) | {"sum": torch.zeros_like(x)}

    def apply_uploads(
        self, x: Tensor, state: State, uploads: Sequence[Upload], round: Round
    ) -> None:
        # A sampler's factor applies to this cohort only, and not to the mean over all clients.
        weights = [upload.weight / upload.importance for upload in uploads]
        mean_of_all = state["sum"] * (round.share() / sum(weights))
        for upload, weight in zip(uploads, weights, strict=True):
            change, client = upload.tensors["delta"], upload.client
            last = state.get(f"change/{client}", x.new_zeros(1))
            state["sum"] += weight * change - state.get(f"weight/{client}", 0) * last
            state[f"change/{client}"], state[f"weight/{client}"] = change, x.new_full((1,), weight)
            upload.tensors["delta"] = mean_of_all + change - last
        super().apply_uploads(x, state, uploads, round)
