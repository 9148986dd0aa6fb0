"""Finds the runs in the folders that a user names."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fewsync.core.errors import InputError
from fewsync.core.output import OutputFolder
from fewsync.runs.comparison import final_runs, holds_trials
from fewsync.runs.descriptions import has_config
from fewsync.runs.files import CONFIG, HEADER, HISTORY, MODEL, PRIVATE

_MAX_DEPTH = 5


def _by_number(path: Path) -> list[str]:
    """Returns a sort key that puts `seed-2` before `seed-10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if holds_trials(folder):
        return
    if (folder / HISTORY).is_file() or (folder / HEADER).is_file():
        yield folder
    elif depth:
        for inner in sorted(folder.iterdir(), key=_by_number):
            is_closed = inner.name == PRIVATE and not os.access(inner, os.X_OK)
            if inner.is_dir() and not inner.name.startswith(".") and not is_closed:
                yield from _runs_in(inner.resolve(), depth - 1)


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
    if any((folder / name).exists() for name in (HEADER, MODEL)):
        if not has_config(folder):
            raise InputError(
                f"{folder} has no {CONFIG}, so its model and data cannot be rebuilt. For a run "
                "made from Python, use fewsync.geometry.landscape and sharpness."
            )
        return [folder]
    if not (runs := final_runs(folder)):
        raise InputError(
            f"There is no trained run in {folder}. Give the folder of a run or of a comparison."
        )
    return runs
