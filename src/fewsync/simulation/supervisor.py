"""Keeps a run on an engine that supports its job and agrees with the plain loop."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from fewsync.adapters.batch import Batch
from fewsync.core.seeding import deterministic
from fewsync.core.state import State
from fewsync.engines.accumulator import Accumulator
from fewsync.engines.choice import Chooser
from fewsync.engines.engine import Job, Sent
from fewsync.engines.loop import LoopEngine
from fewsync.engines.trace import Unsupported
from fewsync.engines.trial import Mismatch, check_engine
from fewsync.simulation.cohort import CohortTrainer
from fewsync.simulation.model import RunModel
from fewsync.simulation.schedule import Participant

_LARGE_BYTES, _STEPS_PER_CHECK = 2 << 20, 1000


class Supervisor:
    """Owns the run's engine, checks it, and replaces it while no client is training."""

    def __init__(
        self,
        job: Job,
        chooser: Chooser,
        trainer: CohortTrainer,
        model: RunModel,
        sample: Batch,
        sent: Sent,
    ) -> None:
        self._job, self._chooser, self._trainer = job, chooser, trainer
        self._model, self._sample, self._device = model, sample, job.device(0)
        self.threads, self._checked_at = trainer.threads, 0
        self._choose(sent)

    def _choose(self, sent: Sent) -> None:
        """Builds the best engine that has not been refused. No other code sets the engine."""
        job = replace(self._job, template=self._model.template)
        with deterministic(self._device):
            self.engine, threads, cores = self._chooser.choose(
                job, sent, self._trainer.tasks_to_check(sent)
            )
        self._loop = self.engine if isinstance(self.engine, LoopEngine) else LoopEngine(job)
        self.threads.resize(threads, cores)

    def _is_outdated(self) -> bool:
        return self._model.has_changed() or not self.engine.is_current()

    def load_frozen(self, weights: State) -> None:
        """Gives frozen weights new values, on which every engine then trains."""
        self._model.load_frozen(weights)

    def train(
        self,
        cohort: Sequence[Participant],
        sent: Mapping[int, Sent],
        memories: Mapping[int, State],
        seed: int,
    ) -> Accumulator:
        """Calls `CohortTrainer.train` on an engine that is up to date with the user's model.

        Some jobs show only in training that they need another engine. The attempt is then dropped
        whole, and the cohort trains on the next engine. The last one, `loop`, takes every job.
        """
        model, latest = self._model, sent[max(sent)]
        try:
            if self._is_outdated():
                model.probe(self._sample, self._device)
                self._choose(latest)
            with deterministic(self._device):
                done = self._trainer.train(self.engine, self._loop, cohort, sent, memories, seed)
        except Unsupported as reason:
            self._chooser.refuse(self.engine, reason)
        else:
            model.check_untouched()
            if model.template.is_stateful or not self._loop.have_changed():
                return done
            # One client changed Python state that the next client would see.
            model.template = replace(model.template, is_stateful=True)
        self._choose(latest)
        return self.train(cohort, sent, memories, seed)

    def check(self, sent: Sent, is_last: bool) -> None:
        """Raises `Mismatch` if the engine no longer agrees with the loop."""
        unchecked = self._trainer.steps_taken - self._checked_at
        if not (self.engine.needs_checks and unchecked) or self._is_outdated():
            return
        is_large = sent.broadcast.x.nbytes >= _LARGE_BYTES
        if is_large and unchecked < _STEPS_PER_CHECK and not is_last:
            return  # A check could take longer than the rounds since the last check.
        self._checked_at = self._trainer.steps_taken
        try:
            cores = self.threads.all_cores() if is_large else nullcontext()
            with deterministic(self._device), cores:
                check_engine(self.engine, self._trainer.tasks_to_check(sent), sent)
        except Mismatch:
            raise
        except Unsupported as reason:  # The engine declined these clients, but was never wrong.
            self._chooser.refuse(self.engine, reason)
            self._choose(sent)

    def fall_back(self, sent: Sent, reason: Unsupported) -> None:
        """Trains on the loop engine from now on."""
        self._chooser.refuse_all(reason)
        self._choose(sent)
