"""Pooling runs into methods, and saying when those cannot be compared."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fewsync.reports.runs import Run, Status, without_seed

# What makes the problem, as run.json records it and as config.toml does.
_SIMULATED = ("clients", "clients_per_round", "sampler", "drop_rate", "augment")
_CONFIGURED = (
    *("dataset", "data", "target", "client_column", "ignore", "task", "test_share"),
    *("max_clients", "validation_share", "model"),
    *("partition", "dirichlet_alpha", "shards_per_client"),
)


@dataclass(frozen=True, eq=False)
class Method:
    """Runs that differ in their seed alone."""

    name: str
    runs: list[Run]

    @property
    def label(self) -> str:
        return self.runs[0].label

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings


def written(value: Any) -> str:
    """A setting's value, as one would type it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def assignments(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={written(value)}" for name, value in settings.items())


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({written(each.get(name)) for each in settings}) > 1]


def short_paths(runs: Sequence[Run]) -> Callable[[Path], str]:
    """Paths from the folder that all runs share, so that a report tells nothing of its machine."""
    root = os.path.commonpath([run.folder.parent for run in runs])
    return lambda path: os.path.relpath(path, root)


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _pools(runs: Iterable[Run]) -> list[list[Run]]:
    return _grouped(runs, lambda run: (run.label, assignments(dict(sorted(run.settings.items())))))


def _data_differs(runs: Iterable[Run]) -> bool:
    """The fingerprint covers the partition, so only runs of one seed are expected to share it."""
    known = (run for run in runs if "the data" in run.identity)
    return any(
        len({str(run.identity["the data"]) for run in same_seed}) > 1
        for same_seed in _grouped(known, lambda run: run.seed)
    )


def pool(runs: Sequence[Run]) -> tuple[list[Method], list[str]]:
    """The methods, and a sentence for each run that is left out."""
    short = short_paths(runs)
    left_out = [
        f"Left out: {short(r.folder)} has no round yet." for r in runs if not r.history.rounds
    ]
    started: list[Run] = []
    for group in _pools(run for run in runs if run.history.rounds):
        if _data_differs(group):  # Only their folders tell these apart.
            group = [
                replace(r, settings=r.settings | {"in": short(without_seed(r.folder, r.seed))})
                for r in group
            ]
        started += group

    methods = []
    for same_label in _grouped(started, lambda run: run.label):
        groups = _pools(same_label)
        names = differing([group[0].settings for group in groups])
        for group in groups:
            kept = []
            for repeats in _grouped(group, lambda run: run.seed):
                longest, *others = sorted(repeats, key=lambda run: -run.history.rounds)
                kept.append(longest)
                left_out += [
                    f"Left out: {short(other.folder)} has the settings and the seed of "
                    f"{short(longest.folder)}."
                    for other in others
                ]
            # A run made from Python does not record how long it was meant to be.
            length = max(run.history.rounds for run in kept)
            kept = [replace(run, planned=run.planned or length) for run in kept]
            detail = assignments({name: group[0].settings.get(name) for name in names})
            name = f"{group[0].label} ({detail})" if detail else group[0].label
            methods.append(Method(name, sorted(kept, key=lambda run: run.seed)))
    return methods, left_out


def _conditions(run: Run) -> dict[str, Any]:
    recorded = run.config | run.identity
    conditions = {name: recorded.get(name) for name in _SIMULATED}
    conditions["clients_per_round"] = conditions["clients_per_round"] or conditions["clients"]
    conditions["augment"] = bool(conditions["augment"])
    if run.config:
        conditions |= {name: run.settings.get(name) for name in _CONFIGURED}
    if run.config or run.status is Status.FINISHED:
        conditions["rounds"] = run.planned
    return conditions


def mismatch(methods: Sequence[Method]) -> str | None:
    """A sentence on what differs besides the methods, if anything does."""
    runs = [run for method in methods for run in method.runs]
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        for name, value in _conditions(run).items():
            values[name][written(value)] = None
    found = [f"{name} ({', '.join(seen)})" for name, seen in values.items() if len(seen) > 1]
    structures = {str(run.identity.get("the model's structure")) for run in runs if run.identity}
    if len(structures) > 1 and len(values["model"]) < 2:
        found.append("the model's structure")
    if _data_differs(runs):
        found.append("the clients' data")
    if not found:
        return None
    return f"These runs are not comparable: they differ in {'; '.join(found)}."
