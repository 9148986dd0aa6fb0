"""Measures the sharpness of each stored run, and a loss surface for each method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from torch import nn

from fewsync.adapters.objective import Loss
from fewsync.core.errors import InputError
from fewsync.core.progress import progress_bar
from fewsync.core.settings import Count, Seed, Settings
from fewsync.geometry.hessian import Probes, sharpness_of
from fewsync.geometry.objective import DataLoss, objective_of
from fewsync.geometry.runs import TrainedRun
from fewsync.geometry.samples import Pool, Pools
from fewsync.geometry.surfaces import Landscape, check_comparable, grid_axis, surface_of
from fewsync.simulation.checks import checked_device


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
