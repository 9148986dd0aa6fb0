"""The loop over rounds: checks of the engine, evaluation, callbacks and stopping."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.progress import progress_bar
from fewsync.core.storage import checksum
from fewsync.engines.trial import Mismatch
from fewsync.rounds.privacy import NOT_PRIVATE
from fewsync.rounds.server import Server
from fewsync.runs.folder import Record
from fewsync.simulation.client_models import Scores
from fewsync.simulation.model import KEEP_IN_THE_MODEL
from fewsync.simulation.result import DivergedError, Result
from fewsync.simulation.round import next_sent
from fewsync.simulation.setup import Parts
from fewsync.simulation.state import RunState, Weights
from fewsync.simulation.stopping import Stopping, divergence

_SHOWN = ("train_loss", "validation_loss", "test_loss", "test_accuracy", "client_accuracy")


def _is_yes(answer: object) -> bool:
    """Returns whether a callback's result is the boolean True.

    Any other result, such as a count, must not stop the run by accident.
    """
    if isinstance(answer, torch.Tensor | np.generic):
        answer = answer.tolist()
    return answer is True


def round_progress(stack: ExitStack, rounds: int, done: int) -> Callable[[Record], None]:
    """Opens a progress bar on `stack`, and returns a function that shows a round's record on it."""
    bar = stack.enter_context(progress_bar("round", rounds, done))
    latest: Record = {"round": done}

    def show(record: Record) -> None:
        amount = record["round"] - latest["round"]  # It is negative if the run starts again.
        latest.update(record)
        figures = [f"{n.replace('_', ' ')} {latest[n]:.3f}" for n in _SHOWN if n in latest]
        bar.advance(amount, "  ".join([*figures[:1], *figures[1:][-1:]]), record["seconds"])

    return show


