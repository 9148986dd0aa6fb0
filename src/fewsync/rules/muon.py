"""Muon, which steps each hidden matrix along its orthogonalised momentum."""

import math
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import torch
from torch import Tensor

from fewsync.core.layout import Layout, Patterns
from fewsync.core.settings import Count, Decay, NonNegative, Positive
from fewsync.core.state import State
from fewsync.rules.adam import average_square, bias
from fewsync.rules.rule import Rule

RateAdjustment: TypeAlias = Literal["original", "match_rms_adamw"]

_A, _B, _C = 3.4445, -4.7750, 2.0315
"""The coefficients of the Newton–Schulz iteration, as in `torch.optim.Muon`."""
_MIN_NORM = 1e-7


def orthogonalised(matrix: Tensor, steps: int) -> Tensor:
    """Returns `matrix`, ``[..., rows, columns]``, with its singular values moved close to 1."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    norm = torch.linalg.vector_norm(matrix, dim=(-2, -1), keepdim=True)
    x: Tensor = matrix / norm.clamp_(min=_MIN_NORM)
    for _ in range(steps):  # Either order gives the same result, and the smaller Gram is cheaper.
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = (gram @ gram).mul_(_C).add_(gram, alpha=_B)
        x = (x @ factor if is_tall else factor @ x).add_(x, alpha=_A)
    return x


@dataclass(frozen=True, kw_only=True)
class Muon(Rule):
    """Orthogonalises the momentum of each hidden matrix, and applies Adam to all other tensors.

    Below, G is the part of the rule's input that belongs to one hidden matrix, with r rows and c
    columns. A tensor with more axes, such as a convolution's filters, is flattened after its first.

        U = μ·U + (1−μ)·G
        direction = √max(1, r/c) · orthogonalise(μ·U + (1−μ)·G)

    Orthogonalising moves the singular values close to 1, by a Newton–Schulz iteration. This is the
    update of `torch.optim.Muon`, except that torch iterates in bfloat16, and so differs by a few
    percent. This rule iterates in the precision of its input, so that all engines agree.

    Vectors, embeddings and the output layer get the direction of `torch.optim.Adam`, multiplied by
    `adamw_scale`. That is AdamW if the algorithm decays the weights apart from the gradient, as
    `LocalMuon` and `DiLoCo` do. `Layout` says how embeddings and the output layer are found.

    Args:
        momentum: μ is the decay of U, the running mean of G.
        nesterov: If this is false, U itself is orthogonalised.
        ns_steps: The Newton–Schulz iteration takes this many steps.
        adjust_lr_fn: With "match_rms_adamw", the factor √max(1, r/c) becomes 0.2·√max(r, c), so
            that a learning rate which suits AdamW suits the matrices too.
        adamw_scale: Adam's learning rate is this multiple of the matrices' learning rate.
        beta1: Adam's β1 is the decay of its running mean of g.
        beta2: Adam's β2 is the decay of its running mean of g².
        eps: Adam's ε keeps its denominator away from zero.
        embeddings: These patterns, such as ``["pos.*"]``, name the embeddings, in place of those
            that fewsync finds.
        output: These patterns name the output layer, in place of the one that fewsync finds. With
            ``[]``, the last layer is orthogonalised too.

    Examples:
        >>> import torch, fewsync
        >>> from fewsync import rules
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Linear(8, 3))
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> muloco = fewsync.Composed(
        ...     worker=rules.Muon(), state="keep", lr=0.01, server=rules.Nesterov(), server_lr=0.7
        ... )
        >>> result = fewsync.simulate(model, clients, muloco, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        The documentation of `torch.optim.Muon`, which follows Keller Jordan's implementation.

        Thérien et al., *MuLoCo: Muon is a practical inner optimizer for DiLoCo*, arXiv 2505.23725.
    """

    momentum: Decay = 0.95
    nesterov: bool = True
    ns_steps: Count = 5
    adjust_lr_fn: RateAdjustment = "original"
    adamw_scale: NonNegative = 1.0
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Positive = 1e-8
    embeddings: Patterns = "auto"
    output: Patterns = "auto"

    needs_layout = True

    def with_layout(self, layout: Layout) -> Self:
        return super().with_layout(layout.with_roles(self.embeddings, self.output))

    def init(self, x: Tensor) -> State:
        # u holds both Muon's momentum and Adam's first moment, each for its own tensors.
        steps = torch.zeros_like(x[..., :1])
        return {"u": torch.zeros_like(x), "v": torch.zeros_like(x), "steps": steps}

    def update(self, g: Tensor, state: State) -> Tensor:
        layout, steps = self.layout, state["steps"].add_(1)
        scale, bias2 = self.adamw_scale / bias(self.beta1, steps), bias(self.beta2, steps)
        pieces = (each.split_with_sizes(layout.sizes, -1) for each in (g, state["u"], state["v"]))
        for name, shape, piece, u, v in zip(layout.names, layout.shapes, *pieces, strict=True):
            if name in layout.hidden and piece.numel():
                self._muon(*(each.unflatten(-1, (shape[0], -1)) for each in (piece, u)))
            else:
                u.lerp_(piece, 1 - self.beta1)
                root = (average_square(v, piece, self.beta2) / bias2).sqrt_().add_(self.eps)
                piece.copy_(u / root * scale)
        return g

    def decays(self) -> dict[str, float]:
        # u has one decay only if the two optimizers that share it agree.
        shared = {"u": self.beta1} if self.beta1 == self.momentum else {}
        return shared | {"v": self.beta2, "steps": 1.0}

    def _muon(self, g: Tensor, u: Tensor) -> None:
        """Advances the momentum `u` of one matrix, and replaces `g` by the direction."""
        u.lerp_(g, 1 - self.momentum)
        direction = orthogonalised(g.lerp_(u, self.momentum) if self.nesterov else u, self.ns_steps)
        rows, columns = g.shape[-2:]
        if self.adjust_lr_fn == "original":
            g.copy_(direction.mul_(math.sqrt(max(1, rows / columns))))
        else:
            g.copy_(direction.mul_(0.2 * math.sqrt(max(rows, columns))))
