"""Plain steps, and the three usual kinds of momentum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.core.settings import Decay
from fewsync.core.state import State
from fewsync.rules.rule import Rule


@dataclass(frozen=True, kw_only=True)
class SGD(Rule):
    """Returns its input unchanged as the direction, and keeps no state.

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
    """Applies momentum as a running mean, as Local SGDM does.

    Below, g is the rule's input, which is a gradient on a worker and the mean delta on the server:

        u = β1·u + (1−β1)·g
        direction = u

    Args:
        beta1: β1 is the decay of u, the running mean of g.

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
    """Applies momentum as a running sum, as `torch.optim.SGD` does.

    Below, g is the rule's input, which is a gradient on a worker and the mean delta on the server:

        m = β·m + g
        direction = m

    For a constant g, the direction grows to 1/(1−β) times the length of `SGDM`'s.

    Args:
        momentum: β is the share of m that each step keeps.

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
    """Applies momentum that looks a step ahead, as `torch.optim.SGD` does with `nesterov=True`.

    Below, g is the rule's input, which is a gradient on a worker and the mean delta on the server:

        m = β·m + g
        direction = g + β·m

    Args:
        momentum: β is the share of m that each step keeps.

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
