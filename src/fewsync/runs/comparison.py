"""A comparison on disk: its plan, what its tuning found, and where its runs lie."""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import count, product
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, Field, RootModel

from fewsync.core.errors import InputError
from fewsync.core.files import locked, replace_text
from fewsync.core.version import FORMAT
from fewsync.runs.descriptions import read_json, read_toml
from fewsync.runs.files import CONFIG, HEADER, PRIVATE
from fewsync.runs.private import WITHHELD, private_folder

_PLAN, _FINGERPRINTS, _TUNING = "comparison.toml", "fingerprints.json", "tuning.json"
_VARIED = "vary.json"
FROM_PYTHON = "from_python"
"""The key that marks a plan made by `fewsync.compare`, whose objects only that program has."""
SET_ASIDE = "set-aside"
"""The folder, inside a comparison's, for the runs that newer runs have replaced."""
_FINALS, _TRIALS = "runs", "tuning"
_POINTS, _WINNER = "trials.json", "winner.json"


class TrialScore(BaseModel):
    settings: dict[str, Any]
    score: float | None
    """None if the trial diverged or was stopped."""
    stopped_at: int | None = None
    """The round at which the trial was stopped because it was hopeless, if it was."""
    confirmed: float | None = None
    """The mean score of these settings in longer runs on other seeds, if they were run again."""


class Search(BaseModel):
    """One method's tuning: its trials, the winning settings, and those at an edge of the search."""

    trials: list[TrialScore]
    winner: dict[str, Any] | None = None
    edges: list[str] = []
    measure: str | None = None
    """The score that judged these trials, if it is not that of the other methods."""


class TuningResult(BaseModel):
    measure: str
    rounds: int
    methods: dict[str, Search]


class VariedSetting(BaseModel):
    """One combination of the values of `vary`."""

    folder: str = Field(pattern=r"^([^/\\:]*=[^/\\:]*)?$")
    """The subfolder that holds this combination's whole comparison."""
    values: dict[str, Any]


def slug_of(label: str) -> str:
    """Returns the folder name for a method's label."""
    return re.sub(r"[^\w.]+", "-", label.lower()).strip("-.")[:60] or "method"


