"""Measures the sharpness of each stored run, and a loss surface for each method.

All the runs that share a data set are measured on one sample of its training data.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from fewsync.adapters.objective import Loss
from fewsync.core.errors import InputError
from fewsync.core.progress import progress_bar
from fewsync.core.seeding import generator
from fewsync.core.settings import Count, Seed, Settings
from fewsync.core.storage import checksum
from fewsync.data import Splits
from fewsync.experiments.config import RunConfig
from fewsync.experiments.problem import (
    OF_OWN_DATA,
    Pair,
    client_test_rows,
    load_data,
    validation_rows,
)
from fewsync.geometry.hessian import Probes, sharpness_of
from fewsync.geometry.objective import DataLoss, Stream, objective_of
from fewsync.geometry.runs import TrainedRun
from fewsync.geometry.surfaces import Landscape, check_comparable, grid_axis, surface_of
from fewsync.simulation.checks import checked_device

_SOURCE = ("dataset", "data", "max_clients", *OF_OWN_DATA)


class Pool:
    """The examples of a data set that none of its runs held out."""

    def __init__(self, splits: Splits, number: int) -> None:
        self.splits, self.number = splits, number
        self._trained = np.ones(len(splits.train[1]), dtype=bool)

    def add(self, config: RunConfig) -> None:
        """Removes from the pool the examples that the run with `config` held out."""
        self._trained[validation_rows(config, self.splits)] = False
        self._trained[client_test_rows(config, self.splits)] = False

    def sample(self, size: int, seed: int) -> Pair:
        if not self._trained.any():
            raise InputError("No example was in every run's training data. Give fewer runs.")
        shuffled = generator(seed, Stream.SAMPLE).permutation(len(self._trained))
        rows = torch.from_numpy(shuffled[self._trained[shuffled]][:size])
        inputs, targets = self.splits.train
        return inputs[rows], targets[rows]


class Pools:
    """Keeps a `Pool` for each data set, so that each data set is read only once."""

    def __init__(self) -> None:
        self._by_source: dict[str, Pool] = {}
        self._by_contents: dict[int, Pool] = {}

    def add(self, config: RunConfig) -> Pool:
        """Adds a run to the pool of its data set, and returns that pool."""
        source = repr([getattr(config, name) for name in _SOURCE])
        if source not in self._by_source:
            splits = load_data(config)
            # Copies of a data set at different paths share one pool.
            self._by_source[source] = self._by_contents.setdefault(
                checksum(splits.train), Pool(splits, len(self._by_contents) + 1)
            )
        pool = self._by_source[source]
        pool.add(config)
        return pool


@dataclass(frozen=True, kw_only=True)
class Survey(Settings):
    """What to measure. `fewsync landscape --help` describes each setting."""

    examples: Count
    points: int
    radius: float
    probes: Probes
    batch_size: Count
    seed: Seed
    device: str

    def __post_init__(self) -> None:
        super().__post_init__()
        grid_axis(self.points, self.radius)
        checked_device(self.device)


class _Trained(NamedTuple):
    method: str
    run: TrainedRun
    model: nn.Module
    loss: Loss
    pool: Pool


def measure(
    methods: Mapping[str, Sequence[TrainedRun]], survey: Survey, note: Callable[[str], None]
) -> tuple[pd.DataFrame, Landscape]:
    """Returns a table of sharpness with a row for each run, and each method's first surface.

    A method's surface is measured on its run with the lowest seed.
    """
    everyone = _load(methods, note)
    samples = {
        pool: pool.sample(survey.examples, survey.seed) for pool in {o.pool for o in everyone}
    }
    device = checked_device(survey.device)

    @contextmanager
    def objective_for(one: _Trained) -> Iterator[DataLoss]:
        arguments = samples[one.pool], one.loss, survey.batch_size, survey.seed
        with _blaming(one.run.folder), objective_of(one.model.to(device), *arguments) as objective:
            one.model.cpu()  # The objective has its own copy.
            yield objective

    rows = []
    with progress_bar("sharpness", len(everyone)) as bar:
        for one in everyone:
            with objective_for(one) as objective:
                row = {
                    "method": one.method,
                    "seed": one.run.config.seed,
                    **asdict(sharpness_of(objective, survey.probes, bar)),
                    "weight_norm": objective.centre.norm().item(),
                    "examples": len(samples[one.pool][1]),
                    "data_set": one.pool.number,
                    "folder": str(one.run.folder),
                }
            rows.append(row)

    axis, surfaces = grid_axis(survey.points, survey.radius), {}
    with progress_bar("surfaces", len(methods)) as bar:
        for one in everyone:
            if one.method not in surfaces:
                with objective_for(one) as objective:
                    surfaces[one.method] = surface_of(objective, axis, bar)
    return pd.DataFrame(rows), Landscape(axis, surfaces)


def _load(
    methods: Mapping[str, Sequence[TrainedRun]], note: Callable[[str], None]
) -> list[_Trained]:
    """Loads every model first, so that any error appears before the slow measurements begin."""
    everyone, pools = [], Pools()
    for method, runs in methods.items():
        for run in runs:
            with _blaming(run.folder):
                pool = pools.add(run.config)
                problem = run.rebuild(pool.splits)
                # This is only a warning, because another machine may round differently.
                if run.data_changed(problem):
                    note(f"Warning: the data is not exactly what {run.folder} was trained on.")
            everyone.append(_Trained(method, run, problem.model, problem.loss, pool))
    # A method's seeds differ in nothing else, so any one of them stands for it.
    check_comparable({one.method: one.model for one in everyone})
    return everyone


@contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    """Puts the run's folder in front of the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{folder}: {error}") from error
