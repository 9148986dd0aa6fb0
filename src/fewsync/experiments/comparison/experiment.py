"""What carrying out a comparison needs to know of it, whether a file or Python describes it."""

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
    """Methods on one problem. It is pickled once for each process, and a run's `spec` each time."""

    folder: ComparisonFolder
    methods: list[PlannedMethod]
    seeds: list[int]
    rounds: int
    tuning: Tuning
    measure: str
    """What judges the trials, such as `validation_loss`."""
    maximises: bool
    scores_clients: bool
    """Whether a trial scores each client on its own validation examples."""
    privacy: Privacy | None
    is_mixed = False
    """Whether another setting of the comparison trains on the same data without secret noise."""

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
        """Before tuning."""

    @abstractmethod
    def trial_spec(self, method: PlannedMethod, point: Point) -> Any: ...

    @abstractmethod
    def final_spec(self, method: PlannedMethod, point: Point, seed: int) -> Any: ...

    @abstractmethod
    def train(self, spec: Any, folder: Path, callback: Callback) -> None:
        """Begin or resume a run, and write its outcome."""

    @abstractmethod
    def check_starts(self, method: PlannedMethod) -> None:
        """Take a step that is not kept."""

    @abstractmethod
    def code_fingerprints(self) -> dict[str, int]:
        """Of the user's code, which finished runs stand for, but no setting shows."""

    @abstractmethod
    def data_fingerprints(self) -> dict[str, int]: ...

    @abstractmethod
    def format_1_fingerprints(self) -> dict[str, int]: ...

    @abstractmethod
    def to_toml(self) -> str: ...

    @abstractmethod
    def check_adds_to_stored(self) -> None:
        """Over runs that exist, a plan may only add to theirs."""

    def check_stored_runs(self) -> None:  # noqa: B027
        """Refuse a change in what only the runs know to matter, such as the data that they read."""

    @abstractmethod
    def processes(self) -> int:
        """How many runs this machine has room for at once."""

    def time_estimate(self, rounds: float) -> list[str]:
        return []
