"""Adam and its relatives, which divide a running mean of g by the root of a measure of g²."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.core.settings import Decay, Fraction, NonNegative, Positive
from fewsync.core.state import State
from fewsync.rules.rule import Rule


def average_square(v: Tensor, g: Tensor, beta2: float) -> Tensor:
    """Computes v = β2·v + (1−β2)·g² in place, and returns `v`."""
    return v.mul_(beta2).addcmul_(g, g, value=1 - beta2)


def bias(beta: float, steps: Tensor) -> Tensor:
    """Returns 1 − β^steps. It uses expm1, since the plain form loses half of float32's digits."""
    return -torch.expm1(steps * (math.log(beta) if beta else -math.inf))


@dataclass(frozen=True, kw_only=True)
class _Moments(Rule):
    """The base of rules that keep two moments, u and v, and a step count for bias correction."""

    beta1: Decay = 0.9
    beta2: Fraction = 0.999
    bias_correction: bool = False
    initial_v: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bias_correction and self.beta2 == 1:
            raise InputError("bias_correction divides by 1 - beta2^t, so beta2 must be below 1.")

    def init(self, x: Tensor) -> State:
        state = {"u": torch.zeros_like(x), "v": torch.full_like(x, self.initial_v)}
        if self.bias_correction:
            state["steps"] = torch.zeros_like(x[..., :1])
        return state

    def update(self, g: Tensor, state: State) -> Tensor:
        u = state["u"].lerp_(g, 1 - self.beta1)
        v = self._second_moment(g, state)
        if not self.bias_correction:
            return self._divide(u, v, out=g)
        steps = state["steps"].add_(1)
        v = torch.div(v, bias(self.beta2, steps), out=g)
        return self._divide(u, v, out=g).div_(bias(self.beta1, steps))

    def decays(self) -> dict[str, float]:
        return {"u": self.beta1, "v": self.beta2, "steps": 1.0}

    def _second_moment(self, g: Tensor, state: State) -> Tensor:
        return average_square(state["v"], g, self.beta2)

    @abstractmethod
    def _divide(self, u: Tensor, v: Tensor, out: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class SmoothAdam(_Moments):
    """Adam with the constant λ inside the square root, as Local Adam uses it.

    Below, g is the rule's input, which is a gradient on a worker and the mean delta on the server:

        u = β1·u + (1−β1)·g
        v = β2·v + (1−β2)·g²
        direction = u / √(v + λ²)

    With `beta2=1` and `lam=1`, this rule equals `SGDM`.

    Args:
        beta1: β1 is the decay of u, the running mean of g.
        beta2: β2 is the decay of v, the running mean of g².
        bias_correction: If true, u is divided by 1 − β1^t and v by 1 − β2^t in step t.
        initial_v: The second moment v starts from this value.
        lam: λ keeps the denominator away from zero.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.SmoothAdam(beta2=0.96), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 0.5000, -0.5000])

    References:
        Cheng and Glasgow, *Convergence of Distributed Adaptive Optimization with Local Updates*,
        arXiv 2409.13155.
    """

    lam: Positive = 1e-8

    def _divide(self, u: Tensor, v: Tensor, out: Tensor) -> Tensor:
        # A λ² that underflows would make 0/0 of every coordinate that has had no gradient.
        floor = max(self.lam**2, torch.finfo(v.dtype).tiny)
        return torch.add(v, floor, out=out).rsqrt_().mul_(u)


@dataclass(frozen=True, kw_only=True)
class Adam(_Moments):
    """Divides a running mean of g by the square root of a running mean of g².

    Below, g is the rule's input, which is a gradient on a worker and the mean delta on the server:

        u = β1·u + (1−β1)·g
        v = β2·v + (1−β2)·g²
        direction = u / (√v + ε)

    With `bias_correction`, this rule equals `torch.optim.Adam`.

    Args:
        beta1: β1 is the decay of u, the running mean of g.
        beta2: β2 is the decay of v, the running mean of g².
        bias_correction: If true, u is divided by 1 − β1^t and v by 1 − β2^t in step t.
        initial_v: The second moment v starts from this value.
        eps: ε keeps the denominator away from zero.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.Adam(beta2=0.96), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 0.5000, -0.5000])

    References:
        Kingma and Ba.
    """

    eps: Positive = 1e-8

    def _divide(self, u: Tensor, v: Tensor, out: Tensor) -> Tensor:
        return torch.div(u, torch.sqrt(v, out=out).add_(self.eps), out=out)


@dataclass(frozen=True, kw_only=True)
class Yogi(Adam):
    """A variant of Adam whose second moment v falls slowly when g shrinks.

    Below, g is the rule's input, which is a gradient on a worker and the mean delta on the server:

        u = β1·u + (1−β1)·g
        v −= (1−β2)·g²·sign(v − g²)
        direction = u / (√v + ε)

    Args:
        beta1: β1 is the decay of u, the running mean of g.
        beta2: β2 sets how fast v moves towards g², which is by (1−β2)·g² in each step.
        bias_correction: If true, u is divided by 1 − β1^t and v by 1 − β2^t in step t.
        initial_v: The second moment v starts from this value.
        eps: ε keeps the denominator away from zero.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.Yogi(beta2=0.96), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 0.5000, -0.5000])

    References:
        Zaheer et al.
    """

    def decays(self) -> dict[str, float]:
        return {"u": self.beta1, "steps": 1.0}

    def _second_moment(self, g: Tensor, state: State) -> Tensor:
        v, square = state["v"], g.square_()
        return v.addcmul_(square, (v - square).sign_(), value=self.beta2 - 1)


@dataclass(frozen=True, kw_only=True)
class AMSGrad(Adam):
    """A variant of Adam that divides by the root of the largest second moment v so far.

    Below, g is the rule's input, which is a gradient on a worker and the mean delta on the server:

        u = β1·u + (1−β1)·g
        v = β2·v + (1−β2)·g²
        direction = u / (√(the largest v so far) + ε)

    Args:
        beta1: β1 is the decay of u, the running mean of g.
        beta2: β2 is the decay of v, the running mean of g².
        bias_correction: If true, u is divided by 1 − β1^t and v by 1 − β2^t in step t.
        initial_v: The second moment v starts from this value.
        eps: ε keeps the denominator away from zero.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.AMSGrad(beta2=0.96), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 0.5000, -0.5000])

    References:
        Reddi, Kale and Kumar.
    """

    def init(self, x: Tensor) -> State:
        return {**super().init(x), "vmax": torch.zeros_like(x)}

    def _second_moment(self, g: Tensor, state: State) -> Tensor:
        return state["vmax"].clamp_(min=super()._second_moment(g, state))


@dataclass(frozen=True, kw_only=True)
class Adagrad(Rule):
    """Divides a running mean of g by the square root of the sum of all g² so far.

    Below, g is the rule's input, which is a gradient on a worker and the mean delta on the server:

        u = β1·u + (1−β1)·g
        v += g²
        direction = u / (√v + ε)

    Args:
        beta1: β1 is the decay of u, the running mean of g. With 0, there is no momentum.
        eps: ε keeps the denominator away from zero.
        initial_v: The second moment v starts from this value.

    Examples:
        >>> import torch
        >>> from fewsync import rules
        >>> rule, g = rules.Adagrad(), torch.tensor([1.0, -2.0])
        >>> state = rule.init(g)
        >>> rule.update(g, state)
        tensor([ 0.1000, -0.1000])

    References:
        Duchi, Hazan and Singer.
    """

    beta1: Decay = 0.9
    eps: Positive = 1e-8
    initial_v: NonNegative = 0.0

    def init(self, x: Tensor) -> State:
        return {"u": torch.zeros_like(x), "v": torch.full_like(x, self.initial_v)}

    def update(self, g: Tensor, state: State) -> Tensor:
        u = state["u"].lerp_(g, 1 - self.beta1)
        v = state["v"].addcmul_(g, g)
        return torch.div(u, torch.sqrt(v, out=g).add_(self.eps), out=g)
