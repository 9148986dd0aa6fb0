"""Plain steps, and the three usual kinds of momentum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.core.settings import Decay
from fewsync.core.state import State
from fewsync.rules.rule import Rule


@dataclass(frozen=True, kw_only=True)
class SGD(Rule):
    """The direction is g itself."""

    def update(self, g: Tensor, state: State) -> Tensor:
        return g


@dataclass(frozen=True, kw_only=True)
class SGDM(Rule):
    """u = β1·u + (1−β1)·g; the direction is u (Cheng and Glasgow, arXiv 2409.13155)."""

    beta1: Decay = 0.9

    def init(self, x: Tensor) -> State:
        return {"u": torch.zeros_like(x)}

    def update(self, g: Tensor, state: State) -> Tensor:
        return state["u"].lerp_(g, 1 - self.beta1)

    def decays(self) -> dict[str, float]:
        return {"u": self.beta1}


@dataclass(frozen=True, kw_only=True)
class HeavyBall(Rule):
    """m = β·m + g; the direction is m, as in `torch.optim.SGD` with momentum."""

    momentum: Decay = 0.9

    def init(self, x: Tensor) -> State:
        return {"m": torch.zeros_like(x)}

    def update(self, g: Tensor, state: State) -> Tensor:
        return torch.add(g, state["m"], alpha=self.momentum, out=state["m"])

    def decays(self) -> dict[str, float]:
        return {"m": self.momentum}


@dataclass(frozen=True, kw_only=True)
class Nesterov(HeavyBall):
    """m = β·m + g; the direction is g + β·m."""

    def update(self, g: Tensor, state: State) -> Tensor:
        return g.add_(super().update(g, state), alpha=self.momentum)
