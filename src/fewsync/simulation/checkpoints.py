"""Writes a simulation's checkpoints, and reads one back if it belongs to the same run."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fewsync.core.errors import InputError
from fewsync.core.state import State
from fewsync.core.storage import checksum
from fewsync.runs.files import MODEL
from fewsync.runs.folder import Record, RunFolder
from fewsync.simulation.fingerprint import (
    CALLBACKS,
    Fingerprints,
    check_unchanged,
    code_that_changes,
    fingerprint,
    with_latest,
)
from fewsync.simulation.loads import check_loads, pack_loads, unpack_loads
from fewsync.simulation.result import Callback
from fewsync.simulation.setup import Setup
from fewsync.simulation.state import RunState, Weights, pack

_CHECKPOINT_SECONDS = 30
_CHANGING = "the code of callbacks that look as if they change something"


class Checkpoints:
    """The checkpoints in one folder. Only rank 0 reads and writes them.

    Args:
        header: The description of the run that goes into each checkpoint. The caller keeps it up to
            date.
    """

    def __init__(
        self, folder: RunFolder, setup: Setup, callbacks: Sequence[Callback], header: dict[str, Any]
    ) -> None:
        assert setup.loads is not None
        self._folder, self._setup, self._loads = folder, setup, setup.loads
        self._callbacks, self._header = list(callbacks), header
        self._fingerprints: Fingerprints = {}
        self._callbacks_at_start: list[int] = []
        self._acting: dict[int, str] = {}
        """Maps the position of each callback that has changed something to its fingerprint's name.
        """
        self._drifted: list[str] = []
        """The fingerprints that changed in the stored run, and now have their first values."""
        self._read_at: int | None = None
        self._saved_at = time.monotonic()

    def read(self, initial: RunState) -> tuple[State, dict[str, Any], list[Record]] | None:
        """Returns the stored tensors, fields and history, or None if there is no checkpoint.

        Raises `InputError` if the checkpoint belongs to a different run.
        """
        folder, setup = self._folder, self._setup
        self._header["identity"] = setup.identity()
        now = setup.fingerprints | dict(folder.fingerprints) | self._buffer_checksums(initial)
        self._fingerprints = {name: [value] for name, value in now.items()}
        self._callbacks_at_start = list(map(fingerprint, self._callbacks))
        self._fingerprints[_CHANGING] = code_that_changes(self._callbacks)
        if (saved := folder.read(self._header["identity"])) is None:
            return None
        tensors, fields, _ = saved
        stored = fields["fingerprints"]
        if "mismatch" in fields:
            raise InputError(f"{folder.path} cannot be resumed. {fields['mismatch']}")
        if not folder.is_in_comparison:
            check_unchanged(stored, now, folder.path)
        now |= self._match_callbacks(stored)
        check_loads(loads := list(unpack_loads(tensors)), setup.open_set, folder.path)
        self._loads.restore(loads)
        self._fingerprints |= stored
        self._read_at = fields["state"]["round"]
        self._drifted = [n for n in now if n in stored and stored[n][-1] != now[n] == stored[n][0]]
        return saved

    def _match_callbacks(self, stored: Fingerprints) -> dict[str, int]:
        """Finds the callbacks that changed the stored run, and refuses a new one that would."""
        place, at_start = self._folder.path, self._callbacks_at_start
        for name in (name for name in stored if name.startswith(CALLBACKS)):
            same = [n for n, value in enumerate(at_start) if value in stored[name]]
            if not same:
                raise InputError(
                    f"Cannot resume {place}: {name} has changed this run's model, and has since "
                    "been edited or left out. Undo that, or use another folder."
                )
            self._acting[next((n for n in same if n not in self._acting), same[0])] = name
        changing = self._fingerprints[_CHANGING]
        if not set(changing) <= set(stored.get(_CHANGING, changing)):
            raise InputError(
                f"Cannot resume {place}: a new or edited callback changes the model or another "
                "object, and the stored rounds ran without it. Leave it out, or use another folder."
            )
        return {name: at_start[n] for n, name in self._acting.items()}

    def check_restored(self) -> None:
        """Refuses to continue if the user's objects have lost state that no checkpoint holds."""
        setup = self._setup
        if self._drifted and self._read_at != setup.options.rounds:
            now, is_outside = self._fingerprints_now(), setup.model.has_changed_outside
            for name in self._drifted:
                is_harmless = name.startswith("the metric") or name in setup.scratch
                if now[name] != self._fingerprints[name][-1] and (is_outside or not is_harmless):
                    raise InputError(
                        f"Cannot resume {self._folder.path}: a value that {name} holds or reads "
                        "changed while the run trained, as a counter, a momentum or a random "
                        "generator does. A checkpoint cannot hold that value. Compute it from the "
                        "round's number, or let a callback keep it in an attribute of the model, "
                        "and start a new run."
                    )

    def note_acting(self, position: int) -> None:
        """Records that the callback at `position` changed something, so resuming requires it."""
        if position not in self._acting:
            callback = self._callbacks[position]
            name = getattr(callback, "__name__", type(callback).__name__)
            self._acting[position] = key = f"{CALLBACKS} (number {position + 1}, {name})"
            self._fingerprints.setdefault(key, [self._callbacks_at_start[position]])

    def _fingerprints_now(self) -> dict[str, int]:
        acting = {name: fingerprint(self._callbacks[n]) for n, name in self._acting.items()}
        return self._setup.fingerprints_now() | acting

    def _buffer_checksums(self, state: RunState) -> dict[str, int]:
        buffers = dict(self._setup.model.template.model.named_buffers()) | state.server.buffers
        return {f"the buffer {name}": checksum([value]) for name, value in buffers.items()}

    def is_due(self, number: int) -> bool:
        """Returns whether to save a checkpoint after round `number`."""
        if (every := self._setup.options.checkpoint_every) is None:
            return time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS
        return number % every == 0

    def save(self, state: RunState, weights: Weights, repeated: int) -> None:
        """Writes the checkpoint, and `weights` as the model. Every rank must call this."""
        loads, cluster, model = self._loads, self._setup.cluster, self._setup.model
        memories = cluster.gather_dicts(state.memories, receivers=[0])
        if cluster.size > 1:
            sent = {} if cluster.leads else {cluster.rank: pack_loads(loads.noted)}
            for theirs in cluster.gather_dicts(sent, receivers=[0]).values():
                loads.restore(unpack_loads(theirs))
            loads.noted = loads.noted if cluster.leads else []
        if cluster.leads:
            self._update_fingerprints(state)
            self.write(replace(state, memories=memories), repeated)
            if "mismatch" in self._header:
                (self._folder.path / MODEL).unlink(missing_ok=True)
            elif model.is_whole:
                self._folder.write_model(model.at(weights))
        self._saved_at = time.monotonic()

    def _update_fingerprints(self, state: RunState) -> None:
        if state.round != self._read_at:
            self._fingerprints = with_latest(self._fingerprints, self._fingerprints_now())
        # A buffer that training changes is state, and the checkpoint replaces its first value.
        for name, value in self._buffer_checksums(state).items():
            if value not in self._fingerprints.get(name, [value]):
                del self._fingerprints[name]

    def write(self, state: RunState, repeated: int) -> None:
        """Writes the checkpoint alone. `repeated` counts the private rounds that crashes undid."""
        tensors, fields = pack(state)
        self._header["engine"] = self._setup.trainer.engine.name
        more = {"state": fields, "fingerprints": self._fingerprints, "repeated": repeated}
        self._folder.write_checkpoint(tensors | pack_loads(self._loads.noted), self._header | more)
