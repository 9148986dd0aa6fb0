"""Groups runs into methods, and describes what the methods share and how they differ."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError, unknown_name
from fewsync.reports.runs import Status, StoredRun, without_seed
from fewsync.reports.tables import Cell, ReportTable

_MAX_SETTINGS_IN_NAME = 3

# These settings define the problem. `_SIMULATED` and `_THREATS` are read from a run's identity, and
# `_CONFIGURED` from its configuration.
_SIMULATED = ("clients", "clients_per_round", "sampler", "drop_rate", "augment")
_THREATS = (
    *("privacy.epsilon", "privacy.noise_multiplier", "privacy.delta"),
    *("attack", "attack.scale", "attack.z"),
)
_CONFIGURED = (
    *("dataset", "data", "target", "client_column", "ignore", "task", "test_share"),
    *("max_clients", "validation_share", "model", "start_from"),
    *("partition", "dirichlet_alpha", "shards_per_client", "client_test_share"),
)
# A reference has the same data and model as the other methods, but has no federation.
_OF_A_REFERENCE = ("dataset", "data", "target", "ignore", "task", "test_share", "model")
# One comparison's methods may differ in these on purpose.
_OF_A_METHOD = ("model", "sampler", "clients_per_round")


@dataclass(frozen=True, eq=False)
class Method:
    """A group of runs that differ only in their seed."""

    name: str
    runs: list[StoredRun]
    position: int = 0
    """The method's place in the order given. It decides the method's style in every figure."""

    @property
    def is_reference(self) -> bool:
        """Whether the method is a yardstick, such as `pooled`, and does not compete."""
        return any(run.is_reference for run in self.runs)

    @property
    def label(self) -> str:
        return self.runs[0].label

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings


def runs_of(methods: Iterable[Method]) -> list[StoredRun]:
    return [run for method in methods for run in method.runs]


def contenders(methods: Sequence[Method]) -> list[Method]:
    """Returns the methods that are not references, or all the methods if there is no other kind."""
    return [method for method in methods if not method.is_reference] or list(methods)


def written(value: Any) -> str:
    """Formats a setting's value as a user would type it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def assignments(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={written(value)}" for name, value in settings.items())


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the names of the settings whose values are not the same in every mapping."""
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({written(each.get(name)) for each in settings}) > 1]


def short_paths(paths: Iterable[Path]) -> Callable[[Path], str]:
    """Returns a function that makes a path relative to the common parent of `paths`.

    A report then reveals little about the machine that made it.
    """
    root = os.path.commonpath([path.parent for path in paths])
    return lambda path: os.path.relpath(path, root)


def _grouped(
    runs: Iterable[StoredRun], key: Callable[[StoredRun], Hashable]
) -> list[list[StoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def data_differs(runs: Iterable[StoredRun]) -> bool:
    """Returns whether any two runs with the same seed have different data fingerprints.

    A fingerprint covers the partition, so runs with different seeds are expected to differ.
    """
    known = (run for run in runs if "the data" in run.identity)
    return any(
        len({str(run.identity["the data"]) for run in same_seed}) > 1
        for same_seed in _grouped(known, lambda run: run.seed)
    )


def _with_short_paths(runs: Sequence[StoredRun]) -> Sequence[StoredRun]:
    """Returns the runs with the absolute paths in their settings shortened by `short_paths`."""
    for name in ("data", "schema", "start_from", "model", "algorithm"):
        given = (Path(str(run.settings.get(name))) for run in runs)
        if paths := {str(path): path for path in given if path.is_absolute()}:
            short = short_paths(paths.values())
            runs = [
                replace(run, settings=run.settings | {name: short(paths[value])})
                if (value := run.settings.get(name)) in paths
                else run
                for run in runs
            ]
    return runs


def _distinguishing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the names of the settings that differ.

    If there are many, only enough of them to tell the `settings` apart are returned.
    """

    def kinds(names: Sequence[str]) -> int:
        return len({tuple(written(each.get(name)) for name in names) for each in settings})

    names = differing(settings)
    if len(names) <= _MAX_SETTINGS_IN_NAME:
        return names
    return [name for end, name in enumerate(names) if kinds(names[: end + 1]) > kinds(names[:end])]


def _same_settings(runs: list[StoredRun], short: Callable[[Path], str]) -> list[list[StoredRun]]:
    """Groups the runs by their settings, and then by their folders if their data differs."""
    groups = []
    for group in _grouped(runs, lambda run: assignments(dict(sorted(run.settings.items())))):
        if data_differs(group):
            located = (
                replace(r, settings=r.settings | {"in": short(without_seed(r.folder, r.seed))})
                for r in group
            )
            groups += _grouped(located, lambda run: run.settings["in"])
        else:
            groups.append(group)
    return groups


def pool(runs: Sequence[StoredRun]) -> tuple[list[Method], list[str]]:
    """Groups the runs into methods, and returns those with a sentence for each run left out."""
    short = short_paths(run.folder for run in runs)
    left_out = [
        f"Left out: {short(r.folder)} has no round yet." for r in runs if not r.history.rounds
    ]
    started = [run for run in _with_short_paths(runs) if run.history.rounds]
    methods = []
    for same_label in _grouped(started, lambda run: run.label):
        groups = _same_settings(same_label, short)
        names = _distinguishing([group[0].settings for group in groups])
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
    return _positioned(methods), left_out


