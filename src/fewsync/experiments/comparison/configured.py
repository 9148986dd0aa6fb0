"""A comparison that a file, a recipe or flags describe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import fewsync.migration as migration
from fewsync import data
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.storage import checksum
from fewsync.experiments.comparison.execute import carry_out
from fewsync.experiments.comparison.experiment import Experiment, Terms, check_adds_to
from fewsync.experiments.comparison.plan import ComparisonPlan, PlannedMethod
from fewsync.experiments.comparison.pool import processes_for, threads_for
from fewsync.experiments.comparison.reading import read_plan, read_plans
from fewsync.experiments.comparison.search import Point, samples
from fewsync.experiments.comparison.variation import Setting, Variation
from fewsync.experiments.config import RunConfig, anchored, privacy_of
from fewsync.experiments.dry_run import check_starts, quiet, time_estimate
from fewsync.experiments.problem import (
    Problem,
    build_problem,
    completed,
    for_another_method,
    load_data,
)
from fewsync.experiments.runner import FREE, run_problem, start_fingerprint
from fewsync.experiments.user_code import imported, short_names
from fewsync.migration import comparisons as format1
from fewsync.runs.comparison import FROM_PYTHON, ComparisonFolder
from fewsync.runs.files import settings_in
from fewsync.simulation.fingerprint import fingerprint
from fewsync.simulation.result import Callback


@dataclass
class Source:
    """A comparison's data, loaded on first use.

    It is not pickled, so each process reads it again.
    """

    config: RunConfig
    _splits: data.Splits | None = None
    _last: Problem | None = None

    @property
    def splits(self) -> data.Splits:
        self._splits = self._splits or load_data(self.config)
        return self._splits

    def problem(self, config: RunConfig) -> Problem:
        """Returns the problem for `config`, reusing the last partition if possible.

        Partitioning the examples can take a fifth of the time of a short trial.
        """
        # In two statements, so that the old clients are freed before new ones are made.
        self._last = self._last and for_another_method(self._last, config)
        self._last = self._last or build_problem(config, self.splits)
        return self._last

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.config,)


def stored_settings(folder: ComparisonFolder) -> dict[str, Any]:
    """Returns the checked settings of the comparison that the command stored in `folder`."""
    folder.check_whole()
    settings = anchored(folder.read_plan(), folder.plan_path.parent)
    if settings.get(FROM_PYTHON):
        raise InputError(f"fewsync.compare made {folder.path}. To carry on, call it again.")
    with quiet(), settings_in(folder.plan_path):
        read_plans(settings)
    return settings


def _stored_plan(folder: ComparisonFolder) -> ComparisonPlan:
    with quiet():
        return read_plan(stored_settings(folder))


def carry_out_plans(
    plans: Sequence[tuple[Setting, ComparisonPlan]],
    path: Path,
    processes: int | None,
    say: Callable[[str], None] | None,
) -> None:
    """Runs or resumes, in `path`, the plan for each combination of `vary`."""
    settings, first = [setting for setting, _ in plans], plans[0][1]
    migration.check_no_seeded_noise(path)
    if (folder := ComparisonFolder(path / settings[0].stored.folder)).has_runs():
        first = format1.as_stored(first, _stored_plan(folder))
    source = Source(first.shared)
    experiments = [
        Configured(plan, source, path / s.stored.folder, len(plans)) for s, plan in plans
    ]
    vary = {key: list(dict.fromkeys(s.values[key] for s in settings)) for key in settings[0].values}
    variation = Variation(ComparisonFolder(path), settings, first.to_toml(vary)) if vary else None
    carry_out(experiments, path, processes, say, source.splits.notes, variation)


class Configured(Experiment):
    """An `Experiment` whose runs are each described by a `RunConfig`."""

    def __init__(self, plan: ComparisonPlan, source: Source, path: Path, settings: int = 1) -> None:
        self.folder, self._source = ComparisonFolder(path), source
        plan = format1.with_rows_of(plan, source.config)
        plan = _settled(plan, source.splits, settings)
        if self.folder.has_runs():
            plan = format1.as_stored(plan, _stored_plan(self.folder))
        self._plan, self.rounds = plan, plan.shared.rounds
        self.methods, self.seeds, self.tuning = plan.methods, plan.seeds, plan.tuning
        self.measure = plan.tuning.tuning_measure
        self.maximises = self.measure == "validation_accuracy"
        self.scores_clients = bool(plan.shared.client_test)
        self.privacy = privacy_of(plan.shared)

    def algorithm(self, method: PlannedMethod) -> Algorithm:
        return self.final_spec(method, {}, self.seeds[0]).build_algorithm()

    def trial_spec(self, method: PlannedMethod, point: Point) -> RunConfig:
        return self._plan.trial_config(method, point)

    def final_spec(self, method: PlannedMethod, point: Point, seed: int) -> RunConfig:
        return self._plan.final_config(method, point, seed)

    def train(self, spec: RunConfig, folder: Path, callback: Callback) -> None:
        run_problem(
            self._source.problem(spec),
            folder,
            resume=True,
            callbacks=[callback],
            is_in_comparison=True,
            not_private=self.not_private,
        )

    def check_starts(self, method: PlannedMethod) -> None:
        check_starts(self._problem(method))

    def time_estimate(self, rounds: float) -> list[str]:
        return time_estimate(self._problem(self.methods[0]), rounds)

    def _problem(self, method: PlannedMethod) -> Problem:
        point = {} if method.is_open else samples(method.space)[0]
        return build_problem(self.final_spec(method, point, self.seeds[0]), self._source.splits)

    def code_references(self) -> list[str]:
        """Returns the user's own models, algorithms and aggregators, as ``module:object``."""
        names = [self._plan.shared.model]
        for method in self.methods:
            for point in samples(method.space):
                names += [(method.fixed | point).get(key) for key in ("algorithm", "aggregator")]
        return list(dict.fromkeys(name for name in names if isinstance(name, str) and ":" in name))

    def code_fingerprints(self) -> dict[str, int]:
        references = self.code_references()
        short = short_names(name for name in references if ".py:" in name)
        found = {}
        for reference in references:
            file, _, name = short.get(reference, reference).rpartition(":")
            found[f"for {name}, the code in {file}"] = fingerprint(imported(reference))
        return found

    def data_fingerprints(self) -> dict[str, int]:
        splits = self._source.splits
        owners = [torch.from_numpy(splits.owners.train)] if splits.owners else []
        found = {"the data": checksum([*splits.train, *splits.test, *owners])}
        return found | start_fingerprint(self._plan.shared)

    def format_1_fingerprints(self) -> dict[str, int]:
        return self.data_fingerprints() | format1.of_files(self.code_references())

    def to_toml(self) -> str:
        return self._plan.to_toml()

    def check_adds_to_stored(self) -> None:
        check_adds_to(_terms(_stored_plan(self.folder)), _terms(self._plan), self.folder)

    def processes(self) -> int:
        shared, splits = self._plan.shared, self._source.splits
        if shared.device != "cpu" or shared.workers == "auto":
            return 1
        return processes_for(shared.workers, sum(x.nbytes for x in (*splits.train, *splits.test)))


def _settled(plan: ComparisonPlan, splits: data.Splits, settings: int) -> ComparisonPlan:
    shared = completed(plan.shared, splits)
    if shared.workers == "auto" and shared.device == "cpu":
        threads = threads_for(settings * len(plan.methods) * len(plan.seeds))
        shared = shared.model_copy(update={"workers": threads})
    if splits.classes is None and plan.tuning.tuning_measure == "validation_accuracy":
        raise InputError("Regression has no accuracy, so tuning_measure must be validation_loss.")
    if plan.tuning.trials and not round(plan.tuning.tuning_share * len(splits.train[1])):
        raise InputError("tuning_share leaves no example to judge the trials on.")
    return replace(plan, shared=shared)


def _terms(plan: ComparisonPlan) -> Terms:
    settings = plan.shared.model_dump(exclude=FREE | {"out"})
    return Terms(
        settings | plan.tuning.model_dump(),
        {method.label: method.as_written() for method in plan.methods},
        plan.seeds,
        plan.shared.rounds,
        has_budget=plan.shared.privacy_epsilon is not None,
    )
