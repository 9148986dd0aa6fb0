"""Plain steps, and the three usual kinds of momentum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.core.settings import Decay
from fewsync.core.state import State
from fewsync.rules.rule import Rule


@dataclass(frozen=True, kw_only=True)
class SGD(Rule):
    """The direction is the vector that it is fed. It has no state.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.SGD(), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 1., -2.])
    """

    def update(self, g: Tensor, state: State) -> Tensor:
        return g


@dataclass(frozen=True, kw_only=True)
class SGDM(Rule):
    """Momentum as a running mean, the rule of Local SGDM.

    With g the vector that it is fed:

        u = β1·u + (1−β1)·g
        direction = u

    Args:
        beta1: β1, the decay of u, the running mean of g.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.SGDM(beta1=0.9), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 0.1000, -0.2000])

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """

    beta1: Decay = 0.9

    def init(self, x: Tensor) -> State:
        return {"u": torch.zeros_like(x)}

    def update(self, g: Tensor, state: State) -> Tensor:
        return state["u"].lerp_(g, 1 - self.beta1)

    def decays(self) -> dict[str, float]:
        return {"u": self.beta1}


@dataclass(frozen=True, kw_only=True)
class HeavyBall(Rule):
    """Momentum as a running sum, as in `torch.optim.SGD`.

    With g the vector that it is fed:

        m = β·m + g
        direction = m

    A steady direction is 1/(1−β) times as long as that of `SGDM`.

    Args:
        momentum: β, the share of m that each step keeps.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.HeavyBall(momentum=0.9), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 1., -2.])
    """

    momentum: Decay = 0.9

    def init(self, x: Tensor) -> State:
        return {"m": torch.zeros_like(x)}

    def update(self, g: Tensor, state: State) -> Tensor:
        return torch.add(g, state["m"], alpha=self.momentum, out=state["m"])

    def decays(self) -> dict[str, float]:
        return {"m": self.momentum}


@dataclass(frozen=True, kw_only=True)
class Nesterov(HeavyBall):
    """Momentum that looks a step ahead, as in `torch.optim.SGD` with `nesterov=True`.

    With g the vector that it is fed:

        m = β·m + g
        direction = g + β·m

    Args:
        momentum: β, the share of m that each step keeps.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.Nesterov(momentum=0.9), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 1.9000, -3.8000])
    """

    def update(self, g: Tensor, state: State) -> Tensor:
        return g.add_(super().update(g, state), alpha=self.momentum)
