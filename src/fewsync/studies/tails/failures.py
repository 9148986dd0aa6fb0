"""SGD on f = ‖x‖²/2, from 1 in every coordinate, with heavy-tailed noise of size σ = 1 in each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fewsync.algorithms.server_optimizers import FedAvg
from fewsync.studies.driver import Ensemble

_THRESHOLD = 3.0  # The least that the theory allows: max(3σ, 2·max |∇f|).


@dataclass(frozen=True)
class Trial:
    """`steps` steps at the rate `lr`. A run fails if it ends with f ≥ `target` · f(x0)."""

    steps: int
    lr: float
    target: float


@dataclass(frozen=True)
class StudentT:
    """Student's t in each coordinate, scaled to variance 1."""

    degrees: float
    dimensions = 4

    def __str__(self) -> str:
        return f"Student-t, ν = {self.degrees:.15g}"

    @property
    def moment(self) -> float:
        return self.degrees

    def draw(
        self, trials: Sequence[Trial], step: int, runs: int, rng: np.random.Generator
    ) -> list[NDArray[np.float64]]:
        # The trials share their draws, which cost more than their steps.
        noise = rng.standard_t(self.degrees, (runs, self.dimensions))
        return [noise * math.sqrt(1 - 2 / self.degrees)] * len(trials)

    def exact(self, trial: Trial) -> float:
        return math.nan


@dataclass(frozen=True)
class LastKick:
    """The example of Cheng and Glasgow's Theorem E.1: no noise, but for a rare kick at the end."""

    moment: float
    dimensions = 1

    def __str__(self) -> str:
        return f"Theorem E.1, α = {self.moment:g}"

    def draw(
        self, trials: Sequence[Trial], step: int, runs: int, rng: np.random.Generator
    ) -> list[NDArray[np.float64]]:
        return [self._noise(trial, step, (runs, 1), rng) for trial in trials]

    def exact(self, trial: Trial) -> float:
        """The probability of failure without clipping."""
        return 1.0 if _fails_anyway(trial) else float(_kick(trial) ** -self.moment)

    def _noise(
        self, trial: Trial, step: int, shape: tuple[int, int], rng: np.random.Generator
    ) -> NDArray[np.float64]:
        if step < trial.steps or _fails_anyway(trial):
            return np.zeros(shape)
        chance = _kick(trial) ** -self.moment
        kicks: NDArray[np.float64] = np.array([-1.0, 0, 1]) * _kick(trial)
        return rng.choice(kicks, shape, p=[chance / 2, 1 - chance, chance / 2])


def _fails_anyway(trial: Trial) -> bool:
    return (1 - trial.lr) ** trial.steps > math.sqrt(trial.target)


def _kick(trial: Trial) -> float:
    return max(1, 2 * math.sqrt(trial.target) / trial.lr)


def clippings(dimensions: int) -> dict[str, dict[str, Any]]:
    return {
        "none": {},
        "coordinate-wise": {"clip_value": _THRESHOLD},
        "global": {"clip_norm": _THRESHOLD * math.sqrt(dimensions)},
    }


def count_failures(
    noise: StudentT | LastKick, trials: Sequence[Trial], runs: int, rng: np.random.Generator
) -> dict[tuple[str, Trial], int]:
    """How many of `runs` runs fail, for each clipping and trial. Clippings see the same draws."""
    start = torch.ones(runs, noise.dimensions, dtype=torch.float64)
    ways = clippings(noise.dimensions)
    ensembles = {
        (name, trial): Ensemble(FedAvg(lr=trial.lr, **clipping), start)
        for name, clipping in ways.items()
        for trial in trials
    }
    for step in range(1, max(trial.steps for trial in trials) + 1):
        running = [trial for trial in trials if trial.steps >= step]
        for trial, drawn in zip(running, noise.draw(running, step, runs, rng), strict=True):
            for name in ways:
                ensembles[name, trial].round([partial(torch.add, other=torch.from_numpy(drawn))])
    return {
        (name, trial): int((ensemble.x.square().mean(-1) >= trial.target).sum())
        for (name, trial), ensemble in ensembles.items()
    }