class Run:
    """Runs a simulation's rounds, from round 1 or from a checkpoint, and builds its `Result`."""

    def __init__(self, parts: Parts) -> None:
        start, initial, runner, code = parts.start, parts.initial, parts.runner, parts.code
        self._runner, self._options, self._cluster = runner, runner.options, runner.cluster
        self._supervisor, self._aggregation = parts.supervisor, runner.aggregation
        self._model, self._data, self._code = parts.model, parts.data, code
        self._evaluate, self._own_models = parts.evaluate, parts.own_models
        self._checkpoints, self._callbacks = parts.checkpoints, code.callbacks
        self._folder = parts.checkpoints.folder if parts.checkpoints else None
        # A restart rereads the user's weights. The checksum verifies them without keeping a copy.
        self._first = checksum([initial.x]), initial.buffers
        self._code_at_start = code.now() if self._supervisor.engine.needs_checks else None
        self._scored: tuple[int, list[Scores]] | None = None
        self._show: Callable[[Record], None] | None = None
        self._state, self._history, self._repeated = start.state, start.history, start.repeated
        self._stopping = Stopping(self._options, start.history)
        self._take_over_history(start.ledger)

    def _take_over_history(self, ledger: list[int]) -> None:
        """Makes a resumed run's history what it would be if the run had never stopped."""
        history, done = self._history, self._state.round
        if self._stopping.is_unfinished(self._state) and done % self._options.eval_every:
            # A run is evaluated at its end, but the longer run would not have been at this round.
            evaluated = ("test_", "validation_", *["client_"] * bool(self._data.client_tests))
            history[-1] = {n: v for n, v in history[-1].items() if not n.startswith(evaluated)}
        if self._options.privacy is not None:
            # Recompute ε, since JSON cannot store an infinity, and only the last one is exact.
            repeated = {n: at - n for at, n in enumerate(ledger, 1)} | {done: self._repeated}
            for record in history:
                number = record["round"]
                record["epsilon"] = self._aggregation.epsilon(number, repeated.get(number, 0))

    def complete(self, progress: bool) -> Result:
        """Trains until the run ends, saves it if it has a folder, and returns the result."""
        if self._checkpoints is not None:
            self._checkpoints.rewrite(self._history)
        if self._repeated:
            self._save()  # The checkpoint then records how long the ledger must be.
        with ExitStack() as stack:
            if progress and self._cluster.leads:
                self._show = round_progress(stack, self._options.rounds, self._state.round)
            try:
                self._train()
            except (KeyboardInterrupt, Exception):
                # Ranks stop at different points, so they cannot gather clients' state.
                if self._cluster.size == 1:
                    self._save()
                raise
        self._save()
        result = self._result()
        if message := divergence(self._state, self._history):
            error = DivergedError(message)
            error.result = result
            raise error
        return result

    def _train(self) -> None:
        while True:
            try:
                while self._stopping.is_unfinished(self._state) and not self._run_round():
                    pass
                self._check_engine(self._state, is_last=True)
            except Mismatch as mismatch:
                self._start_again(mismatch)
            else:
                return

    def _check_engine(self, state: RunState, is_last: bool) -> None:
        """Raises `Mismatch` on every rank, if the engine of any rank differs from the loop."""
        reason = None
        try:
            self._supervisor.check(next_sent(state, self._options), is_last)
        except Mismatch as mismatch:
            reason = f"after round {state.round}, {mismatch}"
        if reason := next(filter(None, self._cluster.gather(reason)), None):
            raise Mismatch(reason)

    def _start_again(self, mismatch: Mismatch) -> None:
        """Restarts from round 1 on the loop engine, since a faster engine failed its check."""
        server, (first, buffers) = self._state.server, self._first
        x = self._cluster.from_leader(self._model.as_given)
        is_as_given = self._model.is_as_given and checksum([x]) == first
        is_as_given &= self._code_at_start in (None, self._code.now())
        is_as_given &= not self._data.has_changed_in_place()
        if not all(self._cluster.gather(is_as_given)) or self._options.privacy is not None:
            why = "spend more privacy" if self._options.privacy else "undo changes to your objects"
            message = (
                f"The rounds of this run cannot be trusted, since a check of its engine failed: "
                f"{mismatch}. It cannot start again by itself, as it would have to {why}. Start a "
                'new run with engine="loop".'
            )
            if self._checkpoints is not None:
                self._checkpoints.distrust(message)
            raise FewsyncError(message) from None
        anew = Server.start(server.algorithm, server.layout, x.to(server.x.device), buffers)
        self._state = RunState(replace(anew, frozen=server.frozen))
        self._history, self._scored, self._stopping = [], None, Stopping(self._options)
        reason = Mismatch(f"{mismatch}, so the run starts again from round 1")
        self._supervisor.fall_back(next_sent(self._state, self._options), reason)
        self._save()
        if self._checkpoints is not None:
            self._checkpoints.rewrite([])

    def _result(self) -> Result:
        (number, weights), memories = self._chosen(), self._state.memories
        scores: list[Scores] = []
        if self._scored is not None and self._scored[0] == number == self._state.round:
            scores = self._scored[1]
        elif self._data.client_tests:
            scores = self._own_models.scores(weights, memories, self._supervisor.engine)
        return Result(
            self._model.at(weights),
            self._history,
            number,
            self._supervisor.engine.name,
            scores,
            self._aggregation.multiplier,
            self._data.population.count,
            self._own_models.gathered(weights, memories),
        )

    def _run_round(self) -> bool:
        """Runs and records one round. Returns whether a callback asked to stop."""
        began = time.perf_counter()
        state, record = self._runner.run(self._state)
        record["seconds"] = time.perf_counter() - began
        if self._options.privacy is not None:
            record["epsilon"] = self._aggregation.epsilon(state.round, self._repeated)
            if self._options.privacy.repeatable or (self._folder and self._folder.not_private):
                record["privacy"] = NOT_PRIVATE
        is_power_of_two = state.round > 1 and state.round.bit_count() == 1
        if (is_last := state.round == self._options.rounds) or is_power_of_two:
            self._check_engine(state, is_last)
        is_evaluated, weights = self._is_evaluated(state.round), state.weights
        if is_evaluated or self._callbacks:
            weights = self._own_models.averaged(weights, state.memories)
        if self._data.client_tests and is_evaluated:
            scores = self._own_models.scores(weights, state.memories, self._supervisor.engine)
            self._scored = state.round, scores
            record |= self._own_models.summary(scores)
        if is_evaluated and self._own_models.replace_the_servers:
            record |= self._own_models.mean_scores(self._evaluate, state, self._supervisor.engine)
        record, stops, saves, changes = self._cluster.from_leader(
            lambda: self._conclude(state, weights, record)
        )
        if self._stopping.track(record):
            state = replace(state, best=weights)
        if "model" in changes and not self._cluster.leads:
            self._model.restore(*changes["model"])
        if "weights" in changes:
            x, buffers = changes["weights"]
            on_device = {name: value.to(weights.x.device) for name, value in buffers.items()}
            server = replace(state.server, x=x.to(weights.x.device), buffers=on_device)
            state, self._scored = replace(state, server=server), None
        if self._folder is not None and not self._model.is_as_given:
            state = replace(state, changes=self._model.changes())
        self._history.append(record)
        self._state = state
        if saves:
            self._save()
        return stops

    def _is_evaluated(self, number: int) -> bool:
        return number % self._options.eval_every == 0 or number == self._options.rounds

    def _conclude(
        self, state: RunState, weights: Weights, record: Record
    ) -> tuple[Record, bool, bool, dict[str, Any]]:
        """Evaluates the model, calls the callbacks and writes the round's record, on rank 0.

        Returns the complete record, whether to stop, whether to save a checkpoint, and what the
        callbacks have changed.
        """
        if self._is_evaluated(state.round) and not self._own_models.replace_the_servers:
            record |= self._evaluate(self._supervisor.engine, weights, state.round)
        if self._checkpoints is not None:
            self._checkpoints.charge(state.round)
        stop, changes = self._call_back(state, weights, record) if self._callbacks else (False, {})
        if self._folder is not None:
            self._folder.append(record)
        if self._show is not None:
            self._show(record)
        saves = self._checkpoints is not None and self._checkpoints.is_due(state.round)
        return record, stop, saves, changes

    def _call_back(
        self, state: RunState, shown: Weights, record: Record
    ) -> tuple[bool, dict[str, Any]]:
        model, changes = self._model, dict[str, Any]()
        weights, stops = shown, False
        for position, callback in enumerate(self._callbacks):
            answer, weights, has_acted = model.show(weights, partial(callback, record))
            stops |= _is_yes(answer)
            if has_acted and self._checkpoints is not None:
                self._checkpoints.note_acting(position)
        self._data.check_clients_kept()
        if weights is not shown:
            server = self._own_models.for_server(weights, shown, state.weights)
            changes["weights"] = tuple(server)
        if model.has_changed_callers and self._folder and self._folder.is_in_comparison:
            raise InputError(
                "A callback changed the loss or another object that all runs of this comparison "
                "share, so each run would start where the last one ended. Change only the model "
                "that the callback is given. A loss can read it, as loss(output, target, model)."
            )
        if self._cluster.size > 1 and not model.is_as_given:
            changes["model"] = _, fields = model.changes()
            if what := "a global or a closure" if fields["outside"] else fields.get("unsaved"):
                raise InputError(
                    f"A callback changed {what}. Callbacks run on rank 0 alone, and that change "
                    f"cannot be sent to the other ranks. {KEEP_IN_THE_MODEL}"
                )
        return stops, changes

    def _chosen(self) -> tuple[int, Weights]:
        """Returns the round and the weights of the result's model. Every rank must call this."""
        state = self._state
        if self._stopping.is_latest_best(state, self._history):
            return state.round, self._own_models.averaged(state.weights, state.memories)
        assert state.best is not None
        return self._stopping.best_round, state.best

    def _save(self) -> None:
        if self._checkpoints is not None:
            engine, multiplier = self._supervisor.engine.name, self._aggregation.multiplier
            self._checkpoints.save(self._state, self._chosen()[1], engine, multiplier)
