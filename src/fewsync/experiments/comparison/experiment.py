"""The interface that a comparison provides, whether a file or a Python call describes it.

This module also records the plan. Once runs exist, a new plan may only add to the stored plan.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.settings import check_same
from fewsync.experiments.comparison.plan import PlannedMethod, Tuning
from fewsync.experiments.comparison.search import Point
from fewsync.experiments.comparison.variation import Variation
from fewsync.migration import comparisons as format1
from fewsync.rounds.privacy import Privacy
from fewsync.runs.comparison import ComparisonFolder, slug_of
from fewsync.runs.descriptions import read_header
from fewsync.runs.files import HEADER
from fewsync.runs.history import count_rounds
from fewsync.simulation.fingerprint import CALLBACKS, check_unchanged, with_latest
from fewsync.simulation.result import Callback


class Experiment(ABC):
    """Several methods to compare on one problem.

    The experiment is pickled once for each process. A spec, which describes one run, is pickled for
    each run.
    """

    folder: ComparisonFolder
    methods: list[PlannedMethod]
    seeds: list[int]
    rounds: int
    tuning: Tuning
    measure: str
    """The score that picks the best trial, such as `validation_loss`."""
    maximises: bool
    scores_clients: bool
    """Whether a trial scores each client on its own validation examples."""
    privacy: Privacy | None
    is_mixed = False
    """Whether another combination of `vary` trains on the same data without secret noise."""

    @property
    def is_private(self) -> bool:
        return self.privacy is not None

    @property
    def not_private(self) -> str | None:
        """Why the runs' ε is no guarantee, if it is not."""
        if self.is_mixed:
            return "its comparison also holds runs on the same data that have no privacy"
        if not self.tuning.trials:
            return None
        return "tuning chose its settings from the clients' data, which ε does not count"

    @abstractmethod
    def algorithm(self, method: PlannedMethod) -> Algorithm:
        """Returns the method's algorithm, with the settings that it has before tuning."""

    @abstractmethod
    def trial_spec(self, method: PlannedMethod, point: Point) -> Any: ...

    @abstractmethod
    def final_spec(self, method: PlannedMethod, point: Point, seed: int) -> Any: ...

    @abstractmethod
    def train(self, spec: Any, folder: Path, callback: Callback) -> None:
        """Begins or resumes a run, and writes its outcome."""

    @abstractmethod
    def check_starts(self, method: PlannedMethod) -> None:
        """Takes one throwaway step with the method, so that bad input fails early."""

    @abstractmethod
    def code_fingerprints(self) -> dict[str, int]:
        """Returns the fingerprints of the user's code, whose edits no setting would reveal."""

    @abstractmethod
    def data_fingerprints(self) -> dict[str, int]: ...

    @abstractmethod
    def format_1_fingerprints(self) -> dict[str, int]: ...

    @abstractmethod
    def to_toml(self) -> str: ...

    @abstractmethod
    def check_adds_to_stored(self) -> None:
        """Raises `InputError` unless this plan only adds to the plan of the stored runs."""

    def check_stored_runs(self) -> None:  # noqa: B027
        """Refuses changes that only the runs' checkpoints reveal, such as to the data they read."""

    @abstractmethod
    def processes(self) -> int:
        """Returns how many runs this machine has room for at once."""

    def time_estimate(self, rounds: float) -> list[str]:
        return []


class Terms(NamedTuple):
    """The parts of a plan that its runs depend on."""

    settings: dict[str, Any]
    methods: dict[str, Any]
    seeds: list[int]
    rounds: int
    has_budget: bool = False
    """Whether the privacy noise was computed from a target ε and the number of rounds."""


@contextmanager
def recorded_plans(
    experiments: Sequence[Experiment], found: Sequence[dict[str, int]], variation: Variation | None
) -> Iterator[None]:
    """Checks and writes each plan, with the fingerprints `found` for it.

    If any plan is refused, none is written. When the block ends, the code's latest fingerprints are
    stored too.
    """
    if variation is not None:
        variation.check_adds_to_stored()
        _mark_if_mixed(experiments, variation.folder)
    kept = [{name: [value] for name, value in now.items()} for now in found]
    for experiment, now, fingerprints in zip(experiments, found, kept, strict=True):
        folder = experiment.folder
        folder.check_no_other_work()
        if folder.has_runs():
            experiment.check_adds_to_stored()
            if format1.is_format_1(saved := folder.read_fingerprints()):
                format1.check(saved, experiment.format_1_fingerprints(), folder.path)
                saved = {}
            check_unchanged(saved, {n: v for n, v in now.items() if n != CALLBACKS}, folder.path)
            experiment.check_stored_runs()
            fingerprints |= saved
    if variation is not None:
        variation.write(all(experiment.is_private for experiment in experiments))
    for experiment, fingerprints in zip(experiments, kept, strict=True):
        experiment.folder.write_plan(experiment.to_toml(), fingerprints, experiment.is_private)
    try:
        yield
    finally:
        for experiment, fingerprints in zip(experiments, kept, strict=True):
            if (
                latest := with_latest(fingerprints, experiment.code_fingerprints())
            ) != fingerprints:
                experiment.folder.write_fingerprints(latest)


def _mark_if_mixed(experiments: Sequence[Experiment], folder: ComparisonFolder) -> None:
    """Marks private experiments as not private, if another one has no secret noise.

    One run without privacy reveals what the others in the folder protect. If the folder already
    holds private runs, this raises `InputError` instead.
    """
    protected = [each for each in experiments if each.privacy and not each.privacy.repeatable]
    if len(protected) == len(experiments):
        return
    for experiment in protected:
        runs = (header.parent for header in experiment.folder.path.glob(f"*/*/*/{HEADER}"))
        if any(not read_header(run).not_private for run in runs):
            raise InputError(
                f"{folder.path} holds private runs, and a run without privacy would make it unsafe "
                "to share. Use another folder."
            )
        experiment.is_mixed = True


def check_adds_to(stored: Terms, now: Terms, folder: ComparisonFolder) -> None:
    """Raises `InputError` unless the plan `now` is compatible with the `stored` plan's runs."""
    begun = {name: m for name, m in stored.methods.items() if folder.has_begun(slug_of(name))}
    if lost := begun.keys() - now.methods.keys():
        raise InputError(
            f"{folder.path} also compares {min(lost)}. Keep it, or use another folder."
        )
    if now.seeds[: len(stored.seeds)] != stored.seeds:
        raise InputError(f"{folder.path} has seeds {stored.seeds}. More can only follow those.")
    check_same(stored.settings, now.settings, folder.path)
    check_same(begun, now.methods, folder.path)
    if stored.has_budget and now.rounds != stored.rounds:
        raise InputError(
            f"The noise in {folder.path} spends its ε in {stored.rounds} rounds, so rounds cannot "
            f"be {now.rounds}."
        )
    if now.rounds < stored.rounds:
        finals = (folder.final(slug_of(name), seed) for name in begun for seed in stored.seeds)
        if (done := max(map(count_rounds, finals), default=0)) > now.rounds:
            raise InputError(f"{folder.path} is at round {done}, so rounds cannot be {now.rounds}.")
