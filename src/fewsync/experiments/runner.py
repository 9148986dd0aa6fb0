"""Running a configuration into a folder, and resuming it from there."""

import re
from collections.abc import Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from fewsync import data
from fewsync.core.errors import InputError
from fewsync.core.settings import Seed, checked
from fewsync.experiments.config import RunConfig, read_file, resolve
from fewsync.experiments.problem import build_problem
from fewsync.simulation.checks import checked_device
from fewsync.simulation.options import FREE_ON_RESUME
from fewsync.simulation.result import Result
from fewsync.simulation.run_folder import RunFolder
from fewsync.simulation.simulate import simulate

CONFIG = "config.toml"

_PASSED_ON = {
    *("rounds", "clients_per_round", "local_epochs", "local_steps", "weighting", "lr_decay"),
    *("drop_rate", "compression", "eval_every", "patience", "diagnostics", "seed", "engine"),
    *("workers", "memory_budget", "device", "autocast", "checkpoint_every"),
}


def folder_for(config: RunConfig) -> Path:
    if config.out is not None:
        return Path(config.out).expanduser()
    name = re.sub(
        r"\W+", "-", f"{datetime.now():%Y%m%d-%H%M%S} {config.dataset} {config.algorithm}"
    )
    candidates = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in count(1))
    return next(path for path in candidates if not path.exists())


def stored_config(folder: Path, changes: Mapping[str, Any]) -> RunConfig:
    """The configuration of the run in `folder`, with such `changes` as leave it the same run."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"There is no run to resume in {folder}: it has no {CONFIG}.")
    stored = read_file(folder / CONFIG)
    before, after = resolve(stored), resolve(stored, changes)
    free = (FREE_ON_RESUME | {"data", "device"}) & set(RunConfig.model_fields)
    for name in RunConfig.model_fields.keys() - free:
        if getattr(before, name) != getattr(after, name):
            raise InputError(
                f"A resumed run cannot change its {name}, only: {', '.join(sorted(free))}."
            )
    return after


def run_config(config: RunConfig, folder: Path, *, resume: bool, progress: bool) -> Result:
    checked("seed", config.seed, Seed)
    checked_device(config.device)  # before a large data set is read for nothing
    problem = build_problem(config)
    place = None if config.data is None else str(Path(config.data).expanduser().resolve())
    complete = config.model_copy(update={"model": problem.model_name, "data": place})
    return simulate(
        problem.model,
        problem.clients,
        config.build_algorithm(),
        batch_size=None if config.batch_size == "full" else config.batch_size,
        augment=data.FlipCrop(config.crop_padding) if config.augment else None,
        test=problem.test,
        validation=problem.validation,
        checkpoint=RunFolder(folder, {CONFIG: complete.to_toml()}),
        resume=resume,
        progress=progress,
        **config.model_dump(include=_PASSED_ON),
    )