class ComparisonFolder:
    """The files of one comparison. Each method's folders are named by its slug.

    A private comparison keeps its plan, its fingerprints and its trials' scores in `private/`. The
    public plan beside that folder only names the methods.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def _inner(self) -> Path:
        is_private = os.access(self.path / PRIVATE / _PLAN, os.R_OK) and self.has_plan()
        return self.path / PRIVATE if is_private else self.path

    @property
    def plan_path(self) -> Path:
        return self._inner / _PLAN

    @property
    def is_private(self) -> bool:
        return self.has_plan() and WITHHELD in read_toml(self.path / _PLAN)

    def final(self, slug: str, seed: int) -> Path:
        return self.path / _FINALS / slug / f"seed-{seed}"

    def trial(self, slug: str, number: int) -> Path:
        return self.path / _TRIALS / slug / f"trial-{number}"

    def confirmation(self, slug: str, number: int) -> Path:
        """Returns the folder of the longer run that repeats the trial `number`."""
        return self.path / _TRIALS / slug / f"confirm-{number}"

    def exclusively(self) -> AbstractContextManager[None]:
        """Waits until no other process is changing the files that the runs share."""
        return locked(self.path, ".plan.lock", seconds=-1)

    def set_aside(self, slugs: Sequence[str], stages: Sequence[str] = (_FINALS, _TRIALS)) -> Path:
        """Moves these methods' runs into a new folder, which reports leave out, and returns it."""
        places = (self.path / SET_ASIDE / str(number) for number in count(1))
        place = next(place for place in places if not place.exists())
        for stage, slug in product(stages, slugs):
            if (self.path / stage / slug).exists():
                (place / stage).mkdir(parents=True, exist_ok=True)
                (self.path / stage / slug).rename(place / stage / slug)
        return place

    def agree_on_winner(self, slug: str, number: int) -> Path | None:
        """Records that the trial `number` has won.

        If another trial had won before, its final runs are set aside, and their folder is returned.
        """
        path, place = self.path / _TRIALS / slug / _WINNER, None
        with self.exclusively():
            before = read_json(path, RootModel[int]).root if path.exists() else None
            if before not in (None, number) and (self.path / _FINALS / slug).exists():
                place = self.set_aside([slug], [_FINALS])
            if before != number:
                replace_text(path, f"{number}\n")
        return place

    def has_plan(self) -> bool:
        return (self.path / _PLAN).is_file()

    def has_begun(self, slug: str) -> bool:
        return any((self.path / stage / slug).exists() for stage in (_TRIALS, _FINALS))

    def has_runs(self) -> bool:
        return (self._inner / _FINGERPRINTS).exists() and any(self.path.glob(f"*/*/*/{HEADER}"))

    def check_no_other_work(self) -> None:
        """Raises `InputError` if the folder holds files that a new comparison might overwrite."""
        if (self._inner / _FINGERPRINTS).exists():
            return
        self.check_whole()
        if any(self.path.glob("*.json*")) or any(self.path.glob(f"{_FINALS}/*")):
            raise InputError(f"{self.path} holds other work. Use another folder.")
        if self.has_plan():
            raise InputError(f"{self.path} has a {_PLAN} of yours. Use another folder.")

    def check_whole(self) -> None:
        """Raises `InputError` if the comparison is private, and its `private/` cannot be read."""
        if self._inner == self.path and self.is_private:
            raise InputError(f"Cannot resume {self.path} without its {PRIVATE} folder.")

    def read_plan(self) -> dict[str, Any]:
        if not self.has_plan():
            raise InputError(f"There is no comparison to resume in {self.path}: it has no {_PLAN}.")
        return read_toml(self.plan_path)

    def read_fingerprints(self) -> dict[str, Any]:
        return read_json(self._inner / _FINGERPRINTS, RootModel[dict[str, list[int] | int]]).root

    def write_fingerprints(self, fingerprints: Mapping[str, list[int]]) -> None:
        replace_text(self._inner / _FINGERPRINTS, json.dumps(fingerprints) + "\n")

    def write_plan(
        self, toml: str, fingerprints: Mapping[str, list[int]], is_private: bool
    ) -> None:
        self.path.mkdir(exist_ok=True)
        if not self.has_runs():  # Trials that never began were chosen for another plan.
            for path in self.path.glob(f"{_TRIALS}/*/{_POINTS}"):
                path.unlink()
        inner = private_folder(self.path) if is_private else self.path
        replace_text(inner / _FINGERPRINTS, json.dumps(fingerprints) + "\n")
        self._write_toml(toml, is_private)

    def _write_toml(self, toml: str, is_private: bool) -> None:
        if is_private:
            replace_text(private_folder(self.path) / _PLAN, toml)
            methods = list(tomllib.loads(toml)["methods"])
            toml = tomli_w.dumps({"format_version": FORMAT, WITHHELD: True, "methods": methods})
            (self.path / _FINGERPRINTS).unlink(missing_ok=True)  # of a plan that never began
        elif self._inner != self.path:
            self.plan_path.unlink()
        replace_text(self.path / _PLAN, toml)

    def read_varied(self) -> list[VariedSetting]:
        path = self.path / _VARIED
        return read_json(path, RootModel[list[VariedSetting]]).root if path.exists() else []

    def write_varied(self, toml: str, settings: Sequence[VariedSetting], is_private: bool) -> None:
        listed = [setting.model_dump() for setting in settings]
        replace_text(self.path / _VARIED, json.dumps(listed, indent=2) + "\n")
        self._write_toml(toml, is_private)

    def agree_on_trials(self, slug: str, points: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Records the settings of a method's first trials, and returns them.

        A trial that is already recorded keeps its settings, whatever `points` says.
        """
        path = self.path / _TRIALS / slug / _POINTS
        with self.exclusively():
            stored = read_json(path, RootModel[list[dict[str, Any]]]).root if path.exists() else []
            if new := points[len(stored) :]:
                path.parent.mkdir(parents=True, exist_ok=True)
                replace_text(path, json.dumps([*stored, *new]) + "\n")
        return [*stored, *new][: len(points)]

    def read_tuning(self, reads_private: bool = True) -> TuningResult | None:
        path = (self._inner if reads_private else self.path) / _TUNING
        return read_json(path, TuningResult) if path.is_file() else None

    def write_tuning(self, tuning: TuningResult) -> None:
        with self.exclusively():
            replace_text(self._inner / _TUNING, json.dumps(tuning.model_dump(), indent=2) + "\n")

    def forget_tuning(self) -> None:
        """Deletes the summary of the trials, which is written again when they have all ended."""
        (self._inner / _TUNING).unlink(missing_ok=True)


def comparison_of(run: Path) -> Path | None:
    """Returns the folder of the comparison that contains `run`, or None."""
    return next((above for above in run.parents if ComparisonFolder(above).has_plan()), None)


def label_in_comparison(run: Path) -> str | None:
    """Returns the label that a comparison's plan gives to a run's method, or None.

    A run made from Python has no config to hold its label.
    """
    if (path := comparison_of(run)) is None:
        return None
    labels = ComparisonFolder(path).read_plan().get("methods", ())
    return next((label for label in labels if slug_of(label) == run.parent.name), None)


def holds_trials(folder: Path) -> bool:
    """Returns whether `folder` is, or lies inside, a comparison's folder of tuning trials."""
    comparison = comparison_of(folder)
    parts = () if comparison is None else folder.relative_to(comparison).parts
    return _TRIALS in (parts[2:3] if parts[:1] == (SET_ASIDE,) else parts[:1])


def final_runs(folder: Path) -> list[Path]:
    """Returns the final runs with a config in a comparison's folder, or in one method's folder."""
    patterns = (f"{_FINALS}/*/seed-*/{CONFIG}", f"seed-*/{CONFIG}")
    return sorted(config.parent for pattern in patterns for config in folder.glob(pattern))
