"""Converts a run's history from records to columns."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]

SCORES = (
    *("client_accuracy", "client_loss", "test_accuracy", "test_loss"),
    *("validation_accuracy", "validation_loss", "train_loss"),
)
_SPREADS = [f"client_{noun}_{kind}" for noun in ("accuracy", "loss") for kind in ("worst", "std")]
_COSTS = ("bytes_up", "bytes_down", "gradient_evaluations", "seconds", "participants")
_FAILURES_TO_DIVERGE = 5


class Series(NamedTuple):
    """The rounds that recorded a score, and the score's values. Non-finite values are NaN."""

    rounds: NDArray[np.int64]
    values: Array


class History:
    """A run's scores and costs, as arrays over its rounds."""

    def __init__(self, records: Iterable[Mapping[str, Any]], is_private: bool = False) -> None:
        scores: dict[str, dict[int, float]] = {key: {} for key in (*SCORES, *_SPREADS)}
        own: dict[str, dict[int, float]] = defaultdict(dict)
        epsilon = []
        costs = defaultdict(list)
        failures: deque[bool] = deque(maxlen=_FAILURES_TO_DIVERGE)
        self.rounds = 0
        for record in records:
            self.rounds += 1
            for key in scores.keys() & record.keys():
                # A `client_` score with no standard deviation beside it came from a user's
                # callback, so its meaning is unknown.
                if not key.startswith("client_") or "client_loss_std" in record:
                    scores[key][self.rounds] = record[key]
            for key, value in record.items():
                is_own = key.startswith(("test_", "validation_")) and key not in scores
                if is_own and type(value) in (int, float):
                    own[key][self.rounds] = value
            epsilon += [float(record["epsilon"])] if is_private else []
            for key in _COSTS:
                costs[key].append(float(record.get(key, 0)))
            costs["dropped"].append(len(record.get("dropped", ())))
            failures.append("dropped" in record and not record.get("participants"))
        self.scores = {key: _series(values) for key, values in (scores | own).items()}
        self.metrics = list(own)
        """The keys of the user's own scores."""
        self.epsilon: Array = np.array(epsilon)
        self.costs: dict[str, Array] = {key: np.array(values) for key, values in costs.items()}
        """Each round's bytes, gradient evaluations, seconds and counts of clients, by name."""
        last_losses = [self.scores[key].values[-1:] for key in ("test_loss", "validation_loss")]
        self.ends_badly = bool(np.isnan(np.concatenate(last_losses)).any()) or all(failures)
        """Whether the last rounds had no finite update, or the last evaluation no finite loss."""


def _series(by_round: dict[int, float]) -> Series:
    values = np.array(list(by_round.values()), dtype=np.float64)
    return Series(np.array(list(by_round), np.int64), np.where(np.isinf(values), np.nan, values))
