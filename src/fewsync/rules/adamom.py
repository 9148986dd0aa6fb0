"""Adaptive momentum, the rule of FedAdamom."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.core.settings import Decay, Fraction
from fewsync.core.state import State
from fewsync.rules.adam import average_square
from fewsync.rules.rule import Rule

_PIECE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Adamom(Rule):
    """Applies strong momentum to coordinates with small updates, and none to those with large.

    Below, g is the rule's input, which is a gradient on a worker and the mean delta on the server:

        v = β2·v + (1−β2)·g²
        b = clamp(1 − v / mean(v), 0, 1−ε)
        m = b·m + (1−b)·g
        direction = m

    mean(v) is one number over all coordinates. This is the server's rule in `fewsync.FedAdamom`.

    Args:
        beta2: β2 is the decay of v, the running mean of g² that sets each coordinate's momentum. At
            0.05, the newest g has 95% of the weight.
        eps: This ε caps the momentum. No coordinate's momentum exceeds 1 − ε.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.Adamom(), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 0.4000, -2.0000])

    References:
        Hou et al., *FedAdamom: Adaptive Momentum for Improved Generalization in Federated
        Optimization*, CVPR 2026.
    """

    beta2: Decay = 0.05
    eps: Fraction = 1e-3

    def init(self, x: Tensor) -> State:
        return {"m": torch.zeros_like(x), "v": torch.zeros_like(x)}

    def update(self, g: Tensor, state: State) -> Tensor:
        v = average_square(state["v"], g, self.beta2)
        mean = v.mean(-1, keepdim=True)
        # Work in pieces, since a temporary as big as a large model would double the step's time.
        for m, g_piece, v_piece in zip(
            *(x.split(_PIECE, -1) for x in (state["m"], g, v)), strict=True
        ):
            m.lerp_(g_piece, self._one_minus_b(v_piece, mean))
        return state["m"]

    def describe(self, state: State) -> dict[str, float]:
        b = 1 - self._one_minus_b(state["v"], state["v"].mean())
        return {
            "momentum_mean": b.mean().item(),
            "momentum_median": b.median().item(),
            "momentum_zero_share": (b == 0).float().mean().item(),
        }

    def _one_minus_b(self, v: Tensor, mean: Tensor) -> Tensor:
        # Where mean(v) is 0, so is g. Taking b = 0 there, and not 0/0, leaves x where it is.
        still = (mean == 0).to(v.dtype)
        return torch.addcdiv(still, v, mean + still).clamp_(self.eps, 1)
