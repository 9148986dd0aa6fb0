"""The privacy that a strategy has spent, which a crash must not forget.

A model that was sent out has cost privacy, whether or not it was saved. So before each release the
count of rounds goes to a small file beside the checkpoints, and a replayed round is charged again.
"""

import random
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError
from fewsync.core.files import replace_text
from fewsync.core.state import State
from fewsync.flower.protocol import logger
from fewsync.rounds.aggregate import Update
from fewsync.rounds.privacy import Mechanism, Privacy, system_noise


class PrivacyLedger:
    def __init__(self, privacy: Privacy, rate: float) -> None:
        self.privacy, self.rate, self.clip, self.charged = privacy, rate, privacy.clip, 0
        self._multiplier = privacy.noise_multiplier
        self._expected_cohort: float | None = None
        self._run = secrets.token_hex(8)
        self._folders: set[Path] = set()

    @property
    def epsilon(self) -> float:
        return self._mechanism().accountant.epsilon(self.charged) if self.charged else 0.0

    def plan(self, rounds: int) -> None:
        """Check that the budget covers `rounds` more. The first call also sets the noise."""
        if self._multiplier is None and rounds:
            self._multiplier = self.privacy.multiplier(self.rate, rounds)
        if self._expected_cohort is not None:
            self._mechanism().check_budget(self.charged + rounds, self.charged)

    def sample(self, nodes: Iterable[int]) -> set[int]:
        """The next round's cohort. The nodes of the first round fix the mean's denominator."""
        nodes, chance = list(nodes), random.SystemRandom()
        if self._multiplier is None:
            raise InputError(
                "An epsilon is reached over the rounds given to start(). In a loop of your own, "
                "give Privacy a noise_multiplier."
            )
        cohort = self._expected_cohort or self.rate * max(1, len(nodes))
        mechanism = Mechanism(self.privacy, self._multiplier, self.rate, cohort)
        mechanism.check_budget(self.charged + 1, self.charged)
        self._expected_cohort = cohort
        return {node for node in nodes if chance.random() < self.rate}

    def release(self, sums: State) -> Update:
        mechanism = self._mechanism()
        self.charged += 1
        for folder in self._folders:
            self._write(folder)
        mean, self.clip = mechanism.release(sums, self.clip, system_noise)
        return mean

    def checkpoint(self, folder: Path) -> dict[str, Any]:
        """The fields for a checkpoint in `folder`, where the count is kept from now on."""
        self._write(folder)
        self._folders.add(folder.absolute())
        return {
            "run": self._run,
            "charged": self.charged,
            "clip": self.clip,
            "multiplier": self._multiplier,
            "cohort": self._expected_cohort,
        }

    def resume(self, fields: Mapping[str, Any], folder: Path) -> None:
        path, charged = folder / f"{fields['run']}.spent", fields["charged"]
        try:
            charged = max(charged, int(path.read_text(encoding="utf-8")))
        except FileNotFoundError:
            logger.warning("fewsync: %s is missing, so rounds after the save are not in ε.", path)
        except (OSError, ValueError) as error:
            raise InputError(f"{path}, the count of private rounds, is damaged: {error}") from error
        self.charged = max(charged, self.charged if fields["run"] == self._run else 0)
        self._run, self.clip = fields["run"], fields["clip"]
        self._multiplier, self._expected_cohort = fields["multiplier"], fields["cohort"]
        self._folders.add(folder.absolute())

    def _mechanism(self) -> Mechanism:
        if self._multiplier is None or self._expected_cohort is None:
            raise InputError("Under privacy, a round must begin with configure_train.")
        return Mechanism(self.privacy, self._multiplier, self.rate, self._expected_cohort)

    def _write(self, folder: Path) -> None:
        replace_text(folder / f"{self._run}.spent", f"{self.charged}\n")
