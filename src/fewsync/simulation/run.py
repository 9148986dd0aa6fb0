"""The loop over rounds: evaluation, callbacks, stopping, checkpoints and resuming."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fewsync.core.errors import InputError
from fewsync.core.settings import check_same
from fewsync.runs.folder import Record, RunFolder
from fewsync.simulation import checkpoint
from fewsync.simulation.assembly import Assembly
from fewsync.simulation.progress import round_progress
from fewsync.simulation.result import Callback, DivergedError, Result
from fewsync.simulation.state import RunState, Weights

_CHECKPOINT_SECONDS = 30
_FAILURES_TO_STOP = 5


class Verdict(NamedTuple):
    """What rank 0 makes of a round."""

    record: Record
    stop: bool
    save: bool


def _is_yes(answer: object) -> bool:
    """Only a boolean counts, so that a callback's stray result, such as a count, stops nothing."""
    if isinstance(answer, torch.Tensor | np.generic):
        answer = answer.tolist()
    return answer is True


class Run:
    def __init__(
        self, job: Assembly, folder: RunFolder | None, callbacks: Sequence[Callback]
    ) -> None:
        self._job, self._options, self._cluster = job, job.options, job.cluster
        self._folder, self._callbacks = folder, callbacks
        self._state = job.initial
        self._history: list[Record] = []
        self._best_round, self._best_loss, self._evaluations_since_best = 0, math.inf, 0
        self._show: Callable[[Record], None] | None = None
        self._header: dict[str, Any] = {}

    def complete(self, resume: bool, progress: bool) -> Result:
        with ExitStack() as stack:
            self._prepare(stack, resume)
            if progress and self._cluster.leads:
                bar = round_progress(self._state.round, self._options.rounds)
                self._show = stack.enter_context(bar)
            try:
                while self._unfinished() and not self._play_round():
                    pass
            except KeyboardInterrupt:
                # Ranks are interrupted at different points, so they cannot gather clients' state.
                if self._cluster.size == 1:
                    self._save()
                raise
            self._save()
        number, weights = self._chosen()
        result = Result(self._job.model_at(weights), self._history, number, self._engine)
        if self._state.failures >= _FAILURES_TO_STOP:
            error = DivergedError(
                f"Stopped in round {self._state.round}: {_FAILURES_TO_STOP} rounds in a row gave "
                "only NaN or infinite updates. The likely cause is a learning rate that is too "
                "high, or NaN in the data; lower lr or server_lr, or set clip_norm. The last "
                "finite model is kept."
            )
            error.result = result
            raise error
        return result

    def _prepare(self, stack: ExitStack, resume: bool) -> None:
        options, folder = self._options, self._folder
        engine = options.engine
        cores = torch.get_num_threads() if options.workers == "auto" else options.workers
        if folder is not None:

            def open_folder() -> Any:
                stack.enter_context(folder.claimed(resume))
                self._header["identity"] = self._job.identity()
                if saved := folder.read():
                    check_same(saved[1]["identity"], self._header["identity"], folder.path)
                return saved

            if saved := self._cluster.from_leader(open_folder):
                self._restore(*saved)
                # Rounding depends on the engine and on the sharing of work, so a run keeps both.
                engine = saved[1]["engine"] if engine == "auto" else engine
                cores = min(cores, saved[1]["cores"]) if options.workers == "auto" else cores

        plan, self._lanes, self._server, self._evaluate = self._job.build(engine, cores)
        del self._job.initial  # as large as the model, and soon out of date
        self._engine = plan.engine
        self._header |= {"engine": plan.engine, "cores": cores}
        self._saved_at = time.monotonic()
        if folder is not None and self._cluster.leads:
            folder.describe(self._header)
            if not self._state.round:
                self._write_checkpoint(self._state)
            folder.write_history(self._history)
        stack.enter_context(self._lanes.open())

    def _restore(self, tensors: Any, fields: dict[str, Any], history: list[Record]) -> None:
        placed = {name: tensor.to(self._job.device) for name, tensor in tensors.items()}
        state = checkpoint.unpack(placed, fields["state"])
        if state.round > self._options.rounds:
            raise InputError(
                f"The run is at round {state.round}, so rounds cannot be {self._options.rounds}."
            )
        memories = {c: memory for c, memory in state.memories.items() if self._cluster.owns(c)}
        self._state, self._history = replace(state, memories=memories), history
        for record in history:
            self._track_validation(record)
        if history and self._unfinished() and state.round % self._options.eval_every:
            # A run is evaluated at its end, but the longer run would not have been at this round.
            evaluated = ("test_", "validation_")
            history[-1] = {n: v for n, v in history[-1].items() if not n.startswith(evaluated)}

    def _unfinished(self) -> bool:
        return (
            self._state.round < self._options.rounds
            and self._state.failures < _FAILURES_TO_STOP
            and self._evaluations_since_best < (self._options.patience or math.inf)
        )

    def _play_round(self) -> bool:
        """Returns whether a callback asked to stop."""
        began = time.perf_counter()
        state, record = self._server.play(self._state)
        record["seconds"] = time.perf_counter() - began
        verdict = self._cluster.from_leader(lambda: self._judge(state, record))
        if self._track_validation(verdict.record) and self._options.patience:
            state = replace(state, best=state.weights)
        self._history.append(verdict.record)
        self._state = state
        if verdict.save:
            self._save()
        return verdict.stop

    def _judge(self, state: RunState, record: Record) -> Verdict:
        options = self._options
        if state.round % options.eval_every == 0 or state.round == options.rounds:
            record |= self._evaluate(state.weights, state.round)
        stop = False
        if self._callbacks:
            model = self._job.model_at(state.weights)
            answers = [callback(record, model) for callback in self._callbacks]
            stop = any(map(_is_yes, answers))
        if self._folder is not None:
            self._folder.append(record)
        if self._show is not None:
            self._show(record)
        if options.checkpoint_every is None:
            return Verdict(record, stop, time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS)
        return Verdict(record, stop, state.round % options.checkpoint_every == 0)

    def _track_validation(self, record: Record) -> bool:
        """Returns whether `record` is the best so far."""
        if "validation_loss" not in record or record["round"] % self._options.eval_every:
            return False
        self._evaluations_since_best += 1
        if record["validation_loss"] < self._best_loss:
            self._best_round, self._best_loss = record["round"], record["validation_loss"]
            self._evaluations_since_best = 0
        return not self._evaluations_since_best

    def _chosen(self) -> tuple[int, Weights]:
        """The model to hand over, and its round."""
        state = self._state
        if (
            state.best is None
            or self._history[-1].get("validation_loss", math.inf) < self._best_loss
        ):
            return state.round, state.weights
        return self._best_round, state.best

    def _save(self) -> None:
        if self._folder is None:
            return
        memories = self._cluster.gather_memories(self._state.memories)
        if self._cluster.leads:
            self._write_checkpoint(replace(self._state, memories=memories))
            self._folder.write_model(self._job.model_at(self._chosen()[1]))
        self._saved_at = time.monotonic()

    def _write_checkpoint(self, state: RunState) -> None:
        assert self._folder is not None
        tensors, fields = checkpoint.pack(state)
        self._folder.write_checkpoint(tensors, self._header | {"state": fields})
