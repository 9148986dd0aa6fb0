"""Decides when a run ends, which round's model it returns, and whether it has diverged."""

import math
from collections.abc import Iterable, Sequence

from fewsync.rounds.server import FAILURES_TO_STOP, diverged
from fewsync.runs.folder import Record
from fewsync.simulation.options import Options
from fewsync.simulation.state import RunState

_BLOWN_UP = 1000
"""A run whose last round failed counts as diverged if its loss has grown by this factor."""


class Stopping:
    """Follows a run's validation loss, beginning with the `history` of a resumed run."""

    def __init__(self, options: Options, history: Iterable[Record] = ()) -> None:
        self._options = options
        self.best_round, self._best_loss, self._evaluations_since_best = 0, math.inf, 0
        for record in history:
            self.track(record)

    def track(self, record: Record) -> bool:
        """Takes in a round's `record`, and returns whether early stopping must keep its model."""
        if "validation_loss" not in record or record["round"] % self._options.eval_every:
            return False
        self._evaluations_since_best += 1
        if record["validation_loss"] < self._best_loss:
            self.best_round, self._best_loss = record["round"], record["validation_loss"]
            self._evaluations_since_best = 0
        return not self._evaluations_since_best and self._options.patience is not None

    def is_unfinished(self, state: RunState) -> bool:
        return (
            state.round < self._options.rounds
            and state.failures < FAILURES_TO_STOP
            and self._evaluations_since_best < (self._options.patience or math.inf)
        )

    def is_latest_best(self, state: RunState, history: Sequence[Record]) -> bool:
        """Returns whether the run's result is its latest model, as opposed to `state.best`."""
        return state.best is None or history[-1].get("validation_loss", math.inf) < self._best_loss


def divergence(state: RunState, history: Sequence[Record]) -> str | None:
    """Returns a message if the run diverged, even if it ended before its fifth failed round."""
    if not (failures := state.failures):
        return None
    losses = [x for r in history if math.isfinite(x := r.get("train_loss", math.nan))]
    has_blown_up = not losses or losses[-1] > _BLOWN_UP * max(1, abs(losses[0]))
    if failures >= FAILURES_TO_STOP or has_blown_up or not state.server.steps:
        return f"Stopped in round {state.round}: {diverged(failures)}"
    return None
