"""Groups runs into methods."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fewsync.reports.runs import StoredRun, without_seed

_MAX_SETTINGS_IN_NAME = 3


@dataclass(frozen=True, eq=False)
class Method:
    """A group of runs that differ only in their seed."""

    name: str
    runs: list[StoredRun]

    @property
    def label(self) -> str:
        return self.runs[0].label

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings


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


def _pools(runs: Iterable[StoredRun]) -> list[list[StoredRun]]:
    return _grouped(runs, lambda run: (run.label, assignments(dict(sorted(run.settings.items())))))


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


def pool(runs: Sequence[StoredRun]) -> tuple[list[Method], list[str]]:
    """Groups the runs into methods, and returns those with a sentence for each run left out."""
    short = short_paths(run.folder for run in runs)
    left_out = [
        f"Left out: {short(r.folder)} has no round yet." for r in runs if not r.history.rounds
    ]
    started: list[StoredRun] = []
    for group in _pools(run for run in _with_short_paths(runs) if run.history.rounds):
        if data_differs(group):  # Only their folders tell these apart.
            group = [
                replace(r, settings=r.settings | {"in": short(without_seed(r.folder, r.seed))})
                for r in group
            ]
        started += group

    methods = []
    for same_label in _grouped(started, lambda run: run.label):
        groups = _pools(same_label)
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
    return methods, left_out
