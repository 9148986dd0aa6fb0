"""A run's history: one line of strict JSON for each round, with null for non-finite numbers."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError
from fewsync.runs.files import HISTORY, blamed_on, check_size

_NUMBERS = (
    *("train_loss", "test_loss", "test_accuracy", "validation_loss", "validation_accuracy"),
    *("bytes_up", "bytes_down", "gradient_evaluations", "seconds", "participants"),
)


def to_line(record: Mapping[str, Any]) -> str:
    return json.dumps(_nulled(record), default=str) + "\n"


def _nulled(value: Any) -> Any:
    if hasattr(value, "tolist"):  # A callback may have added a tensor or an array.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _nulled(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_nulled(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _with_nans(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_nans(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_nans(each) for each in value]
    return math.nan if value is None else value


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """Yields each round's record, skipping a last line that the run is still writing."""
    expected = 1
    with blamed_on(path), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
            except ValueError:
                if not line.strip() or not line.endswith(b"\n"):
                    continue
                record = None
            if not isinstance(record, dict):
                raise ValueError(f"line {number} is not a JSON object.")
            if record["round"] != expected:
                raise ValueError(f"round {record['round']} stands in place of {expected}.")
            expected += 1
            yield _with_nans(record)


def first_rounds(folder: Path, rounds: int) -> list[dict[str, Any]]:
    """Returns the first `rounds` records, which must exist. Later lines are not read."""
    path = folder / HISTORY
    history = list(islice(_records(path), rounds))
    if len(history) < rounds:
        raise InputError(f"{path} is damaged: it has {len(history)} rounds of the run's {rounds}.")
    return history


def read_history(folder: Path, rounds: int | None = None) -> Iterator[dict[str, Any]]:
    """Yields the records so far, or exactly `rounds` of them.

    The main built-in entries are checked to be numbers. A user's metric may be a list, such as one
    value for each class.
    """
    path = folder / HISTORY
    if rounds is None and not path.exists():
        return
    with blamed_on(path):
        check_size(path)
        for record in _records(path) if rounds is None else first_rounds(folder, rounds):
            for name in _NUMBERS:
                if not isinstance(record.get(name, 0), int | float):
                    raise ValueError(f"{name} is no number in round {record['round']}.")
            yield record


def count_rounds(folder: Path) -> int:
    """Returns the number of rounds recorded, for estimates of progress.

    It only counts lines, so damage after the checkpoint does no harm.
    """
    path = folder / HISTORY
    return path.read_bytes().count(b"\n") if path.exists() else 0
