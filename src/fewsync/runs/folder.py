"""A run on disk: its history, its checkpoint and its model."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.files import locked, replace_text
from fewsync.core.state import State, is_dense
from fewsync.core.storage import (
    load_checkpoint,
    load_weights,
    save_checkpoint,
    save_tensors,
    versions,
)
from fewsync.runs.files import CHECKPOINT, CONFIG, ENCODER, HEADER, HISTORY, MODEL, TENSORBOARD
from fewsync.runs.history import first_rounds, to_line

Record: TypeAlias = dict[str, Any]


class RunFolder(os.PathLike[str]):
    """`config` is TOML and `encoder` JSON. They are written once the run is known to start."""

    def __init__(
        self, path: str | os.PathLike[str], config: str | None = None, encoder: str | None = None
    ) -> None:
        self.path = Path(path).expanduser()
        self.tensorboard = self.path / TENSORBOARD
        self._config = config
        self._encoder = encoder
        self._checkpoint = self.path / CHECKPOINT
        self._metrics = self.path / HISTORY
        self._model = self.path / MODEL

    def __fspath__(self) -> str:
        return str(self.path)

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        with locked(self.path):
            ours = [self._checkpoint, self._metrics, self._model]
            if self._config is not None:
                ours.append(self.path / CONFIG)
            if not resume and any(path.exists() for path in ours):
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
        return tensors, fields, first_rounds(self.path, fields["state"]["round"])

    def describe(self, header: Mapping[str, Any]) -> None:
        """Write the config, and for people to read, what the checkpoint says of the run."""
        if self._config is not None:
            replace_text(self.path / CONFIG, self._config)
        if self._encoder is not None:
            replace_text(self.path / ENCODER, self._encoder)
        replace_text(self.path / HEADER, json.dumps(versions() | dict(header), indent=2) + "\n")

    def write_history(self, history: Sequence[Record]) -> None:
        replace_text(self._metrics, "".join(map(to_line, history)))

    def append(self, record: Record) -> None:
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(to_line(record))
        except OSError as error:
            raise FewsyncError(f"Cannot write {self._metrics}: {error}") from error

    def write_checkpoint(self, tensors: State, fields: Mapping[str, Any]) -> None:
        if self._metrics.exists():  # The history on disk must never be behind the checkpoint.
            with self._metrics.open("a") as file:
                os.fsync(file.fileno())
        save_checkpoint(self._checkpoint, tensors, fields)

    def write_model(self, model: nn.Module) -> None:
        dense = {n: t for n, t in model.state_dict().items() if is_dense(t)}
        save_tensors(self._model, dense, {"format": "pt"})

    def load_model(self, model: nn.Module) -> None:
        """Give `model` the run's trained weights."""
        load_weights(model, self._model)