def _positioned(methods: Sequence[Method]) -> list[Method]:
    """Numbers the methods as their plan does, or else in the order in which they were found.

    A plan's numbers are the same in each of its settings, whichever methods have begun there.
    """
    planned = [place.method for m in methods if (place := m.runs[0].place)]
    positions = planned if len(set(planned)) == len(methods) else range(len(methods))
    return [replace(m, position=at) for m, at in zip(methods, positions, strict=True)]


def choose_baseline(methods: Sequence[Method], name: str | None) -> Method:
    """Returns the method called `name`.

    The default is FedAvg or local SGD, or else the first method that is not a reference.
    """
    if name is None:
        methods = contenders(methods)
        averaging = (
            method
            for method in methods
            if str(method.settings.get("algorithm")).lower() in ("fedavg", "local-sgd")
        )
        return next(averaging, methods[0])
    wanted = name.strip().casefold()
    found = [m for m in methods if m.name == name] or [
        m for m in methods if wanted in (m.name.casefold(), m.label.casefold())
    ]
    if not found:
        raise unknown_name("baseline", name, (method.name for method in methods))
    if len(found) > 1:
        names = ", ".join(repr(method.name) for method in found)
        raise InputError(f"The baseline {name!r} fits several methods. Choose from: {names}.")
    return found[0]


def _conditions(run: StoredRun) -> dict[str, Any]:
    recorded = run.config | run.identity
    conditions = {name: recorded.get(name) for name in _SIMULATED}
    conditions["clients_per_round"] = conditions["clients_per_round"] or conditions["clients"]
    conditions["augment"] = bool(conditions["augment"])
    conditions |= {name: run.identity.get(name) for name in _THREATS}
    conditions["privacy.unit"] = run.privacy_unit
    conditions["hostile clients"] = len(run.identity.get("attack.clients", ()))
    if run.config:
        conditions |= {name: run.settings.get(name) for name in _CONFIGURED}
    if run.is_reference:
        return {name: value for name, value in conditions.items() if name in _OF_A_REFERENCE}
    return conditions


def mismatch(methods: Sequence[Method], *, in_length: bool = True) -> str | None:
    """Returns a sentence on how the runs differ apart from their method, or None if they do not.

    With `in_length`, a different number of rounds counts as a difference.
    """
    runs = runs_of(methods)
    comparisons = {run.place and run.place.comparison for run in runs}
    is_one_plan = len(comparisons) == 1 and None not in comparisons
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        for name, value in _conditions(run).items():
            if not (is_one_plan and name in _OF_A_METHOD):
                values[name][written(value)] = None
        if in_length and not run.is_reference and (run.config or run.status is Status.FINISHED):
            values["rounds"][written(run.planned)] = None
    found = [f"{name} ({', '.join(seen)})" for name, seen in values.items() if len(seen) > 1]
    structures = {str(run.identity.get("the model's structure")) for run in runs if run.identity}
    if len(structures) > 1 and len(values["model"]) < 2 and not is_one_plan:
        found.append("the model's structure")
    if data_differs(run for run in runs if not run.is_reference):
        found.append("the clients' data")
    if not found:
        return None
    return f"These runs are not comparable: they differ in {'; '.join(found)}."


def _shared(methods: Sequence[Method]) -> dict[str, Any]:
    apart = {*differing([method.settings for method in methods]), "the model's structure"}
    return {name: value for name, value in methods[0].settings.items() if name not in apart}


def heading(methods: Sequence[Method]) -> tuple[str, list[str]]:
    """Returns the report's title, and a phrase for each main setting that all methods share."""
    methods = contenders(methods)
    shared = _shared(methods)
    title = methods[0].name if len(methods) == 1 else f"{len(methods)} methods"
    if data := shared.get("dataset") or shared.get("data"):
        title += f" on {data}"
    if not str(shared.get("partition")).startswith("dirichlet"):
        shared.pop("dirichlet_alpha", None)
    for name in ("local_epochs", "local_steps"):
        if isinstance(work := shared.get(name), list):
            shared[name] = f"{min(work)} to {max(work)}, by client"
    phrases = {
        "recipe": "recipe {}",
        "model": "model {}",
        "clients": "{} clients",
        "client_column": "clients by {}",
        "clients_per_round": "{} a round",
        "dirichlet_alpha": "Dirichlet α {}",
        "local_epochs": "local epochs {}",
        "local_steps": "local steps {}",
        "batch_size": "batch {}",
    }
    return title, [text.format(written(shared[n])) for n, text in phrases.items() if n in shared]


def settings_table(methods: Sequence[Method]) -> ReportTable:
    def own(method: Method) -> dict[str, Any]:
        apart = differing([each.settings for each in (*contenders(methods), method)])
        return {name: method.settings[name] for name in apart if name in method.settings}

    everyone = "All methods" if len(contenders(methods)) == len(methods) else "Unless given below"
    rows = [[Cell(everyone), Cell(assignments(_shared(contenders(methods))))]]
    if any(map(own, methods)):
        rows += [[Cell(method.name), Cell(assignments(own(method)))] for method in methods]
    return ReportTable("settings", "Settings", ["Method", "Settings"], rows, text_columns=2)
