"""A run on disk: its history, its checkpoint and its model."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.files import locked, replace_text
from fewsync.core.state import State
from fewsync.core.storage import load_checkpoint, save_checkpoint, save_tensors, versions

Record: TypeAlias = dict[str, Any]


def _line(record: Record) -> str:
    """Strict JSON, which has no NaN or infinity."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    # A callback may have added a tensor or an array.
    return (
        json.dumps(finite, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)) + "\n"
    )


def _record(line: str) -> Record:
    return {name: math.nan if value is None else value for name, value in json.loads(line).items()}


class RunFolder(os.PathLike[str]):
    """`attachments` are further text files, written once the run is known to be able to start."""

    def __init__(self, path: str | os.PathLike[str], attachments: Mapping[str, str] = {}) -> None:
        self.path = Path(path).expanduser()
        self._attachments = attachments
        self._checkpoint = self.path / "checkpoint.safetensors"
        self._metrics = self.path / "metrics.jsonl"
        self._model = self.path / "model.safetensors"

    def __fspath__(self) -> str:
        return str(self.path)

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        with locked(self.path):
            ours = (self._checkpoint, self._metrics, self._model)
            if not resume and any(
                path.exists() for path in (*ours, *(self.path / name for name in self._attachments))
            ):
                raise InputError(
                    f"{self.path} already holds a run. Resume it, or use another folder."
                )
            if not self._checkpoint.exists() and (self._metrics.exists() or self._model.exists()):
                raise InputError(f"{self.path} holds a run, but not its {self._checkpoint.name}.")
            yield

    def read(self) -> tuple[State, dict[str, Any], list[Record]] | None:
        """The checkpoint, and the history up to it. Later rounds will be run again."""
        if not self._checkpoint.exists():
            return None
        tensors, fields = load_checkpoint(self._checkpoint)
        rounds, history = fields["state"]["round"], []
        try:
            if rounds:
                with self._metrics.open(encoding="utf-8") as file:
                    history = [_record(line) for line in islice(file, rounds)]
        except (OSError, ValueError) as error:
            raise InputError(f"{self._metrics} is damaged: {error}") from error
        if len(history) < rounds:
            raise InputError(f"{self._metrics} has {len(history)} rounds of the run's {rounds}.")
        return tensors, fields, history

    def describe(self, header: Mapping[str, Any]) -> None:
        """Write the attachments, and for people to read, what the checkpoint says of the run."""
        description = json.dumps(versions() | dict(header), indent=2) + "\n"
        for name, text in {**self._attachments, "run.json": description}.items():
            replace_text(self.path / name, text)

    def write_history(self, history: Sequence[Record]) -> None:
        replace_text(self._metrics, "".join(map(_line, history)))

    def append(self, record: Record) -> None:
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(_line(record))
        except OSError as error:
            raise FewsyncError(f"Cannot write {self._metrics}: {error}") from error

    def write_checkpoint(self, tensors: State, fields: Mapping[str, Any]) -> None:
        if self._metrics.exists():  # The history on disk must never be behind the checkpoint.
            with self._metrics.open("a") as file:
                os.fsync(file.fileno())
        save_checkpoint(self._checkpoint, tensors, fields)

    def write_model(self, model: nn.Module) -> None:
        save_tensors(self._model, model.state_dict(), {"format": "pt"})
