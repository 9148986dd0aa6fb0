"""Compares local steps with the minibatch baseline, on one problem and one budget.

The errors are measured in the ways that Cheng and Glasgow's theorems bound.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from scipy.optimize import bisect
from torch import Tensor

from fewsync.algorithms.catalogue import algorithm
from fewsync.algorithms.interface import Algorithm
from fewsync.studies.bounds import Bound, convex_bound, strongly_convex_bound, weakly_convex_bound
from fewsync.studies.ensemble import Ensemble, worker_mean
from fewsync.studies.local_steps.problems import KnownLoss

_PROXIMAL_STEPS = 10

Side = Literal["local", "minibatch"]

# The learning rates to try: first a coarse grid of multiples of 1/L (λ/L for Adam), and then a fine
# grid of multiples of the best coarse rate.
_LADDERS = (4.0 ** np.arange(-6, 4), 2.0 ** np.linspace(-1, 1, 5))
_TUNING_RUNS = (8, 20)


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


@dataclass(frozen=True)
class Budget:
    """The size of a run: M workers take K local steps in each of R rounds."""

    M: int
    K: int
    R: int


@dataclass(frozen=True)
class Contest:
    """One problem and one optimizer, to be run with local steps and as the minibatch baseline."""

    name: str
    problem: KnownLoss
    optimizer: Literal["SGDM", "Adam"]
    measures: tuple[str, ...]
    """The names of the error measures. Learning rates are tuned for the first one."""
    beta1: float

    @cached_property
    def delta(self) -> float:
        """The starting gap Δ = f(x0) − f*."""
        return self.problem.gap(self.problem.start).item()

    @cached_property
    def lam(self) -> float:
        """λ, which for Adam is the root mean square of the first gradient's coordinates.

        For SGDM it is 1, because local Adam with λ = 1 and β2 = 1 is SGDM.
        """
        size = self.problem.gradient(self.problem.start).square().mean().sqrt().item()
        return size if self.optimizer == "Adam" else 1.0

    def algorithm(self, side: Side, budget: Budget) -> Algorithm:
        """Builds one side's algorithm, with the β2 and the clipping that the theory requires.

        The clipping threshold is the one for the highest noise level.
        """
        steepest = self.problem.gradient(self.problem.start).abs().max().item()
        threshold = max(3 * self.problem.coordinate_noise, 2 * steepest)
        settings: dict[str, Any] = {"beta1": self.beta1, "clip_value": threshold}
        if self.optimizer == "Adam":
            settings |= {"lam": self.lam, "beta2": 1 - budget.K**-1.5 * budget.R**-0.5}
        return algorithm(f"{side}-{self.optimizer.lower()}", **settings)

    def bound(self, budget: Budget, sigma: float) -> Bound:
        problem = self.problem
        given: dict[str, Any] = vars(budget) | {"L": problem.L, "sigma": sigma}
        if self.optimizer == "Adam":
            return weakly_convex_bound(tau=problem.tau, delta=self.delta, **given)
        if problem.mu:
            return strongly_convex_bound(mu=problem.mu, **given)
        return convex_bound(D=problem.distance, **given)

    def break_even(self, budget: Budget) -> float:
        """Returns the noise σ below which the bounds favour local steps, within 1e-9 to 1e9."""

        def excess(log_sigma: float) -> float:
            bound = self.bound(budget, math.exp(log_sigma))
            return sum(bound.local.values()) - sum(bound.minibatch.values())

        low, high = math.log(1e-9), math.log(1e9)
        if excess(low) >= 0:
            return math.exp(low)
        return math.exp(high if excess(high) <= 0 else bisect(excess, low, high, xtol=1e-3))

    def tune(self, side: Side, budget: Budget, quantile: float, rng: np.random.Generator) -> Tensor:
        """Returns each noise level's best learning rate, by the `quantile` of the first measure."""
        best = self.problem.start.new_full((len(self.problem.sigmas), 1), self.lam / self.problem.L)
        for ladder, runs in zip(_LADDERS, _TUNING_RUNS, strict=True):
            rates = best * best.new_tensor(ladder)
            (errors,) = self.errors(side, budget, rates, runs, rng, self.measures[:1])
            best = rates.gather(1, quantile_of(errors, quantile).argmin(1, keepdim=True))
        return best

    def errors(
        self,
        side: Side,
        budget: Budget,
        rates: Tensor,
        runs: int,
        rng: np.random.Generator,
        measures: Sequence[str],
    ) -> list[Tensor]:
        """Runs one side, and returns a tensor ``[levels, rates, runs]`` for each measure.

        `rates` has the shape ``[levels, rates]``, where the levels are those of the noise.
        """
        ensemble = self._ensemble(side, budget, rates, runs)
        meters = [
            MEASURES[name](self.problem, rates[..., None, None], self.lam) for name in measures
        ]
        before = now = ensemble.x.clone()

        def advance(models: Tensor) -> None:
            nonlocal before, now
            z = torch.lerp(before, now, 1 / (1 - self.beta1))
            for meter in meters:
                meter.add(z, H)
            before, now = now, worker_mean(models).clone()

        for _ in range(budget.R):
            v = ensemble.state.get("worker/v" if side == "local" else "v", rates.new_zeros(()))
            H = (v + self.lam**2).sqrt()
            batches = (self.problem.batch(budget.M, runs, rng) for _ in range(budget.K))
            if side == "local":
                ensemble.round(batches, advance)
            else:
                ensemble.round(batches)
                advance(ensemble.x[None])
        return [meter.value() for meter in meters]

    def drift(self, budget: Budget, rates: Tensor, runs: int, rng: np.random.Generator) -> Tensor:
        """Returns the mean squared distance between two workers after each local step.

        The result has the shape ``[K, levels, runs]``, and is averaged over rounds. `rates` has the
        shape ``[levels, 1]``.
        """
        ensemble = self._ensemble("local", budget, rates, runs)
        total, distances = rates.new_zeros(()), []

        def watch(models: Tensor) -> None:
            spread = (models - models.mean(0)).square_().sum(0).sum(-1)
            distances.append(spread[:, 0] * (2 / (budget.M - 1)))

        for _ in range(budget.R):
            ensemble.round(
                (self.problem.batch(budget.M, runs, rng) for _ in range(budget.K)), watch
            )
            total = total + torch.stack(distances)
            distances.clear()
        return total / budget.R

    def _ensemble(self, side: Side, budget: Budget, rates: Tensor, runs: int) -> Ensemble:
        start = self.problem.start.expand(*rates.shape, runs, -1)
        return Ensemble(self.algorithm(side, budget), start, budget.M, rates[..., None, None])


def quantile_of(errors: Tensor, quantile: float) -> Tensor:
    """Returns a quantile over the runs, which are the last axis. A diverged run ranks as worst."""
    ranked = errors.nan_to_num(math.inf, math.inf).numpy()
    return torch.from_numpy(np.quantile(ranked, quantile, axis=-1, method="inverted_cdf"))
