"""A run on disk: its history, its checkpoint, its model and the privacy that it has spent."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn

import fewsync.migration as migration
from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.files import locked, replace_text
from fewsync.core.settings import check_same
from fewsync.core.state import State
from fewsync.core.storage import (
    FrozenWeights,
    load_checkpoint,
    load_weights,
    save_checkpoint,
    save_weights,
    versions,
)
from fewsync.runs.files import (
    CHECKPOINT,
    CLIENT_LEDGER,
    CONFIG,
    ENCODER,
    HEADER,
    HISTORY,
    LEDGER,
    MODEL,
    PRIVATE,
    TENSORBOARD,
    blamed_on,
)
from fewsync.runs.history import first_rounds, to_line
from fewsync.runs.private import private_folder, public_header, public_record

Record: TypeAlias = dict[str, Any]


@dataclass
class RunFolder(os.PathLike[str]):
    """Reads and writes the files of one run. Nothing is written until the run is known to start."""

    path: Path
    is_private: bool = False
    config: str | None = None
    """The text of config.toml, if the command made the run."""
    public_config: str | None = None
    encoder: str | None = None
    """The text of encoder.json, if the command made the run."""
    fingerprints: Mapping[str, int] = field(default_factory=dict)
    """The fingerprints of things that the run depends on, but that `simulate` is not given."""
    has_public_test: bool = False
    """Whether the test set is published data, which holds nothing of any client."""
    not_private: str | None = None
    """Why the run's ε is no guarantee, if the caller knows a reason."""
    noise_rounds: int = 0
    """In a comparison's trial, the rounds of a final run, for which DP-SGD's noise is set."""
    is_in_comparison: bool = False
    """Whether the run belongs to a comparison, which has already checked the user's code.

    The run cannot repeat that check, since other runs may have changed state that the code holds.
    """
    omits_frozen: bool = False
    """Whether the saved model leaves out the frozen weights that building the model gives again."""

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def _inner(self) -> Path:
        """The folder for the complete files, which is `private/` for a private run."""
        return self.path / PRIVATE if self.is_private else self.path

    @property
    def tensorboard(self) -> Path:
        return self._inner / TENSORBOARD

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Locks the folder. Refuses one that holds a run, unless that run is being resumed."""
        with locked(self.path):
            begun = any((self.path / name).exists() for name in (HISTORY, MODEL))
            begun |= (self.path / LEDGER).exists() and (self.path / LEDGER).stat().st_size > 0
            has_config = self.config is not None and (self.path / CONFIG).exists()
            checkpoint = checkpoint_of(self.path)
            if not resume and (begun or has_config or checkpoint.exists()):
                raise InputError(
                    f"{self.path} already holds a run. Resume it, or use another folder."
                )
            if begun and not checkpoint.exists():
                name = (self._inner / CHECKPOINT).relative_to(self.path)
                raise InputError(f"{self.path} holds a run, but not its {name}.")
            yield

    def read(
        self, identity: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> tuple[State, dict[str, Any], list[Record]] | None:
        """Returns the checkpoint's tensors and fields, and the history up to that checkpoint.

        Later rounds are left out, since they will be run again. Returns None if there is no
        checkpoint, and raises `InputError` if the stored run does not have this `identity`. A run
        that was stored before a setting existed had that setting's value in `defaults`.
        """
        if not (path := checkpoint_of(self.path)).exists():
            return None
        tensors, fields = load_checkpoint(path)
        fields = migration.checkpoint_fields(fields, identity, self.path)
        check_same({**defaults, **fields["identity"]}, identity, self.path)
        done = fields["state"]["round"]
        history = first_rounds(path.parent, done) if done else []
        return tensors, fields, history

    def describe(self, header: Mapping[str, Any]) -> None:
        """Writes the config, the encoder, and a readable copy of the checkpoint's `header`."""
        header = versions() | dict(header)
        if self.is_private:
            private_folder(self.path)
        texts = {self._inner / CONFIG: self.config, self.path / ENCODER: self.encoder}
        texts[self._inner / HEADER] = json.dumps(header, indent=2) + "\n"
        if self.is_private:
            texts[self.path / CONFIG] = self.public_config
            texts[self.path / HEADER] = json.dumps(public_header(header), indent=2) + "\n"
        for path, text in texts.items():
            if text is not None:
                replace_text(path, text)

    def _histories(self, records: Sequence[Record]) -> Iterator[tuple[Path, str]]:
        yield self._inner / HISTORY, "".join(map(to_line, records))
        if self.is_private:
            shared = (public_record(record, self.has_public_test) for record in records)
            yield self.path / HISTORY, "".join(map(to_line, shared))

    def write_history(self, history: Sequence[Record]) -> None:
        for path, text in self._histories(history):
            replace_text(path, text)

    def append(self, record: Record) -> None:
        for path, text in self._histories([record]):
            _append(path, text)

    def charge(self, number: int) -> None:
        """Records on disk that round `number` has drawn its noise, before anyone sees the round."""
        _append(self.path / LEDGER, f"{number}\n", syncs=True)

    def read_ledger(self, repeated: int) -> list[int]:
        """Returns the rounds that have drawn privacy noise, in order.

        A round that was run again after a crash appears again. `repeated` is the number of such
        extra entries that the checkpoint knows of, so a ledger that is too short can be detected.
        """
        path, histories = self.path / LEDGER, (self.path / HISTORY, self._inner / HISTORY)
        shown = max((h.read_bytes().count(b"\n") for h in histories if h.exists()), default=0)
        with blamed_on(path):
            # A line that was cut short is of a round that nobody saw.
            rounds = list(map(int, path.read_text().split("\n")[:-1])) if path.exists() else None
        if rounds is None or len(rounds) < repeated + shown:
            raise _cut_short(path)
        return rounds

    def write_ledger(self, rounds: Sequence[int]) -> None:
        replace_text(self.path / LEDGER, "".join(f"{number}\n" for number in rounds))

    def charge_clients(self, entry: Record) -> None:
        """Records on disk what a round's clients have spent on DP-SGD, before the server steps."""
        _append(self._inner / CLIENT_LEDGER, json.dumps(entry) + "\n", syncs=True)

    def read_client_ledger(self, least: int) -> list[Record]:
        """Returns the entries of `charge_clients`, of which there must be at `least` this many."""
        path = self._inner / CLIENT_LEDGER
        with blamed_on(path):
            *lines, torn = (path.read_text() if path.exists() else "").split("\n")
            entries = list(map(json.loads, lines))
        if len(entries) < least:
            raise _cut_short(path)
        if torn:  # The server never saw that round, and the next entry needs a line of its own.
            replace_text(path, "".join(f"{line}\n" for line in lines))
        return entries

    def write_checkpoint(self, tensors: State, fields: Mapping[str, Any]) -> None:
        if (history := self._inner / HISTORY).exists():
            _append(history, "", syncs=True)  # The history must never lag the checkpoint.
        save_checkpoint(self._inner / CHECKPOINT, tensors, fields)

    def write_model(self, model: nn.Module, frozen: FrozenWeights | None = None) -> None:
        """Saves the model's weights, except those that are still as in `frozen`."""
        save_weights(model, self.path / MODEL, frozen)

    def load_model(self, model: nn.Module) -> None:
        """Loads the run's trained weights into `model`."""
        load_weights(model, self.path / MODEL)


def checkpoint_of(run: Path) -> Path:
    """Returns the path of a run's checkpoint, whether or not the run is private."""
    private = run / PRIVATE / CHECKPOINT
    return private if os.access(private, os.F_OK) else run / CHECKPOINT


def _cut_short(ledger: Path) -> InputError:
    return InputError(
        f"{ledger} is missing or cut short, so the ε that the run has spent is unknown. "
        "Restore that file. The run's model can still be used, but not trained further."
    )


def _append(path: Path, text: str, syncs: bool = False) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
            if syncs:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise FewsyncError(f"Cannot write {path}: {error}") from error
