"""The loop over rounds: checks of the engine, evaluation, callbacks and stopping."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.progress import progress_bar
from fewsync.core.storage import checksum
from fewsync.engines.heap import workspaces_kept
from fewsync.engines.trial import Mismatch
from fewsync.rounds.privacy import NOT_PRIVATE
from fewsync.rounds.server import FAILURES_TO_STOP, Server, diverged
from fewsync.runs.folder import Record, RunFolder
from fewsync.simulation.checkpoints import Checkpoints
from fewsync.simulation.client_models import Scores
from fewsync.simulation.model import KEEP_IN_THE_MODEL, Unsaveable
from fewsync.simulation.result import Callback, DivergedError, Result
from fewsync.simulation.setup import Setup
from fewsync.simulation.state import RunState, Weights, unpack

_BLOWN_UP = 1000
"""A run whose last round failed counts as diverged if its loss has grown by this factor."""
_SHOWN = ("train_loss", "validation_loss", "test_loss", "test_accuracy", "client_accuracy")


def _is_yes(answer: object) -> bool:
    """Returns whether a callback's result is the boolean True.

    Any other result, such as a count, must not stop the run by accident.
    """
    if isinstance(answer, torch.Tensor | np.generic):
        answer = answer.tolist()
    return answer is True


class Run:
    """Runs a simulation's rounds, from round 1 or from a checkpoint, and builds its `Result`."""

    def __init__(
        self, setup: Setup, folder: RunFolder | None, callbacks: Sequence[Callback]
    ) -> None:
        self._setup, self._options, self._cluster = setup, setup.options, setup.cluster
        self._trainer, self._folder, self._callbacks = setup.trainer, folder, callbacks
        privacy = setup.options.privacy
        self._state = RunState(setup.take_server(), clip=privacy.clip if privacy else None)
        # A restart rereads the user's weights. The checksum verifies them without keeping a copy.
        self._first = checksum([self._state.server.x]), self._state.server.buffers
        self._code_at_start: dict[str, int] = {}
        self._scored: tuple[int, list[Scores]] | None = None
        self._history: list[Record] = []
        self._best_round, self._best_loss, self._evaluations_since_best = 0, math.inf, 0
        self._show: Callable[[Record], None] | None = None
        self._header: dict[str, Any] = {}
        self._checkpoints = Checkpoints(folder, setup, callbacks, self._header) if folder else None
        self._repeated = 0
        """The number of private rounds that a crash undid.

        Their noise was drawn, so ε counts them.
        """
        self._not_private = folder.not_private if folder else None
        if privacy is not None and privacy.repeatable:
            self._not_private = "its noise comes from its seed, so anyone can subtract it"
        self._keeps_ledger = privacy is not None and not privacy.repeatable

    def complete(self, resume: bool, progress: bool) -> Result:
        """Trains until the run ends, saves it if it has a folder, and returns the result."""
        with ExitStack() as stack:
            self._prepare(stack, resume)
            if progress and self._cluster.leads:
                self._show = self._progress(stack)
            try:
                self._train()
            except (KeyboardInterrupt, Exception):
                # Ranks stop at different points, so they cannot gather clients' state.
                if self._cluster.size == 1:
                    self._save()
                raise
            self._save()
            result = self._result()
        if self._has_diverged():
            cause = diverged(self._state.failures)
            error = DivergedError(f"Stopped in round {self._state.round}: {cause}")
            error.result = result
            raise error
        return result

    def _has_diverged(self) -> bool:
        """Returns whether the run diverged, even if it ended before its fifth failed round."""
        if not (failures := self._state.failures):
            return False
        losses = [r["train_loss"] for r in self._history if math.isfinite(r["train_loss"])]
        has_blown_up = not losses or losses[-1] > _BLOWN_UP * max(1, abs(losses[0]))
        return failures >= FAILURES_TO_STOP or has_blown_up or not self._state.server.steps

    def _train(self) -> None:
        while True:
            try:
                while self._unfinished() and not self._run_round():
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
            self._trainer.check(self._setup.runner.sent(state), is_last)
        except Mismatch as mismatch:
            reason = f"after round {state.round}, {mismatch}"
        if reason := next(filter(None, self._cluster.ranks.gather(reason)), None):
            raise Mismatch(reason)

    def _start_again(self, mismatch: Mismatch) -> None:
        """Restarts from round 1 on the loop engine, since a faster engine failed its check."""
        setup, server, (first, buffers) = self._setup, self._state.server, self._first
        x = self._cluster.from_leader(setup.model.as_given)
        is_as_given = setup.model.is_as_given and checksum([x]) == first
        is_as_given &= self._code_at_start in ({}, setup.fingerprints_now())
        if not all(self._cluster.ranks.gather(is_as_given)) or self._options.privacy is not None:
            why = "spend more privacy" if self._options.privacy else "undo changes to your objects"
            self._header["mismatch"] = (
                f"The rounds of this run cannot be trusted, since a check of its engine failed: "
                f"{mismatch}. It cannot start again by itself, as it would have to {why}. Start a "
                'new run with engine="loop".'
            )
            raise FewsyncError(self._header["mismatch"]) from None
        self._state = RunState(Server.start(server.algorithm, x.to(server.x.device), buffers))
        self._history, self._scored = [], None
        self._best_round, self._best_loss, self._evaluations_since_best = 0, math.inf, 0
        reason = Mismatch(f"{mismatch}, so the run starts again from round 1")
        self._trainer.fall_back(self._setup.runner.sent(self._state), reason)
        self._save()
        if self._folder is not None and self._cluster.leads:
            self._folder.describe(self._header)
            self._folder.write_history([])

    def _result(self) -> Result:
        setup, (number, weights), memories = self._setup, self._chosen(), self._state.memories
        scores: list[Scores] = []
        if self._scored is not None and self._scored[0] == number == self._state.round:
            scores = self._scored[1]
        elif setup.client_tests:
            scores = setup.own_models.scores(weights, memories, self._trainer.engine)
        mechanism = setup.aggregation.mechanism
        return Result(
            setup.model.at(weights),
            self._history,
            number,
            self._trainer.engine.name,
            scores,
            None if mechanism is None else mechanism.multiplier,
            setup.client_count,
            setup.own_models.gathered(weights, memories),
        )

    def _prepare(self, stack: ExitStack, resume: bool) -> None:
        options, folder, engine, multiplier = self._options, self._folder, None, None
        cores = torch.get_num_threads() if options.workers == "auto" else options.workers
        ledger: list[int] = []
        if folder is not None and (
            saved := self._cluster.from_leader(lambda: self._open(stack, resume))
        ):
            self._restore(*saved)
            # Rounding depends on the engine and on the sharing of work, so a run keeps both.
            engine, multiplier = saved[1]["engine"], saved[1].get("noise_multiplier")
            cores = min(cores, saved[1]["cores"]) if options.workers == "auto" else cores
            ledger = saved[1].get("ledger", [])
        self._start_privacy(multiplier, ledger)

        stack.enter_context(self._trainer.threads.open())
        self._setup.choose_engine(self._state, engine, cores)
        if self._checkpoints is not None:
            self._cluster.from_leader(self._checkpoints.check_restored)
        if self._trainer.engine.needs_checks:
            self._code_at_start = self._setup.fingerprints_now()
        if self._trainer.engine.allocates_each_step:
            stack.enter_context(workspaces_kept(self._setup.model.template.model))
        self._header |= {"engine": self._trainer.engine.name, "cores": cores}
        if folder is not None and self._checkpoints is not None and self._cluster.leads:
            folder.describe(self._header)
            if self._keeps_ledger:
                folder.write_ledger(ledger)
            if not (self._state.round or ledger):
                self._checkpoints.write(self._state, self._repeated)
            folder.write_history(self._history)
        if self._repeated:
            self._save()  # The checkpoint then records how long the ledger must be.

    def _open(self, stack: ExitStack, resume: bool) -> Any:
        """Locks the folder on rank 0, and returns its checkpoint, if any, to resume from."""
        assert self._folder is not None
        assert self._checkpoints is not None
        stack.enter_context(self._folder.claimed(resume))
        if (saved := self._checkpoints.read(self._state)) and self._keeps_ledger:
            saved[1]["ledger"] = self._folder.read_ledger(saved[1]["repeated"])
        return saved

    def _start_privacy(self, multiplier: float | None, ledger: list[int]) -> None:
        aggregation, done = self._setup.aggregation, self._state.round
        self._repeated = max(0, len(ledger) - done)
        aggregation.start(multiplier, done, self._repeated)
        if aggregation.mechanism is None:
            return
        self._header["noise_multiplier"] = aggregation.mechanism.multiplier
        if self._not_private:
            self._header |= {"privacy": NOT_PRIVATE, "not_private": self._not_private}
        repeated = {number: at - number for at, number in enumerate(ledger, 1)}
        repeated[done] = self._repeated
        # Recompute ε, since JSON cannot store an infinity, and only the last round's ε is exact.
        for record in self._history:
            number = record["round"]
            record["epsilon"] = aggregation.epsilon(number, repeated.get(number, 0))

    def _progress(self, stack: ExitStack) -> Callable[[Record], None]:
        bar = stack.enter_context(progress_bar("round", self._options.rounds, self._state.round))
        latest: Record = {"round": self._state.round}

        def show(record: Record) -> None:
            amount = record["round"] - latest["round"]  # It is negative if the run starts again.
            latest.update(record)
            figures = [f"{n.replace('_', ' ')} {latest[n]:.3f}" for n in _SHOWN if n in latest]
            bar.advance(amount, "  ".join([*figures[:1], *figures[1:][-1:]]), record["seconds"])

        return show

    def _restore(self, tensors: Any, fields: dict[str, Any], history: list[Record]) -> None:
        initial = self._state.server
        placed = {name: tensor.to(initial.x.device) for name, tensor in tensors.items()}
        state = unpack(placed, fields["state"], initial)
        if state.round > self._options.rounds:
            raise InputError(
                f"The run is at round {state.round}, so rounds cannot be {self._options.rounds}."
            )
        try:
            self._setup.model.restore(*state.changes or ({}, {}))
        except Unsaveable as what:
            raise InputError(
                f"A callback changed {what}, which a checkpoint cannot hold, so this run cannot be "
                f"resumed. {KEEP_IN_THE_MODEL}"
            ) from None
        memories = {c: memory for c, memory in state.memories.items() if self._cluster.owns(c)}
        self._state, self._history = replace(state, memories=memories), history
        for record in history:
            self._track_validation(record)
        if history and self._unfinished() and state.round % self._options.eval_every:
            # A run is evaluated at its end, but the longer run would not have been at this round.
            evaluated = ("test_", "validation_", *["client_"] * bool(self._setup.client_tests))
            history[-1] = {n: v for n, v in history[-1].items() if not n.startswith(evaluated)}

    def _unfinished(self) -> bool:
        return (
            self._state.round < self._options.rounds
            and self._state.failures < FAILURES_TO_STOP
            and self._evaluations_since_best < (self._options.patience or math.inf)
        )

    def _run_round(self) -> bool:
        """Runs and records one round. Returns whether a callback asked to stop."""
        began = time.perf_counter()
        state, record = self._setup.runner.run(self._state)
        record["seconds"] = time.perf_counter() - began
        if self._options.privacy is not None:
            record["epsilon"] = self._setup.aggregation.epsilon(state.round, self._repeated)
            record |= {"privacy": NOT_PRIVATE} if self._not_private else {}
        is_power_of_two = state.round > 1 and state.round.bit_count() == 1
        if (is_last := state.round == self._options.rounds) or is_power_of_two:
            self._check_engine(state, is_last)
        is_evaluated, weights = self._is_evaluated(state.round), state.weights
        if is_evaluated or self._callbacks:
            weights = self._setup.own_models.averaged(weights, state.memories)
        if self._setup.client_tests and is_evaluated:
            scores = self._setup.own_models.scores(weights, state.memories, self._trainer.engine)
            self._scored = state.round, scores
            record |= self._setup.own_models.summary(scores)
        record, stops, saves, changes = self._cluster.from_leader(
            lambda: self._conclude(state, weights, record)
        )
        if self._track_validation(record) and self._options.patience:
            state = replace(state, best=weights)
        if "model" in changes and not self._cluster.leads:
            self._setup.model.restore(*changes["model"])
        if "weights" in changes:
            x, buffers = changes["weights"]
            on_device = {name: value.to(weights.x.device) for name, value in buffers.items()}
            server = replace(state.server, x=x.to(weights.x.device), buffers=on_device)
            state, self._scored = replace(state, server=server), None
        if self._folder is not None and not self._setup.model.is_as_given:
            state = replace(state, changes=self._setup.model.changes())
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
        if self._is_evaluated(state.round):
            record |= self._setup.evaluate(self._trainer.engine, weights, state.round)
        if self._folder is not None and self._keeps_ledger:
            self._folder.charge(state.round)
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
        model, changes = self._setup.model, dict[str, Any]()
        weights, stops = shown, False
        for position, callback in enumerate(self._callbacks):
            answer, weights, has_acted = model.show(weights, partial(callback, record))
            stops |= _is_yes(answer)
            if has_acted and self._checkpoints is not None:
                self._checkpoints.note_acting(position)
        self._setup.check_clients_kept()
        if weights is not shown:
            server = self._setup.own_models.for_server(weights, shown, state.weights)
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

    def _track_validation(self, record: Record) -> bool:
        """Updates the state of early stopping, and returns whether `record` is the best so far."""
        if "validation_loss" not in record or record["round"] % self._options.eval_every:
            return False
        self._evaluations_since_best += 1
        if record["validation_loss"] < self._best_loss:
            self._best_round, self._best_loss = record["round"], record["validation_loss"]
            self._evaluations_since_best = 0
        return not self._evaluations_since_best

    def _chosen(self) -> tuple[int, Weights]:
        """Returns the round and the weights of the result's model. Every rank must call this."""
        state = self._state
        if (
            state.best is None
            or self._history[-1].get("validation_loss", math.inf) < self._best_loss
        ):
            return state.round, self._setup.own_models.averaged(state.weights, state.memories)
        return self._best_round, state.best

    def _save(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.save(self._state, self._chosen()[1], self._repeated)
