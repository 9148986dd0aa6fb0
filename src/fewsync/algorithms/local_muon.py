"""Local Muon, in which each worker steps with Muon and the server averages the models."""

from dataclasses import dataclass, replace
from functools import cached_property

from fewsync import rules
from fewsync.algorithms.interface import Gradient, Worker, add_scaled
from fewsync.algorithms.local_steps import LocalSteps, StatePolicy
from fewsync.core.layout import Patterns
from fewsync.core.settings import Decay, NonNegative
from fewsync.rules.muon import RateAdjustment


@dataclass(frozen=True, kw_only=True)
class LocalMuon(LocalSteps):
    """Runs Muon on the workers' hidden matrices, and AdamW on their other tensors.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·(Muon(g) + weight_decay·y)
        each round   x += η·mean(y − x)

    `rules.Muon` defines Muon(g). By default its momentum and AdamW's moments start from zero in
    every round, as in the baseline of Liu et al.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        momentum: This is the decay of Muon's running mean of the gradient.
        adjust_lr_fn: This scales each matrix's step by its shape, as in `torch.optim.Muon`. With
            "match_rms_adamw", an `lr` that suits AdamW suits the matrices too.
        adamw_scale: AdamW's learning rate is this multiple of `lr`.
        embeddings: These patterns, such as ``["pos.*"]``, name the embeddings, in place of those
            that fewsync finds. Embeddings get AdamW.
        output: These patterns name the output layer, in place of the one that fewsync finds. The
            output layer gets AdamW.
        state: With "reset", the momentum and the moments start afresh in each round. With "keep",
            each client keeps its own. With "average", the server averages them.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: Each step shrinks every weight by the share lr·weight_decay, as in AdamW.

    Examples:
        >>> import torch, fewsync
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Linear(8, 3))
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> result = fewsync.simulate(model, clients, fewsync.LocalMuon(lr=0.01), rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Liu et al., *FedMuon: Accelerating Federated Learning with Matrix Orthogonalization*,
        arXiv 2510.27403.
    """

    lr: NonNegative = 0.01
    momentum: Decay = 0.95
    adjust_lr_fn: RateAdjustment = "original"
    adamw_scale: NonNegative = 1.0
    embeddings: Patterns = "auto"
    output: Patterns = "auto"
    state: StatePolicy = "reset"

    def search_space(self) -> dict[str, tuple[float, float]]:
        return {"lr": (self.lr / 10, self.lr * 10), "adamw_scale": (0.1, 1)}

    def worker_rule(self) -> rules.Rule:
        return rules.Muon(
            momentum=self.momentum,
            adjust_lr_fn=self.adjust_lr_fn,
            adamw_scale=self.adamw_scale,
            embeddings=self.embeddings,
            output=self.output,
        )

    def state_policy(self) -> StatePolicy:
        return self.state

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        g = self.prepare(gradient(y), y, replace(round, weight_decay=0.0))
        direction = self._rule.update(g, worker.state)
        add_scaled(y, add_scaled(direction, y, round.weight_decay), round.lr, -1)

    @cached_property
    def _rule(self) -> rules.Rule:
        return self.worker_rule().with_layout(self.layout)
