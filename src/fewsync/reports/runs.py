"""Reads what a report needs from one run folder: its settings, its history and its clients."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewsync.runs.comparison import label_in_comparison
from fewsync.runs.descriptions import Outcome, read_header, read_outcome, read_toml
from fewsync.runs.discovery import Place, place_of
from fewsync.runs.files import CONFIG, blamed_on
from fewsync.runs.history import read_history
from fewsync.runs.private import whole

Array: TypeAlias = NDArray[np.float64]

SCORES = (
    *("client_accuracy", "client_loss", "test_accuracy", "test_loss"),
    *("validation_accuracy", "validation_loss", "train_loss"),
)
SPREADS = [f"client_{noun}_{kind}" for noun in ("accuracy", "loss") for kind in ("worst", "std")]
_COSTS = ("bytes_up", "bytes_down", "gradient_evaluations", "seconds", "participants")
_BOOKKEEPING = {
    *_COSTS,
    "round",
    "epsilon",
    "clip",
    "virtual_time",
    "staleness",
    "client_untrained",
}
_FAILURES_TO_DIVERGE = 5

_REFERENCES = ("Pooled", "Alone")
"""The algorithms that train without federation, to show what federation gains and loses."""
# A reference regroups the data, so these follow from each seed's clients, and do not define it.
_REGROUPED = ("clients", "clients_per_round", "local_epochs", "local_steps")

# These do not define a method. They change a result by rounding at most, or they tell the runs of
# one method apart.
_NOT_SETTINGS = {
    *("engine", "workers", "memory_budget", "device", "out", "checkpoint_every", "diagnostics"),
    *("tensorboard", "format_version", "hyperparameters", "label", "seed", "data_version"),
    *("the data", "the model's frozen weights", "the clients' test data"),
}


class Series(NamedTuple):
    """The rounds that recorded a score, and the score's values. Non-finite values are NaN."""

    rounds: NDArray[np.int64]
    values: Array


class History:
    """A run's scores and costs, as arrays over its rounds."""

    def __init__(self, records: Iterable[Mapping[str, Any]], is_private: bool = False) -> None:
        scores: dict[str, dict[int, float]] = {key: {} for key in (*SCORES, *SPREADS)}
        own: dict[str, dict[int, float]] = defaultdict(dict)
        epsilon, clock = [], []
        costs = defaultdict(list)
        failures: deque[bool] = deque(maxlen=_FAILURES_TO_DIVERGE)
        self.rounds, self.is_asynchronous = 0, False
        for record in records:
            self.rounds += 1
            for key in scores.keys() & record.keys():
                # A `client_` score with no standard deviation beside it came from a user's
                # callback, so its meaning is unknown.
                if not key.startswith("client_") or "client_loss_std" in record:
                    scores[key][self.rounds] = record[key]
            for key, value in record.items():
                if key not in scores and key not in _BOOKKEEPING and type(value) in (int, float):
                    own[key][self.rounds] = value
            clock += [float(record["virtual_time"])] if "virtual_time" in record else []
            self.is_asynchronous |= "staleness" in record
            epsilon += [float(record["epsilon"])] if is_private else []
            for key in _COSTS:
                costs[key].append(float(record.get(key, 0)))
            costs["dropped"].append(len(record.get("dropped", ())))
            failures.append("dropped" in record and not record.get("participants"))
        self.scores = {key: _series(values) for key, values in (scores | own).items()}
        self.metrics = [key for key in own if key.startswith(("test_", "validation_"))]
        """The keys of the user's own scores."""
        self.further = list(own)
        """The keys of those scores, of the diagnostics and of the numbers that callbacks added."""
        self.durations = np.diff(clock, prepend=0) if len(clock) == self.rounds else None
        """The virtual time that each round took, or None if the run has no virtual clock."""
        self.epsilon: Array = np.array(epsilon)
        self.costs: dict[str, Array] = {key: np.array(values) for key, values in costs.items()}
        """Each round's bytes, gradient evaluations, seconds and counts of clients, by name."""
        last_losses = [self.scores[key].values[-1:] for key in ("test_loss", "validation_loss")]
        self.ends_badly = bool(np.isnan(np.concatenate(last_losses)).any()) or all(failures)
        """Whether the last rounds had no finite update, or the last evaluation no finite loss."""

    def series(self, key: str) -> Series:
        """Returns the series of the score `key`, which is empty if no round recorded the score."""
        return self.scores.get(key) or _series({})


def _series(by_round: dict[int, float]) -> Series:
    values = np.array(list(by_round.values()), dtype=np.float64)
    return Series(np.array(list(by_round), np.int64), np.where(np.isinf(values), np.nan, values))


