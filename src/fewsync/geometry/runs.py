"""Finding finished runs on disk, and telling which are seeds of one method."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from fewsync.core.errors import InputError
from fewsync.data import Splits
from fewsync.engines.examples import Reader, fingerprint
from fewsync.experiments.config import RunConfig
from fewsync.experiments.problem import Problem, build_problem
from fewsync.experiments.runner import FREE, method_name, stored_config
from fewsync.runs.descriptions import finished_outcome, read_data_fingerprint
from fewsync.runs.discovery import find_rebuildable_runs
from fewsync.runs.folder import RunFolder

# Runs may differ in these, and still be seeds of one method.
_INCIDENTAL = (FREE - {"rounds", "data"}) | {"seed", "out"}


@dataclass(frozen=True)
class TrainedRun:
    folder: Path
    config: RunConfig

    def rebuild(self, splits: Splits) -> Problem:
        """The run's problem, with the trained weights in its model."""
        if self.config.personal:
            raise InputError(
                f"{self.folder} has personal tensors, so it has no one trained model to measure."
            )
        problem = build_problem(self.config, splits)
        RunFolder(self.folder).load_model(problem.model)
        return problem

    def data_changed(self, problem: Problem) -> bool:
        """Whether `problem`'s data differs from the fingerprint that the run recorded."""
        recorded = read_data_fingerprint(self.folder)
        test = problem.test if self.config.evaluate_test else None
        parts = (part for part in (*problem.clients, problem.validation, test) if part)
        examples = (Reader(nn.Identity())(part, "the data") for part in parts if len(part[1]))
        return bool(fingerprint(examples) != recorded)


def find_methods(
    folders: Sequence[Path], data: str | None, note: Callable[[str], None]
) -> dict[str, list[TrainedRun]]:
    """The runs in `folders` by method, in order of seed. `data` says where their data is now."""
    # A run's own device need not exist here.
    changes = {"device": "cpu"} | ({"data": data} if data else {})
    runs: dict[Path, TrainedRun] = {}
    for given in folders:
        for folder in find_rebuildable_runs(given):
            run = TrainedRun(folder, stored_config(folder, changes))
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
    return _named(_grouped(list(runs.values())))


def _grouped(runs: Sequence[TrainedRun]) -> list[list[TrainedRun]]:
    """Runs are one method only if they differ in their seed and in nothing else that matters."""
    groups: dict[tuple[str, int], list[TrainedRun]] = {}
    seen: Counter[tuple[str, int]] = Counter()
    for run in runs:
        settings = json.dumps(
            run.config.model_dump(exclude=_INCIDENTAL), sort_keys=True, default=str
        )
        # A repeat of a seed is no evidence about the spread, so it stands apart.
        seen[settings, run.config.seed] += 1
        groups.setdefault((settings, seen[settings, run.config.seed]), []).append(run)
    return [sorted(group, key=lambda run: run.config.seed) for group in groups.values()]


def _named(groups: Sequence[list[TrainedRun]]) -> dict[str, list[TrainedRun]]:
    labels = [method_name(runs[0].config) for runs in groups]
    return {
        label if labels.count(label) == 1 else f"{label} ({runs[0].folder})": runs
        for label, runs in zip(labels, groups, strict=True)
    }
