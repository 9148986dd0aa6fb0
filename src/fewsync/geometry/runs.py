"""Finds finished runs on disk, and groups those that are seeds of one method."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from fewsync.adapters.examples import Reader, fingerprint
from fewsync.core.errors import InputError
from fewsync.data import Splits
from fewsync.experiments.config import RunConfig, anchored
from fewsync.experiments.problem import Problem, build_problem, protects_examples
from fewsync.experiments.resolving import FREE
from fewsync.experiments.runner import method_name
from fewsync.experiments.trained import check_whole_model
from fewsync.experiments.user_code import is_code, not_trusted
from fewsync.runs.descriptions import (
    config_path,
    finished_outcome,
    read_config,
    read_data_fingerprint,
)
from fewsync.runs.discovery import find_rebuildable_runs
from fewsync.runs.files import settings_in
from fewsync.runs.folder import RunFolder

# Runs may differ in these, and still be seeds of one method.
_INCIDENTAL = (FREE - {"rounds", "data"}) | {"seed", "out"}


@dataclass(frozen=True)
class TrainedRun:
    folder: Path
    config: RunConfig
    """The settings that rebuild the run's data and model.

    Rebuilding runs no code from these settings, except for a model that the user has named.
    """
    name: str
    method: str
    """All the settings in which the seeds of one method agree, as JSON."""

    def rebuild(self, splits: Splits) -> Problem:
        """Returns the run's problem, with the trained weights loaded into its model."""
        check_whole_model(self.folder)
        problem = build_problem(self.config, splits)
        RunFolder(self.folder).load_model(problem.model)
        return problem

    def data_changed(self, problem: Problem) -> bool:
        """Returns whether `problem`'s data differs from the fingerprint that the run recorded."""
        recorded = read_data_fingerprint(self.folder)
        test = problem.test if self.config.evaluate_test else None
        parts = (part for part in (*problem.clients, problem.validation, test) if part)
        examples = (Reader(nn.Identity())(part, "the data") for part in parts if len(part[1]))
        return bool(fingerprint(examples) != recorded)


def find_methods(
    folders: Sequence[Path],
    data: str | None,
    note: Callable[[str], None],
    models: Sequence[str] = (),
) -> dict[str, list[TrainedRun]]:
    """Returns the finished runs in `folders`, grouped by method and sorted by seed.

    `data` says where the runs' data is now. `models` lists the user's own models whose code may be
    run. `note` is called with a message for each run that is left out.
    """
    # A run's own device need not exist here.
    changes: dict[str, Any] = {"device": "cpu"} | ({"data": data} if data else {})
    runs: dict[Path, TrainedRun] = {}
    for given in folders:
        for folder in find_rebuildable_runs(given):
            run = _opened(folder, changes)
            outcome = finished_outcome(folder, run.config.rounds)
            if outcome is not None and not outcome.diverged:
                runs.setdefault(folder.resolve(), run)
                continue
            fault = "is unfinished" if outcome is None else "diverged"
            if folder == given:
                advice = " Finish it with fewsync run --resume." if outcome is None else ""
                raise InputError(f"{folder} {fault}, so it has no minimum to measure.{advice}")
            # One such run should not stand in the way of a whole comparison.
            note(f"Leaving out {folder}, which {fault}.")
    if not runs:
        raise InputError("None of the runs has finished.")
    return _named(_grouped(_with_models(list(runs.values()), models)))


def _opened(folder: Path, changes: dict[str, Any]) -> TrainedRun:
    """Reads a run's settings, without importing any algorithm or aggregator that they name."""
    stored = anchored(read_config(folder), config_path(folder).parent)
    with settings_in(config_path(folder)):
        whole = RunConfig.of(stored | changes).located()
    kept = {name: value for name, value in whole.as_written().items() if name not in _INCIDENTAL}
    settings = json.dumps(kept, sort_keys=True, default=str)
    # Nothing is trained here, so drop the privacy settings, which restrict how data is read.
    # Privacy for examples stays, since it also decides which rows were held out.
    parts = {n: v for n, v in whole.parts.items() if n.startswith("privacy_")}
    config = replace(whole, parts=parts if protects_examples(whole) else {})
    return TrainedRun(folder, config, method_name(whole), settings)


def _with_models(runs: list[TrainedRun], given: Sequence[str]) -> list[TrainedRun]:
    """Matches each run that used custom model code with one of the `given` models.

    The model's file may have moved since the run. A run without a clear match raises an error.
    """
    paths = [anchored({"model": name}, Path.cwd())["model"] for name in given]
    stored = {name for run in runs if is_code(name := run.config.model or "")}

    def chosen(run: TrainedRun) -> TrainedRun:
        if (name := run.config.model or "") not in stored or name in paths:
            return run
        alike = [path for path in paths if len(stored) == 1 or Path(path).name == Path(name).name]
        if len(alike) != 1 or sum(Path(each).name == Path(name).name for each in stored) > 1:
            raise not_trusted(run.folder, name)
        return replace(run, config=replace(run.config, model=alike[0]))

    return list(map(chosen, runs))


def _grouped(runs: Sequence[TrainedRun]) -> list[list[TrainedRun]]:
    """Groups the runs that differ only in their seed and in incidental settings."""
    groups: dict[tuple[str, int], list[TrainedRun]] = {}
    seen: Counter[tuple[str, int]] = Counter()
    for run in runs:
        settings = run.method
        # A repeated seed says nothing about the spread, so it goes into a separate group.
        seen[settings, run.config.seed] += 1
        groups.setdefault((settings, seen[settings, run.config.seed]), []).append(run)
    return [sorted(group, key=lambda run: run.config.seed) for group in groups.values()]


def _named(groups: Sequence[list[TrainedRun]]) -> dict[str, list[TrainedRun]]:
    labels = [runs[0].name for runs in groups]
    return {
        label if labels.count(label) == 1 else f"{label} ({runs[0].folder})": runs
        for label, runs in zip(labels, groups, strict=True)
    }
