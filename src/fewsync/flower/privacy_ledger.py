"""Counts the privacy that a strategy has spent, so that no crash or lost file can understate it.

A model that was sent out has cost privacy whether or not it was saved, so a checkpoint cannot know
the total. Before each model is released, the count of rounds is written to a small ".spent" file
beside the checkpoints. A second copy in the cache folder survives if an older backup is restored.
The highest count is the one that is used.
"""

import json
import math
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError
from fewsync.core.files import cache_folder, replace_text
from fewsync.core.seeding import Purpose, generator
from fewsync.rounds.accounting import accountant
from fewsync.rounds.privacy import Mechanism, Privacy, poisson_sample

SEED = 0
"""A strategy takes no seed, so this one decides buckets and a repeatable private run's draws."""


class PrivacyLedger:
    """Samples a private run's cohorts, and counts its rounds against the privacy budget."""

    def __init__(self, privacy: Privacy, rate: float, population: int | None) -> None:
        self.privacy, self.rate, self.clip = privacy, rate, privacy.clip
        self._declared = self._population = population
        self._multiplier = privacy.noise_multiplier
        self._run, self._charged = secrets.token_hex(8), 0
        self._folders: set[Path] = set()
        self._checkpoints: set[str] = set()
        """The names of this run's checkpoints, so that a new run does not take their place."""
        self._missing: Path | None = None
        """The ".spent" file of a resumed run, if that file is missing and the count is unknown."""

    @property
    def epsilon(self) -> float:
        if self._missing is None and not self._charged:
            return 0.0
        if self._missing is not None or self._multiplier is None:
            return math.inf
        return accountant(self.rate, self._multiplier, self.privacy.delta).epsilon(self._charged)

    @property
    def mechanism(self) -> Mechanism:
        if self._multiplier is None:
            raise InputError(
                "An epsilon is reached over the rounds given to start(). In a loop of your own, "
                "give Privacy a noise_multiplier."
            )
        if self._population is None:
            raise InputError("Under privacy, a round must begin with configure_train.")
        return Mechanism(self.privacy, self._multiplier, self.rate, self.rate * self._population)

    def plan(self, rounds: int) -> None:
        """Checks that the budget covers `rounds` more. The first call also fixes the noise."""
        self._refresh()
        if self._multiplier is None and self._charged:
            raise InputError(
                "The checkpoint was saved before the run's noise was fixed, so the rounds since "
                "then cannot be accounted for. Load a later checkpoint."
            )
        if self._multiplier is None:
            self._multiplier = self.privacy.multiplier(self.rate, rounds)
        if self._population is not None:
            self._check_budget(rounds)

    def sample(self, connected: Iterable[int], number: int) -> set[int]:
        """Draws the cohort of round `number`."""
        nodes = sorted(connected)
        self._population = self._population or max(1, len(nodes))
        if len(nodes) > self._population:
            raise InputError(
                f"{len(nodes)} nodes are connected, but the private mean divides as if there were "
                f"{self._population}, so the server's step would be too large. Give the Strategy "
                "population=, the number of all the nodes that may connect."
            )
        self._refresh()
        self._check_budget(1)
        if not self.privacy.repeatable:
            return {nodes[index] for index in poisson_sample(len(nodes), self.rate)}
        draws = generator(SEED, Purpose.COHORT, number).random(len(nodes))
        return {node for node, draw in zip(nodes, draws, strict=True) if draw < self.rate}

    @property
    def population(self) -> int | None:
        """The number of nodes that may connect, once it is known."""
        return self._population

    def charge(self) -> None:
        """Counts one more round, and writes the count to disk before that round's model exists."""
        self._refresh()
        self._check_budget(1)
        self._charged += 1
        self._write()

    def checkpoint(self, path: Path) -> dict[str, Any]:
        """Returns the fields for a checkpoint at `path`, and keeps the count in that folder."""
        folder = path.absolute().parent
        if folder not in self._folders or path.name not in self._checkpoints:
            self._check_replaces_none(path)
        self._refresh()
        self._write([folder])  # Write first, so that an unwritable folder is not remembered.
        self._folders.add(folder)
        self._checkpoints.add(path.name)
        self._write()
        return {
            "run": self._run,
            "charged": self._charged,
            "clip": self.clip,
            "multiplier": self._multiplier,
            "cohort": self._population and self.rate * self._population,
        }

    def resume(self, fields: Mapping[str, Any], path: Path) -> None:
        if fields["run"] != self._run:
            self._run, self._charged = fields["run"], 0
            self._folders, self._checkpoints = set(), set()
        self._charged = max(self._charged, fields["charged"])
        self.clip, self._multiplier = fields["clip"], fields["multiplier"]
        self._population = self._declared or (
            fields["cohort"] and round(fields["cohort"] / self.rate)
        )
        self._folders.add(folder := path.absolute().parent)
        self._checkpoints.add(path.name)
        self._missing = None if self._file(folder).exists() else self._file(folder)
        if self._missing is None:
            self._refresh()

    def _check_budget(self, rounds: int) -> None:
        self.mechanism.check_budget(self._charged + rounds, self._charged)

    def _check_replaces_none(self, path: Path) -> None:
        """Refuses to let a new run, at ε = 0, replace the checkpoint of one that has spent some."""
        for file in path.parent.glob("*.spent"):
            count = _read(file)
            if file.stem != self._run and count["charged"] and path.name in count["checkpoints"]:
                remedy = "Load it" if path.exists() else "It is missing, so put it back and load it"
                raise InputError(
                    f"{file} shows that the run of {path} has spent {count['charged']} private "
                    f"rounds. {remedy}. To start a new run, whose ε adds to that run's, save it "
                    "under another name."
                )

    def _file(self, folder: Path) -> Path:
        return folder / f"{self._run}.spent"

    def _refresh(self) -> None:
        """Reads the ".spent" files, to include rounds that another copy of this run has spent."""
        if self._missing is not None:
            spare = self._file(_spare_folder())
            raise InputError(
                f"{self._missing} is missing. It counts the private rounds since the checkpoint, "
                "so without it the ε spent is unknown. Put it back beside the checkpoint, and load "
                "that again."
                + (f" If the run was only ever on this machine, copy {spare}." * spare.exists())
            )
        for file in map(self._file, (*self._folders, _spare_folder()) if self._folders else ()):
            if file.exists():
                count = _read(file)
                self._charged = max(self._charged, count["charged"])
                self._checkpoints.update(count["checkpoints"])
                if self._multiplier is None:
                    self._multiplier = count["multiplier"]

    def _write(self, folders: Iterable[Path] | None = None) -> None:
        if folders is None and self._folders:
            _spare_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            folders = (*self._folders, _spare_folder())
        count = {
            "charged": self._charged,
            "multiplier": self._multiplier,
            "checkpoints": sorted(self._checkpoints),
        }
        for folder in folders or ():
            replace_text(self._file(folder), json.dumps(count) + "\n")


def _spare_folder() -> Path:
    return cache_folder() / "spent"


def _read(file: Path) -> dict[str, Any]:
    try:
        count = json.loads(file.read_text(encoding="utf-8"))
        if not isinstance(count, dict):  # Earlier releases wrote the count alone.
            count = {"charged": count, "multiplier": None, "checkpoints": []}
        return {
            "charged": int(count["charged"]),
            "multiplier": count["multiplier"],
            "checkpoints": list(count["checkpoints"]),
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file}, the count of private rounds, is damaged: {error}") from error
