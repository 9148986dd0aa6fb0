"""The interface that a comparison provides, whether a file or a Python call describes it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from fewsync.algorithms.interface import Algorithm
from fewsync.experiments.comparison.plan import PlannedMethod, Tuning
from fewsync.experiments.comparison.search import Point
from fewsync.rounds.privacy import Privacy
from fewsync.runs.comparison import ComparisonFolder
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
