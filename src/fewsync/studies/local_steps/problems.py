"""Losses whose constants are known, each at several levels of gradient noise.

Tensors have the shape ``[workers, noise levels, rates, runs, D]``, or only the last of those axes.
All noise levels and learning rates use the same random draws, which makes the differences between
them smooth and saves time.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fewsync.studies.ensemble import BatchGradient, normal

_DIMENSIONS = 8


class KnownLoss(ABC):
    """A loss with known smoothness `L`, strong convexity `mu` and weak convexity `tau`."""

    start: Tensor
    sigmas: tuple[float, ...]
    """The noise's root mean squared norm, at each level."""
    coordinate_noise: float
    """The noise's largest standard deviation in one coordinate, at any level."""
    distance: float
    """The distance from the start to the minimum."""
    L = 1.0
    mu = 0.0
    tau = 0.0

    @abstractmethod
    def gap(self, x: Tensor) -> Tensor:
        """Returns f(x) − f*, in double precision."""

    @abstractmethod
    def gradient(self, x: Tensor) -> Tensor:
        """Returns the exact gradient, as a new tensor."""

    @abstractmethod
    def batch(self, workers: int, runs: int, rng: np.random.Generator) -> BatchGradient: ...


class _GaussianNoise(KnownLoss):
    """A loss with its minimum at 0, and noise that is the same in every direction."""

    def __init__(self, start: Tensor, sigmas: Sequence[float]) -> None:
        self.start, self.sigmas, self.distance = start, tuple(sigmas), start.norm().item()
        self._deviations = start.new_tensor(sigmas).view(-1, 1, 1, 1) / math.sqrt(len(start))
        self.coordinate_noise = self._deviations.max().item()

    def batch(self, workers: int, runs: int, rng: np.random.Generator) -> BatchGradient:
        noise = normal(rng, workers, 1, 1, runs, len(self.start)) * self._deviations
        return lambda x: self.gradient(x).add_(noise)


class Softplus(_GaussianNoise):
    """f = Σ μ·x²/2 + (1 − μ)·w·φ(x), with weights w from 1 down to 1/128.

    φ is a softplus that is tilted to have its minimum at 0, with a curvature between 0 and 1. φ is
    asymmetric about its minimum on purpose. On a quadratic, the workers' drift would average out
    and cost nothing.
    """

    _SLOPE = 0.25
    _SHIFT = math.log(_SLOPE / (1 - _SLOPE))

    def __init__(self, mu: float, sigmas: Sequence[float]) -> None:
        super().__init__(torch.ones(_DIMENSIONS, dtype=torch.float32), sigmas)
        self.mu = mu
        self._weights = 4 * (1 - mu) * 0.5 ** torch.arange(_DIMENSIONS, dtype=torch.float32)

    def gap(self, x: Tensor) -> Tensor:
        x = x.double()
        phi = F.softplus(x + self._SHIFT) - self._SLOPE * x + math.log(1 - self._SLOPE)
        return (self._weights * phi + self.mu / 2 * x**2).sum(-1)

    def gradient(self, x: Tensor) -> Tensor:
        # Repeated for each run, since torch is slow to broadcast along so short an axis.
        weights = self._weights.expand(x.shape[-2:]).contiguous()
        slope = (x + self._SHIFT).sigmoid_().sub_(self._SLOPE).mul_(weights)
        return slope.add_(x, alpha=self.mu) if self.mu else slope


class Rippled(_GaussianNoise):
    """f = Σ (7·x²/2 + 9·(1 − cos x))/16, whose curvature is between −1/8 and 1.

    Runs start where f is concave. The loss must keep growing far from the minimum, or else a huge
    learning rate could reach a small gradient by diverging.
    """

    tau = 1 / 8

    def __init__(self, sigmas: Sequence[float]) -> None:
        super().__init__(torch.linspace(2.5, 3.8, _DIMENSIONS, dtype=torch.float32), sigmas)

    def gap(self, x: Tensor) -> Tensor:
        x = x.double()
        return (7 * x**2 / 2 + 9 * (1 - x.cos())).sum(-1) / 16

    def gradient(self, x: Tensor) -> Tensor:
        return x.sin().lerp_(x, 7 / 16)


class Logistic(KnownLoss):
    """Ridge logistic regression on the Wisconsin breast cancer data, with noise from sampling.

    The 569 examples (Wolberg, Street and Mangasarian) ship with scikit-learn. The inputs are their
    ten mean features, standardised, and an intercept.
    """

    mu = 0.01

    def __init__(self, batch_sizes: Sequence[int]) -> None:
        from sklearn.datasets import load_breast_cancer
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import add_dummy_feature, scale

        features, labels = load_breast_cancer(return_X_y=True)
        features = add_dummy_feature(scale(features[:, :10]))
        # Each example times its label's sign: the loss is then softplus(−example·x).
        self._examples = torch.tensor(features * (2 * labels[:, None] - 1), dtype=torch.float32)
        solver = LogisticRegression(
            C=1 / (self.mu * len(labels)), fit_intercept=False, solver="newton-cholesky", tol=1e-12
        )
        minimum = torch.from_numpy(solver.fit(features, labels).coef_[0])
        self._least, self.distance = self._loss(minimum), minimum.norm().item()
        self.start = torch.zeros_like(self._examples[0])
        self.L = float(np.linalg.norm(features, 2) ** 2 / (4 * len(labels)) + self.mu)

        sizes = sorted(batch_sizes, reverse=True)
        deviations = (self._examples / 2).std(0, correction=0)  # of one example, at the start
        self.sigmas = tuple(deviations.norm().item() / math.sqrt(size) for size in sizes)
        self.coordinate_noise = deviations.max().item() / math.sqrt(sizes[-1])
        # Each level takes the mean over the first examples of the largest batch.
        shares = [(np.arange(sizes[0]) < size) / size for size in sizes]
        self._shares = self.start.new_tensor(np.array(shares)[:, None, None])

    def gap(self, x: Tensor) -> Tensor:
        return self._loss(x.double()) - self._least

    def gradient(self, x: Tensor) -> Tensor:
        errors = (x.neg() @ self._examples.T).sigmoid_()
        return self.mu * x - errors @ self._examples / len(self._examples)

    def batch(self, workers: int, runs: int, rng: np.random.Generator) -> BatchGradient:
        drawn = rng.integers(len(self._examples), size=(workers, runs, self._shares.shape[-1]))
        examples = F.embedding(torch.from_numpy(drawn), self._examples)

        def gradient(x: Tensor) -> Tensor:
            errors = torch.einsum("m...nd,mnbd->m...nb", x.neg(), examples).sigmoid_()
            pull = torch.einsum("m...nb,mnbd->m...nd", errors.mul_(self._shares), examples)
            return x.mul(self.mu).sub_(pull)

        return gradient

    def _loss(self, x: Tensor) -> Tensor:
        margins = x @ self._examples.double().T
        return F.softplus(-margins).mean(-1) + self.mu / 2 * x.square().sum(-1)
