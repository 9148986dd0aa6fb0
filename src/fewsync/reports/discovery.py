"""Finding the runs in the folders that a user names."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fewsync.core.errors import InputError
from fewsync.core.output import OutputFolder

_DEEPEST = 4


def comparison_of(run: Path) -> Path | None:
    """The folder of the comparison that `run` lies in, if any."""
    return next((above for above in run.parents if (above / "comparison.toml").is_file()), None)


def _is_tuning(folder: Path) -> bool:
    comparison = comparison_of(folder)
    return comparison is not None and folder.is_relative_to(comparison / "tuning")


def _by_number(path: Path) -> list[str]:
    """Puts `seed-2` before `seed-10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if _is_tuning(folder):
        return
    if (folder / "metrics.jsonl").is_file() or (folder / "run.json").is_file():
        yield folder
    elif depth:
        for inner in sorted(folder.iterdir(), key=_by_number):
            if inner.is_dir() and not inner.name.startswith("."):
                yield from _runs_in(inner.resolve(), depth - 1)


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """Each run's folder once, in the order given."""
    found: list[Path] = []
    for given in folders:
        folder = given.resolve()
        if not folder.is_dir():
            raise InputError(
                f"{given} {'is not a folder' if given.exists() else 'does not exist'}."
            )
        if _is_tuning(folder):
            raise InputError(
                f"{given} holds tuning trials, which are not results. Report the comparison's "
                "own folder."
            )
        runs = list(_runs_in(folder, _DEEPEST))
        # `runs/*` also names the report that an earlier `fewsync report runs` left there.
        if not runs and not OutputFolder(folder, "report").ledger.is_file():
            raise InputError(f"There is no run in {given}: a run's folder has a metrics.jsonl.")
        found += runs
    if not found:
        raise InputError("Name a folder that holds a run, several runs or a comparison.")
    return list(dict.fromkeys(found))
