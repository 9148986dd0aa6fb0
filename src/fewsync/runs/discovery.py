"""Finds the runs in the folders that a user names.

A comparison's folder may hold runs that are no longer a part of it: those of dropped methods, seeds
and combinations, and those that were set aside. They are found only if their own folder is named.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fewsync.core.errors import InputError
from fewsync.core.output import OutputFolder
from fewsync.runs.comparison import SET_ASIDE, ComparisonFolder, final_runs, holds_trials, slug_of
from fewsync.runs.descriptions import has_config
from fewsync.runs.files import CONFIG, HEADER, HISTORY, MODEL, PRIVATE, blamed_on

_MAX_DEPTH = 5


class Planned(NamedTuple):
    """The methods and the seeds that a comparison's plan lists."""

    methods: dict[Path, str]
    """The label of each method, by the folder of its final runs, in the plan's order."""
    seeds: list[int] | None = None
    """This is None for a private comparison whose `private/` cannot be read."""


class Place(NamedTuple):
    """Where a final run stands in its comparison."""

    comparison: Path
    method: int
    """The position of the run's method in the plan."""


def planned_in(folder: Path) -> Planned:
    """Returns what the plan in `folder` lists, which is nothing if fewsync stored no plan there."""
    comparison = ComparisonFolder(folder)
    plan = comparison.read_plan() if comparison.has_plan() else {}
    # A comparison.toml of the user's own, beside a folder called runs, has no version.
    if "format_version" not in plan:
        return Planned({})
    with blamed_on(comparison.plan_path):
        labels, seeds = map(str, plan.get("methods", ())), plan.get("seeds")
        methods = {comparison.final(slug_of(label), 0).parent: label for label in labels}
    return Planned(methods, seeds if isinstance(seeds, list) else None)


def place_of(run: Path) -> Place | None:
    """Returns the place of a planned method's final run, or None for any other run."""
    comparison = run.parent.parent.parent
    methods = list(planned_in(comparison).methods)
    return Place(comparison, methods.index(run.parent)) if run.parent in methods else None


def _by_number(path: Path) -> list[str]:
    """Returns a sort key that puts `seed-2` before `seed-10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _subfolders(folder: Path) -> list[Path]:
    """Returns the subfolders that may hold results. A comparison's are in the order of its plan."""
    found = [
        inner
        for inner in sorted(folder.iterdir(), key=_by_number)
        if inner.is_dir()
        and not inner.name.startswith(".")
        and (inner.name != PRIVATE or os.access(inner, os.X_OK))
    ]
    if (comparison := ComparisonFolder(folder)).has_plan():
        if varied := comparison.read_varied():
            return [at for setting in varied if (at := folder / setting.folder) in found]
        return [inner for inner in found if inner.name != SET_ASIDE]
    if methods := [each for each in planned_in(folder.parent).methods if each.parent == folder]:
        return [method for method in methods if method in found]
    planned, seeds = planned_in(folder.parent.parent)
    if folder in planned and seeds is not None:
        finals = (ComparisonFolder(folder.parent.parent).final(folder.name, s) for s in seeds)
        return [run for run in finals if run in found]
    return found


def _is_run(folder: Path) -> bool:
    return (folder / HISTORY).is_file() or (folder / HEADER).is_file()


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if holds_trials(folder):
        return
    if _is_run(folder):
        yield folder
    elif depth:
        for inner in _subfolders(folder):
            yield from _runs_in(inner.resolve(), depth - 1)


def runs_inside(folder: Path) -> list[Path]:
    """Returns the runs below `folder`. The list is empty if `folder` is itself a run."""
    is_searched = folder.is_dir() and not _is_run(folder)
    return list(_runs_in(folder.resolve(), _MAX_DEPTH)) if is_searched else []


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """Returns the folder of each run under `folders`, once each and in the order given."""
    found: list[Path] = []
    for given in folders:
        folder = given.resolve()
        if not folder.is_dir():
            raise InputError(
                f"{given} {'is not a folder' if given.exists() else 'does not exist'}."
            )
        if holds_trials(folder):
            raise InputError(
                f"{given} holds tuning trials, which are not results. Report the comparison's "
                "own folder."
            )
        runs = list(_runs_in(folder, _MAX_DEPTH))
        # `runs/*` also names the report that an earlier `fewsync report runs` left there.
        if not runs and not OutputFolder(folder, "report").ledger.is_file():
            raise InputError(f"There is no run in {given}: a run's folder has a {HISTORY}.")
        found += runs
    if not found:
        raise InputError("Name a folder that holds a run, several runs or a comparison.")
    return list(dict.fromkeys(found))


def find_rebuildable_runs(folder: Path) -> list[Path]:
    """Returns the run in `folder`, or a comparison's final runs.

    Each has a config, from which its model and data can be rebuilt.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    if holds_trials(folder.resolve()):
        raise InputError(f"{folder} holds tuning trials. Give the comparison's own folder.")
    is_run = any((folder / name).exists() for name in (HEADER, MODEL))
    if not (found := [folder] if is_run else runs_inside(folder)):
        raise InputError(
            f"There is no trained run in {folder}. Give the folder of a run or of a comparison."
        )
    if not any(map(has_config, found)):
        subject = f"{folder} has" if is_run else f"The runs in {folder} have"
        raise InputError(
            f"{subject} no {CONFIG}, so the model and the data cannot be rebuilt. For a run made "
            "from Python, give fewsync.load(run, model).model to fewsync.geometry.landscape and "
            "sharpness."
        )
    if is_run:
        return found
    finals = {run.resolve(): run for run in final_runs(folder)}
    if not (runs := [finals[run] for run in found if run in finals]):
        nearest = place.comparison if (place := place_of(found[0])) else found[0]
        raise InputError(
            f"{folder} is neither one run nor one comparison of a single setting. Name the folders "
            f"inside it, such as {nearest}."
        )
    return runs
