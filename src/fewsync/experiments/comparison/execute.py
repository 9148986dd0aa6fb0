"""Carrying out a comparison: the trials, and then each winner on every seed."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from fewsync import data
from fewsync.core.errors import InputError
from fewsync.core.files import locked
from fewsync.core.launch import is_launched
from fewsync.core.progress import Progress, progress_bar
from fewsync.core.storage import checksum
from fewsync.experiments.comparison import tuning
from fewsync.experiments.comparison.plan import ComparisonPlan
from fewsync.experiments.comparison.pool import PlannedRun, RunAll, pool
from fewsync.experiments.comparison.resuming import record_plan
from fewsync.experiments.dry_run import check_starts, time_estimate
from fewsync.experiments.importing import short_names
from fewsync.experiments.problem import build_problem, completed
from fewsync.experiments.user_code import source_of
from fewsync.runs.comparison import ComparisonFolder, TuningResult
from fewsync.runs.descriptions import finished_outcome
from fewsync.runs.history import count_rounds

_PROCESS_BYTES = 1 << 30
"""What a process needs besides its data."""


def carry_out(
    plan: ComparisonPlan,
    splits: data.Splits,
    path: Path,
    processes: int | None,
    say: Callable[[str], None],
) -> None:
    """Runs that have finished in `path` are skipped, and those that have begun are resumed."""
    if is_launched():
        raise InputError("fewsync compare shares the cores by itself. Run it without torchrun.")
    folder = ComparisonFolder(path)
    plan = _settled(plan, splits)
    _check_all_start(plan, splits, folder)
    each = plan.tuning.trials * plan.tuning.tuning_rounds + len(plan.seeds) * plan.shared.rounds
    planned = partial(PlannedRun, job_rounds=len(plan.methods) * each)
    trials = [
        [
            planned(plan.trial_config(method, point), folder.trial(method.slug, number))
            for number, point in enumerate(plan.trials(method), start=1)
        ]
        for method in plan.methods
    ]

    def finals(winners: Sequence[dict[str, Any]]) -> list[PlannedRun]:
        return [
            planned(plan.final_config(method, winner, seed), folder.final(method.slug, seed))
            for seed in plan.seeds
            for method, winner in zip(plan.methods, winners, strict=True)
        ]

    with locked(path):
        record_plan(folder, plan, _fingerprints(plan, splits))
        for line in (*splits.notes, *_outline(plan, path)):
            say(line)
        # The methods take turns, so that an early estimate of the time holds for all of them.
        first = _unfinished([run for turn in zip(*trials, strict=True) for run in turn])
        later = _unfinished(finals([{}] * len(plan.methods)))
        size = min(processes or _processes(plan, splits), max(len(first), len(later)))
        rounds = sum(map(_rounds_left, first + later))
        if size:
            config = (first + later)[0].config
            for line in time_estimate(build_problem(config, splits), rounds / size):
                say(line)
        with pool(size, splits) as run_all, progress_bar("round", rounds) as progress:
            _run_counting(run_all, first, progress, size)
            _run_counting(
                run_all, _unfinished(finals(_winners(plan, trials, folder))), progress, size
            )


def _outline(plan: ComparisonPlan, path: Path) -> list[str]:
    trials, rounds, seeds = plan.tuning.trials, plan.tuning.tuning_rounds, len(plan.seeds)
    first = f"{trials} trials of {rounds} rounds, then " if trials else ""
    return [
        f"Comparing {', '.join(method.label for method in plan.methods)} in {path}",
        f"Each gets {first}{seeds} seed{'s' * (seeds > 1)} of {plan.shared.rounds} rounds.",
    ]


def _settled(plan: ComparisonPlan, splits: data.Splits) -> ComparisonPlan:
    """With a fixed number of threads a run, since rounding must not depend on what else runs."""
    shared = completed(plan.shared, splits)
    if shared.workers == "auto" and shared.device == "cpu":
        cores = torch.get_num_threads() // (len(plan.methods) * len(plan.seeds))
        shared = shared.model_copy(update={"workers": max(1, cores)})
    if splits.classes is None and plan.tuning.tuning_measure == "validation_accuracy":
        raise InputError("Regression has no accuracy, so tuning_measure must be validation_loss.")
    if plan.tuning.trials and not round(plan.tuning.tuning_share * len(splits.train[1])):
        raise InputError("tuning_share leaves no example to judge the trials on.")
    return replace(plan, shared=shared)


def _check_all_start(plan: ComparisonPlan, splits: data.Splits, folder: ComparisonFolder) -> None:
    for method in plan.methods:
        if not folder.has_begun(method.slug):
            point = next(iter(plan.trials(method)), {})
            check_starts(build_problem(plan.final_config(method, point, plan.seeds[0]), splits))


def _fingerprints(plan: ComparisonPlan, splits: data.Splits) -> dict[str, int]:
    """What finished runs stand for, but no setting shows."""
    owners = [torch.from_numpy(splits.owners.train)] if splits.owners else []
    references = [plan.shared.model, *(method.fixed["algorithm"] for method in plan.methods)]
    rules = (str(method.fixed.get("aggregator")) for method in plan.methods)
    references += [name for name in rules if ".py:" in name]
    sources = [source_of(name) for name in references if name and ":" in name]
    names = short_names(str(file) for file in sources if file)
    return {"the data": checksum([*splits.train, *splits.test, *owners])} | {
        f"the code in {name}": zlib.crc32(Path(file).read_bytes()) for file, name in names.items()
    }


def _processes(plan: ComparisonPlan, splits: data.Splits) -> int:
    if plan.shared.device != "cpu" or plan.shared.workers == "auto":
        return 1
    # Each reads the data, and copies it once more into clients.
    each = _PROCESS_BYTES + 2 * sum(tensor.nbytes for tensor in (*splits.train, *splits.test))
    room = psutil.virtual_memory().available // each
    return max(1, min(torch.get_num_threads() // max(1, plan.shared.workers), room))


def _unfinished(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    return [run for run in runs if finished_outcome(run.folder, run.config.rounds) is None]


def _rounds_left(run: PlannedRun) -> int:
    return max(0, run.config.rounds - count_rounds(run.folder))


def _run_counting(
    run_all: RunAll, runs: Sequence[PlannedRun], progress: Progress, processes: int
) -> None:
    left = {run.folder: _rounds_left(run) for run in runs}

    def on_round(run: PlannedRun, number: int, seconds: float) -> None:
        if run.config.rounds - number < left[run.folder]:  # else repeated since a checkpoint
            left[run.folder] -= 1
            progress.advance(seconds=seconds / processes)

    run_all(runs, on_round)
    if never_run := sum(left.values()):  # of runs that diverged or stopped early
        progress.advance(never_run)


def _winners(
    plan: ComparisonPlan, trials: list[list[PlannedRun]], folder: ComparisonFolder
) -> list[dict[str, Any]]:
    if not plan.tuning.trials:
        return [{}] * len(plan.methods)
    measure = plan.tuning.tuning_measure
    searches = {
        method.label: tuning.choose(
            plan.trials(method), [tuning.score(run, measure) for run in runs], measure
        )
        for method, runs in zip(plan.methods, trials, strict=True)
    }
    rounds = plan.tuning.tuning_rounds
    folder.write_tuning(TuningResult(measure=measure, rounds=rounds, methods=searches))
    return [search.winner or {} for search in searches.values()]
