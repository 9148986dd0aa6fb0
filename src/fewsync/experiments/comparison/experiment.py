"""One plan, together with the source of its runs and the folder that it runs in.

The rules of a comparison are here, once, whether a file or a Python call described it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from fewsync.adapters.examples import TensorExamples
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.experiments.baselines import for_its_algorithm
from fewsync.experiments.comparison.plan import Plan, PlannedMethod, Terms
from fewsync.experiments.comparison.pool import processes_for, threads_for
from fewsync.experiments.comparison.search import Point, samples
from fewsync.experiments.comparison.variation import Combination
from fewsync.experiments.prepared import PreparedRun, quiet
from fewsync.runs.comparison import ComparisonFolder
from fewsync.simulation.checks import devices_for
from fewsync.simulation.options import options_among
from fewsync.simulation.result import Callback

_EVALUATIONS = 12
"""The number of times that a trial is scored."""


class RunSpec(NamedTuple):
    """One run of a plan. It is pickled for the process that trains the run."""

    method: PlannedMethod
    point: Point
    """The values of the settings that the method searches."""
    seed: int
    trial: dict[str, Any] | None = None
    """For a trial, the settings in which it differs from a final run."""
    stop: Callback | None = None
    """A callback that may end a trial early."""


class Source(ABC):
    """Builds the models and the clients of a comparison, and tells whether those have changed.

    A source is pickled once for each process.
    """

    @abstractmethod
    def prepare(self, plan: Plan, spec: RunSpec) -> PreparedRun:
        """Returns the run. A trial is given validation data, and never the test set."""

    @abstractmethod
    def algorithm(self, plan: Plan, method: PlannedMethod) -> Algorithm:
        """Returns the method's algorithm, with the settings that it has before tuning."""

    def completed(self, plan: Plan) -> Plan:
        """Returns `plan` with the defaults that depend on the data."""
        return plan

    def notes(self) -> Sequence[str]:
        """Returns what users should know about how their data was read."""
        return ()

    @abstractmethod
    def shared_fingerprints(self, plan: Plan) -> dict[str, int]:
        """Returns the fingerprints of the user's code that all the methods share."""

    @abstractmethod
    def method_fingerprint(self, plan: Plan, method: PlannedMethod) -> int:
        """Returns the fingerprint of one method's settings and code."""

    @abstractmethod
    def data_fingerprints(self, plan: Plan) -> dict[str, int]: ...

    @abstractmethod
    def format_1_fingerprints(self, plan: Plan) -> dict[str, int]: ...

    @abstractmethod
    def to_toml(self, plan: Plan, varied: Sequence[Combination] = ()) -> str:
        """Returns the text of comparison.toml, for one plan or for all the `varied` ones."""

    @abstractmethod
    def terms(self, plan: Plan) -> Terms: ...

    @abstractmethod
    def stored_terms(self, folder: ComparisonFolder) -> Terms:
        """Returns the `terms` of the plan in `folder`, unless another kind of source made it."""

    def check_stored_runs(self, plan: Plan, folder: ComparisonFolder) -> None:  # noqa: B027
        """Refuses changes that only the runs' checkpoints reveal, such as to the data they read."""


