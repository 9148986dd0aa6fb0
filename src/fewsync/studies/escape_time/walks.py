"""Runs on the Styblinski-Tang function, h(u) = ½ Σ (u⁴ − 16u² + 5u), until they leave its well."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fewsync.algorithms.interface import Algorithm
from fewsync.algorithms.server_optimizers import FedAdam, FedAdamom, FedAvg, FedAvgM
from fewsync.studies.driver import Batch, Ensemble, normal

_DIMENSIONS, _EXAMPLES, _BATCH = 10, 50_000, 10
_NOISELESS = -2.903534, 0.156731  # h's deeper minimum, and the top of its barrier
_PILOT_RUNS = 15


@dataclass(frozen=True)
class Method:
    at_rate: Callable[[float], Algorithm]
    power: float
    """Sharpness k acts as the rate times k**power. The paper predicts −log Γ ∝ 1 / k**power."""


METHODS = {
    "FedAvg": Method(lambda rate: FedAvg(lr=rate), 1),
    "FedAvgM": Method(lambda rate: FedAvgM(lr=rate), 1),
    "FedAdamom": Method(lambda rate: FedAdamom(lr=rate), 1),
    "FedAdam": Method(lambda rate: FedAdam(lr=1, server_lr=rate, eps=1e-12), 0.5),
}


class NoisyWells:
    """An example's loss is h(√k·x − z), for draws of z with the given variance."""

    def __init__(self, variance: float, rng: np.random.Generator) -> None:
        self.z = z = normal(rng, _EXAMPLES, _DIMENSIONS) * math.sqrt(variance)
        # h′(u − z) = 2u³ + a·u² + b·u + c, so a batch needs only its means of a, b and c.
        self._coefficients = torch.cat([-6 * z, 6 * z**2 - 16, 16 * z - 2 * z**3 + 2.5], dim=1)
        flat = np.roots([2, 0, 6 * variance - 16, 2.5])  # where the expected loss is flat
        self.has_two_wells = bool(np.isreal(flat).all())
        low, middle, _ = sorted(map(float, flat.real))
        self.start, self.exit = (low, middle) if self.has_two_wells else _NOISELESS

    def batch(self, examples: Tensor, root_k: Tensor) -> Batch:
        """The gradient for runs that each have a row of `examples` and of `root_k`."""
        a, b, c = F.embedding_bag(examples, self._coefficients, mode="mean").chunk(3, dim=1)

        def gradient(x: Tensor) -> Tensor:
            u = x * root_k
            return c.addcmul(b.addcmul(a.add(u, alpha=2), u), u).mul_(root_k)

        return gradient

    def escape_times(
        self, algorithm: Algorithm, k: NDArray[np.float64], cap: int, rng: np.random.Generator
    ) -> NDArray[np.float64]:
        """For each k, the round in which a coordinate of one run reached the exit, or infinity."""
        times, inside = np.full(k.size, math.inf), np.arange(k.size)
        root_k = torch.tensor(np.sqrt(k), dtype=torch.float32).reshape(-1, 1)
        runs = Ensemble(algorithm, (self.start / root_k).expand(-1, _DIMENSIONS))
        for number in range(1, cap + 1):
            examples = torch.from_numpy(rng.integers(_EXAMPLES, size=(len(inside), _BATCH)))
            runs.round([self.batch(examples, root_k)])
            u = runs.x * root_k
            if u.max().item() < self.exit:
                continue
            stays = (u < self.exit).all(dim=1)
            times[inside[~stays.numpy()]] = number
            inside, root_k = inside[stays.numpy()], root_k[stays]
            runs.keep(stays)
            if not len(inside):
                break
        return times.reshape(k.shape)

    def rate_for(self, method: Method, k: float, rounds: int, rng: np.random.Generator) -> float:
        """The lowest rate at which half of some pilot runs at sharpness `k` escape in `rounds`."""
        rates = np.geomspace(1e-6, 10, 15)
        # Twice: to within a factor of 3, then of 1.09. As k acts as a rate, one ensemble tries all.
        for _ in range(2):
            sharpness = np.repeat(rates[:, None], _PILOT_RUNS, axis=1) ** (1 / method.power)
            times = self.escape_times(method.at_rate(1), sharpness, rounds, rng)
            escapes = np.isfinite(np.median(times, axis=1))
            lowest = rates[escapes.argmax() if escapes.any() else -1]
            rates = np.geomspace(lowest * rates[0] / rates[1], lowest, len(rates))
        return float(f"{lowest / k**method.power:.2g}")
