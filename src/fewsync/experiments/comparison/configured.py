"""The source of a comparison's runs when a file, a recipe or flags describe them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w
import torch

from fewsync import data
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.storage import checksum
from fewsync.experiments.comparison.execute import carry_out
from fewsync.experiments.comparison.experiment import RunSpec, Source
from fewsync.experiments.comparison.plan import Plan, PlannedMethod, Terms
from fewsync.experiments.comparison.reading import config_of, read_plan, read_plans
from fewsync.experiments.comparison.search import samples
from fewsync.experiments.comparison.variation import Combination
from fewsync.experiments.config import NAMING_CODE, RunConfig, anchored
from fewsync.experiments.prepared import PreparedRun, quiet
from fewsync.experiments.problem import (
    Problem,
    build_problem,
    completed,
    for_another_method,
    load_data,
    protects_examples,
)
from fewsync.experiments.resolving import FREE, KEYS, algorithm_of, resolve
from fewsync.experiments.runner import prepared, start_fingerprint
from fewsync.experiments.user_code import imported, is_code
from fewsync.migration import comparisons as format1
from fewsync.runs.comparison import FROM_PYTHON, ComparisonFolder
from fewsync.runs.files import settings_in
from fewsync.simulation.fingerprint import fingerprint


def carry_out_configured(
    plans: Sequence[Plan], path: Path, jobs: int | None, say: Callable[[str], None] | None
) -> None:
    """Calls `carry_out` with a source that builds each run from the plans' own settings."""
    folders = (ComparisonFolder(path / plan.combination.stored.folder) for plan in plans)
    plans = [
        format1.as_stored(plan, _stored_plan(folder)) if folder.has_runs() else plan
        for plan, folder in zip(plans, folders, strict=True)
    ]
    # The data is read once, so every combination has the rows of the first.
    plans = [plan.sharing(data_version=plans[0].shared["data_version"]) for plan in plans]
    # If any combination protects examples, all hold out and partition their rows as it must.
    reading = max((resolve(plan.shared) for plan in plans), key=protects_examples)
    carry_out(plans, ConfigSource(reading), path, jobs, say)


def stored_settings(folder: ComparisonFolder) -> dict[str, Any]:
    """Returns the checked settings of the comparison that the command stored in `folder`."""
    folder.check_whole()
    settings = anchored(folder.read_plan(), folder.plan_path.parent)
    if settings.get(FROM_PYTHON):
        raise InputError(f"fewsync.compare made {folder.path}. To carry on, call it again.")
    with quiet(), settings_in(folder.plan_path):
        read_plans(settings)
    return settings


def _stored_plan(folder: ComparisonFolder) -> Plan:
    with quiet():
        return read_plan(stored_settings(folder))


@dataclass
class ConfigSource(Source):
    """Builds each run from a `RunConfig`. Each process reads the data once, on first use."""

    config: RunConfig
    """The settings that say what data to read."""
    _splits: data.Splits | None = None
    _last: Problem | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigSource, (self.config,)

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

    def prepare(self, plan: Plan, spec: RunSpec) -> PreparedRun:
        config = config_of(plan, spec.method, spec.point, spec.seed)
        if spec.trial is not None:
            held_out = {"validation_share": plan.tuning.tuning_share, "evaluate_test": False}
            config = RunConfig.of(config.as_written() | spec.trial | held_out)
        return prepared(self.problem(config))

    def algorithm(self, plan: Plan, method: PlannedMethod) -> Algorithm:
        return algorithm_of(config_of(plan, method, {}, plan.seeds[0]))

    def completed(self, plan: Plan) -> Plan:
        config = resolve(plan.shared)
        if protects_examples(self.config) and not (config.partition or self.splits.owners):
            config = replace(config, partition="iid")
        config = completed(config, self.splits)
        return plan.sharing(model=config.model, partition=config.partition, clients=config.clients)

    def notes(self) -> Sequence[str]:
        return self.splits.notes

    def shared_fingerprints(self, plan: Plan) -> dict[str, int]:
        if not is_code(model := plan.shared["model"]):
            return {}
        file, _, name = Path(model).name.rpartition(":")
        return {f"for {name}, the code in {file}": fingerprint(imported(model))}

    def method_fingerprint(self, plan: Plan, method: PlannedMethod) -> int:
        # Neither moving the folder, nor reordering the table, nor typing 1 for 1.0 is a change.
        table = json.dumps(method.as_written(), sort_keys=True, default=str)
        for reference in (references := _code_references(method)):
            table = table.replace(json.dumps(reference), json.dumps(Path(reference).name))
        return fingerprint([json.loads(table, parse_int=float), *map(imported, references)])

    def data_fingerprints(self, plan: Plan) -> dict[str, int]:
        splits = self.splits
        owners = [torch.from_numpy(splits.owners.train)] if splits.owners else []
        found = {"the data": checksum([*splits.train, *splits.test, *owners])}
        return found | start_fingerprint(resolve(plan.shared))

    def format_1_fingerprints(self, plan: Plan) -> dict[str, int]:
        references = [plan.shared["model"]] * is_code(plan.shared["model"])
        references += [name for method in plan.methods for name in _code_references(method)]
        return self.data_fingerprints(plan) | format1.of_files(references)

    def to_toml(self, plan: Plan, varied: Sequence[Combination] = ()) -> str:
        return plan_text(plan, varied)

    def terms(self, plan: Plan) -> Terms:
        settings = {key: plan.shared.get(key) for key in sorted(KEYS - FREE - {"out"})}
        return Terms(
            settings | asdict(plan.tuning) | {"tuning_goal": plan.tuning.goal},
            {method.label: method.as_written() for method in plan.methods},
            plan.seeds,
            plan.rounds,
            has_budget="privacy_epsilon" in plan.shared,
        )

    def stored_terms(self, folder: ComparisonFolder) -> Terms:
        return self.terms(_stored_plan(folder))


def plan_text(plan: Plan, varied: Sequence[Combination] = ()) -> str:
    """Returns the TOML from which `read_plans` reads `plan`, or all the `varied` plans, back."""
    methods = {method.label: method.as_written() for method in plan.methods}
    values: dict[str, Any] = plan.shared | plan.common | {"seeds": plan.seeds} | asdict(plan.tuning)
    values = {key: value for key, value in values.items() if value is not None and key != "out"}
    for key in varied[0].values if varied else ():
        for table in (values, *methods.values()):
            table.pop(key, None)
        listed = dict.fromkeys(each.values[key] for each in varied)
        values.setdefault("vary", {})[key] = ["none" if v is None else v for v in listed]
    header = "# Written by fewsync. Run it again with: fewsync compare FILE\n"
    return header + tomli_w.dumps(values | {"methods": methods})


def _code_references(method: PlannedMethod) -> list[str]:
    """Returns the user's own code that a method names, each as ``module:object``."""
    tables = (method.fixed | point for point in samples(method.space))
    names = (table.get(key) for table in tables for key in NAMING_CODE)
    return list(dict.fromkeys(name for name in names if isinstance(name, str) and is_code(name)))