class Experiment:
    """Describes and trains the trials and the final runs of one plan.

    Args:
        path: The folder of the whole comparison.
        finals: The number of final runs in the whole comparison, which share the cores.
    """

    def __init__(self, plan: Plan, source: Source, path: Path, finals: int) -> None:
        self.plan, self.source = plan, source
        self.folder = ComparisonFolder(path / plan.combination.stored.folder)
        self.is_mixed = False
        """Whether another combination of `vary` trains on the same data without secret noise."""
        first = plan.methods[0]
        run = source.prepare(plan, RunSpec(first, _first_point(first), plan.seeds[0]))
        options = options_among(run.options)
        self.privacy, clients = options.privacy, len(run.clients)
        self._sampling_rate = min(1, (options.clients_per_round or clients) / max(1, clients))
        self.processes = 1
        """How many runs this machine has room for at once."""
        if devices_for(run.model, run.options.get("device"), options)[0].type == "cpu":
            threads = threads_for(finals) if options.workers == "auto" else options.workers
            held = (
                each
                for each in run.sample_of_clients().values()
                if isinstance(each, TensorExamples)
            )
            size = sum(x.numel() * x.element_size() for each in held for x in each.whole.tensors)
            self.plan, self.processes = plan.sharing(workers=threads), processes_for(threads, size)

    @property
    def score_key(self) -> str:
        """The entry of a trial's history that judges it.

        If clients have their own test sets, each is scored on its own validation examples.
        """
        own, measure = self.plan.shared.get("client_test"), self.plan.tuning.tuning_measure
        return (
            measure if own is None or own is False else measure.replace("validation", "client", 1)
        )

    @property
    def sign(self) -> int:
        """The factor that turns a trial's score into a loss, of which less is better."""
        return -1 if self.plan.tuning.goal == "max" else 1

    @property
    def not_private(self) -> str | None:
        """Why the runs' ε is no guarantee, if it is not."""
        if self.is_mixed:
            return "its comparison also holds runs on the same data that have no privacy"
        if not self.plan.tuning.trials:
            return None
        return "tuning chose its settings from the clients' data, which ε does not count"

    def trial_spec(
        self, method: PlannedMethod, point: Point, stop: Callback | None = None
    ) -> RunSpec:
        changes = self._for_tuning(self.plan.tuning.tuning_rounds)
        return RunSpec(method, point, self.plan.seeds[0], changes, stop)

    def confirmation_spec(self, method: PlannedMethod, point: Point) -> RunSpec:
        """Returns a longer trial on the next seed, which stays the same if seeds are added."""
        changes = self._for_tuning(self.plan.tuning.confirm_rounds)
        return RunSpec(method, point, (self.plan.seeds[0] + 1) % 2**63, changes)

    def _for_tuning(self, rounds: int) -> dict[str, Any]:
        """Returns the changes that make a run a trial, with the same noise as a final run."""
        every = max(1, rounds // _EVALUATIONS)
        changes: dict[str, Any] = {"rounds": rounds, "patience": None, "eval_every": every}
        # Under DP-SGD each client has its own noise, which `RunFolder.noise_rounds` keeps the same.
        if self.privacy is not None and self.privacy.unit == "client":
            multiplier = self.privacy.multiplier(self._sampling_rate, self.plan.rounds)
            changes |= {"privacy_epsilon": None, "privacy_noise_multiplier": multiplier}
        return changes

    def first_run(self, method: PlannedMethod) -> PreparedRun:
        """Returns a final run of `method` on the first seed, with the first values to try."""
        spec = RunSpec(method, _first_point(method), self.plan.seeds[0])
        return for_its_algorithm(self.source.prepare(self.plan, spec))

    def train(self, spec: RunSpec, folder: Path, callback: Callback, sweep_rounds: int) -> None:
        """Begins or resumes a run, and writes its outcome."""
        run = for_its_algorithm(self.source.prepare(self.plan, spec))
        about: dict[str, Any] = {"is_in_comparison": True, "not_private": self.not_private}
        # A final run stays whole, unless it is a peft model, whose base is stored elsewhere.
        has_base = hasattr(run.model, "peft_config") and not run.has_loaded_weights
        about["omits_frozen"] = spec.trial is not None or has_base
        about["noise_rounds"] = self.plan.rounds
        run = run.given(sweep_rounds=sweep_rounds, distributed=False)
        callbacks = [callback, spec.stop] if spec.stop else [callback]
        run.train(folder, resume=True, callbacks=callbacks, **about)

    def check_starts(self, method: PlannedMethod) -> None:
        """Takes one throwaway step with the method, so that bad input fails before any run."""
        run, is_first = self.first_run(method), method is self.plan.methods[0]
        # The real runs are silenced, so show their warnings once here.
        with nullcontext() if is_first else quiet(but_for_memory=True):
            run.first_record(evaluates=is_first and bool(run.options.get("metrics")))
        if not (is_first and self.plan.tuning.trials):
            return
        del run  # Free its clients before those of the trial are made.
        trial = self.source.prepare(self.plan, self.trial_spec(method, _first_point(method)))
        key, may_be_missing = self.score_key, self.plan.tuning.tuning_measure != "validation_loss"
        try:
            with quiet():
                record = for_its_algorithm(trial).first_record(evaluates=may_be_missing)
        except InputError as error:
            raise InputError(f"In a trial, which holds some examples out: {error}") from error
        if may_be_missing and not isinstance(record.get(key), float):
            start = key.partition("_")[0]
            known = [n for n, v in record.items() if n.startswith(start) and isinstance(v, float)]
            raise InputError(
                f"Trials record no single number as {key}, so it cannot judge them. They have: "
                f"{', '.join(known)}."
            )


def _first_point(method: PlannedMethod) -> Point:
    return {} if method.is_open else samples(method.space)[0]
