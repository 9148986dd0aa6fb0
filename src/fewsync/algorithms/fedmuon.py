"""FedMuon, which averages Muon's momentum and leans each step towards the last round's."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fewsync import rules
from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, add_scaled
from fewsync.core.layout import Patterns
from fewsync.core.settings import Decay, Fraction, NonNegative
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedMuon(Algorithm):
    """Runs Muon on the workers, and mixes in the previous round's mean direction (Liu et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·((1−α)·(Muon(g) + weight_decay·y) + α·d)
        each round   d = mean(x − y) / mean(the sum of the steps' rates)
                     x += mean(y − x)
                     U = mean(U)

    `rules.Muon` defines Muon(g), and U is its momentum, which the server hands to the next cohort.
    Vectors get AdamW, whose moments start from zero in every round. As in the authors' code, every
    matrix is orthogonalised by default, even in an embedding or the output layer, and AdamW has
    β2 = 0.95. Their code also has ``weight_decay=0.01`` and ``clip_norm=10``.

    Args:
        lr: The workers take their local steps at this learning rate.
        alpha: α is the weight of the previous round's direction d.
        momentum: This is the decay of U, the running mean of the gradient.
        adamw_scale: AdamW's learning rate is this multiple of `lr`.
        embeddings: These patterns, such as ``["pos.*"]``, name embeddings that get AdamW. With
            "auto", fewsync finds the embeddings.
        output: These patterns name an output layer that gets AdamW. With "auto", fewsync finds the
            output layer.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: The weights decay at this rate as in AdamW, so the decay does not enter U.

    Examples:
        >>> import torch, fewsync
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Linear(8, 3))
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> result = fewsync.simulate(model, clients, fewsync.FedMuon(lr=0.01), rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Liu et al., *FedMuon: Accelerating Federated Learning with Matrix Orthogonalization*,
        arXiv 2510.27403. The formulas follow the code at github.com/junkangLiu0/FedMuon.
    """

    lr: NonNegative = 0.01
    alpha: Fraction = 0.5
    momentum: Decay = 0.98
    adamw_scale: NonNegative = 1.0
    embeddings: Patterns = ""
    output: Patterns = ""

    needs_layout = True

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"alpha": (0.1, 0.9)}

    def init_server(self, x: Tensor) -> State:
        return {"d": torch.zeros_like(x), "u": self._muon.init(x)["u"]}

    def broadcast(self, state: State, round: Round) -> State:
        return dict(state)

    def begin(self, worker: Worker) -> None:
        worker.state = self._muon.init(worker.y) | {"rates": torch.zeros_like(worker.y[..., :1])}
        worker.state["u"].copy_(worker.received["u"])

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        g = self.prepare(gradient(y), y, replace(round, weight_decay=0.0))
        own = add_scaled(self._muon.update(g, worker.state), y, round.weight_decay)
        add_scaled(y, own.lerp_(worker.received["d"], self.alpha), round.lr, -1)
        worker.state["rates"] = worker.state["rates"] + round.lr

    def finish(self, worker: Worker) -> State:
        layout, u = self._muon.layout, worker.state["u"]
        for name, moment in layout.views(u).items():
            if name not in layout.hidden:  # This is AdamW's first moment, which is not carried on.
                moment.zero_()
        return {"delta": worker.y.sub_(worker.x), "u": u, "rates": worker.state["rates"]}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        x.add_(mean["delta"])
        state["d"] = (mean["delta"] / -mean["rates"]).masked_fill_(mean["rates"] == 0, 0)
        state["u"] = mean["u"]

    @cached_property
    def _muon(self) -> rules.Muon:
        return rules.Muon(
            momentum=self.momentum,
            adamw_scale=self.adamw_scale,
            beta2=0.95,
            embeddings=self.embeddings,
            output=self.output,
        ).with_layout(self.layout)
