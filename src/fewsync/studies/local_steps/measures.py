"""The error measures that Cheng and Glasgow's theorems bound."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fewsync.studies.local_steps.problems import KnownLoss

_PROXIMAL_STEPS = 10


class Measure(ABC):
    """Accumulates an error from the iterates z_0 … z_(T−1), which `add` receives in turn."""

    def __init__(self, problem: KnownLoss, lr: Tensor, lam: float) -> None:
        self._problem, self._lr, self._lam = problem, lr, lam
        self._total, self._weight = torch.zeros_like(lr), torch.zeros_like(lr)

    @abstractmethod
    def add(self, z: Tensor, H: Tensor) -> None:
        """Takes in the next iterate. `H` is √(v + λ²), for the averaged v at the round's start."""

    @abstractmethod
    def value(self) -> Tensor:
        """Returns the error so far, as one number for each run."""


class AverageGap(Measure):
    """f(x̂) − f*, where x̂ averages z_t with the weights (1 − lr·μ/2)^(T−t)."""

    def add(self, z: Tensor, H: Tensor) -> None:
        decay = (1 - self._lr * self._problem.mu / 2).clamp(min=0)
        self._total = torch.addcmul(z, self._total, decay)
        self._weight = self._weight * decay + 1

    def value(self) -> Tensor:
        return self._problem.gap(self._total / self._weight)


class PlainGradient(Measure):
    """The mean of ‖∇f(z)‖². No theorem bounds it, but a larger v cannot make it look smaller."""

    def add(self, z: Tensor, H: Tensor) -> None:
        self._total = self._total + self._squares(z, H)
        self._weight += 1

    def value(self) -> Tensor:
        return (self._total / self._weight).double().sum(-1)

    def _squares(self, z: Tensor, H: Tensor) -> Tensor:
        return self._problem.gradient(z).square_()


class PreconditionedGradient(PlainGradient):
    """The mean of λ·‖∇f(z)‖², in the H⁻¹ norm."""

    def _squares(self, z: Tensor, H: Tensor) -> Tensor:
        return self._slope(z, H).square_().div_(H).mul_(self._lam)

    def _slope(self, z: Tensor, H: Tensor) -> Tensor:
        return self._problem.gradient(z)


class MoreauGradient(PreconditionedGradient):
    """The preconditioned gradient of the envelope min_y f(y) + ‖y − z‖²_H / (2γ), 1/γ = L/λ."""

    def _slope(self, z: Tensor, H: Tensor) -> Tensor:
        L, tau = self._problem.L, self._problem.tau
        stiffness, middle = H * (L / self._lam), (L - tau) / 2
        # The gradient is stiffness·(z − y*). With `middle` standing in for f's curvature, each step
        # shrinks the error of z − y by at least (L + τ)/(3L − τ).
        back, scale = torch.zeros_like(z), (stiffness + middle).reciprocal_()
        for _ in range(_PROXIMAL_STEPS):
            back = self._problem.gradient(z - back).add_(back, alpha=middle).mul_(scale)
        return back.mul_(stiffness)


MEASURES: dict[str, type[Measure]] = {
    "f(x̂) − f*": AverageGap,
    "preconditioned gradient": PreconditionedGradient,
    "Moreau gradient": MoreauGradient,
    "plain gradient": PlainGradient,
}