class Status(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped early"
    UNFINISHED = "unfinished"
    DIVERGED = "diverged"


class ClientColumns:
    """The clients of a run that has ended, as columns."""

    def __init__(self, outcome: Outcome) -> None:
        clients = outcome.clients
        self.names = [client.name for client in clients]
        self.examples = np.array([client.examples for client in clients], np.int64)
        self.class_names = outcome.class_names
        self.measured_on = outcome.client_measure
        self.scores: dict[str, Array] = {
            key: np.array([getattr(client, key) for client in clients], np.float64)
            for key in ("accuracy", "loss")
        }
        self._mixes = [client.classes for client in clients]
        for mix in self._mixes:
            if isinstance(mix, dict) and max(mix, default=0) >= len(self.class_names):
                raise ValueError("a client holds a class that has no name.")
        if len({len(mix) for mix in self._mixes if isinstance(mix, list) and mix}) > 1:
            raise ValueError("its clients differ in their number of classes.")

    @property
    def classes(self) -> NDArray[np.float32] | None:
        """The clients' class counts, ``[clients, classes]``, or None if none were recorded.

        The array may be large, so it is built only when it is drawn.
        """
        if self._mixes and all(isinstance(mix, list) and mix for mix in self._mixes):
            return np.array(self._mixes, np.float32)
        sparse = [mix for mix in self._mixes if isinstance(mix, dict)]
        if not sparse or len(sparse) < len(self._mixes):
            return None
        counts = np.zeros((len(sparse), len(self.class_names)), np.float32)
        for row, mix in zip(counts, sparse, strict=True):
            row[list(mix)] = list(mix.values())
        return counts


@dataclass(frozen=True, eq=False)
class StoredRun:
    """A run's settings, history and outcome, as a report sees them."""

    folder: Path
    label: str
    seed: int
    settings: dict[str, Any]
    config: dict[str, Any]
    """The run's configuration, which is empty for a run made from Python."""
    identity: dict[str, Any]
    planned: int | None
    history: History
    diverged: bool
    clients: ClientColumns
    noise_multiplier: float | None = None
    privacy_unit: str | None = None
    not_private: str | None = None
    """The reason why the run's ε is no guarantee, if there is one."""
    caution: str | None = None
    is_partial: bool = False
    """Whether this is a private run that was read from its shareable files alone."""
    place: Place | None = None
    """Where the run stands in a comparison's plan, if it is one of the plan's final runs."""

    @property
    def is_reference(self) -> bool:
        return self.identity.get("algorithm") in _REFERENCES

    @cached_property
    def status(self) -> Status:
        if self.diverged:
            return Status.DIVERGED
        if self.history.rounds == self.planned:
            return Status.FINISHED
        since_best = self.history.scores["validation_loss"].rounds > self.best_round
        if self.settings.get("patience") and since_best.sum() >= self.settings["patience"]:
            return Status.STOPPED
        return Status.UNFINISHED if self.history.rounds < (self.planned or 0) else Status.FINISHED

    @property
    def complete(self) -> bool:
        return self.status in (Status.FINISHED, Status.STOPPED)

    @cached_property
    def best_round(self) -> int:
        """The round whose model the run keeps: the last one, or the best under early stopping."""
        rounds, losses = self.history.scores["validation_loss"]
        if self.settings.get("patience") and np.isfinite(losses).any():
            return int(rounds[np.nanargmin(losses)])
        return self.history.rounds

    def last_kept(self, key: str) -> float | None:
        """Returns the last value of the score `key` up to `best_round`, or None if it has none."""
        rounds, values = self.history.series(key)
        values = values[rounds <= self.best_round]
        return float(values[-1]) if len(values) else None


def without_seed(folder: Path, seed: int) -> Path:
    """Removes the seed from a run's folder: `adam-3` and `adam/seed-3` both give `adam`."""
    name = re.sub(rf"(?i)((^|[-_ ])s?|[-_ ]?seed[-_= ]?)0*{seed}$", "", folder.name)
    return folder.parent / name


def _flat(identity: dict[str, Any]) -> dict[str, Any]:
    """Removes the prefix `algorithm.` from each setting, unless the shorter name is taken."""
    taken = identity.keys() | _NOT_SETTINGS
    return {
        name if (short := name.removeprefix("algorithm.")) in taken else short: value
        for name, value in identity.items()
    }


def read_run(folder: Path, reads_private: bool = True) -> StoredRun:
    """Reads a run folder. Without `reads_private`, a private run gives only what it may share."""
    files = whole(folder) if reads_private else folder
    header, outcome = read_header(files), read_outcome(files)
    config = read_toml(files / CONFIG) if (files / CONFIG).is_file() else {}
    with blamed_on(folder):
        history = History(read_history(files), "privacy" in header.identity)
        given = config | config.get("hyperparameters", {}) or _flat(header.identity)
        settings = {
            name: value
            for name, value in given.items()
            if name not in _NOT_SETTINGS and value is not None
        }
        if "dataset" in settings:  # For a named data set, `data` is only the location of a copy.
            settings.pop("data", None)
        if header.identity.get("algorithm") in _REFERENCES:
            settings = {name: value for name, value in settings.items() if name not in _REGROUPED}
        seed = int(given.get("seed", 0))
        algorithm = Path(config.get("algorithm", "")).name  # It may be a path, `own.py:Mine`.
        label = config.get("label") or algorithm or label_in_comparison(folder)
        label = label or without_seed(folder, seed).name
        return StoredRun(
            folder=folder,
            label=str(label),
            seed=seed,
            settings=settings,
            config=config,
            identity=header.identity,
            planned=int(config["rounds"]) if "rounds" in config else None,
            history=history,
            diverged=outcome.diverged or history.ends_badly,
            clients=ClientColumns(outcome),
            noise_multiplier=header.noise_multiplier,
            privacy_unit=header.privacy_unit,
            not_private=header.not_private,
            caution=header.caution,
            is_partial="privacy" in header.identity and "the data" not in header.identity,
            place=place_of(folder),
        )
