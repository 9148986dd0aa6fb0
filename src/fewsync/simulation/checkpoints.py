"""Keeps a run's folder up to date, and resumes from it if it holds the same run."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from fewsync.core.errors import InputError
from fewsync.core.state import State
from fewsync.core.storage import FrozenWeights, checksum
from fewsync.core.transport import Transport
from fewsync.rounds.privacy import NOT_PRIVATE
from fewsync.runs.files import MODEL
from fewsync.runs.folder import Record, RunFolder
from fewsync.simulation.data import RunData
from fewsync.simulation.fingerprint import (
    CALLBACKS,
    Fingerprints,
    check_unchanged,
    code_that_changes,
    fingerprint,
    fingerprints,
    with_latest,
)
from fewsync.simulation.loads import check_loads, pack_loads, unpack_loads
from fewsync.simulation.model import KEEP_IN_THE_MODEL, RunModel, Unsaveable
from fewsync.simulation.options import Arguments, Options
from fewsync.simulation.state import RunState, Weights, pack, unpack

_CHECKPOINT_SECONDS = 30
_CHANGING = "the code of callbacks that look as if they change something"
_DATA = "the clients' data"
SEEDED_NOISE = "its noise comes from its seed, so anyone can subtract it"


class UserCode:
    """Fingerprints the user's model, algorithm and functions, and the Python values they read."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments, self.callbacks = arguments, list(arguments.callbacks)
        self.model = arguments.model
        self.at_start = {} if arguments.checkpoint is None else self.now()
        self.scratch: set[str] = set()
        """The names of the fingerprints that the first forward pass changes, but a second does not.

        A hook that stores activations has this effect.
        """

    def now(self) -> dict[str, int]:
        given, model = self._arguments, self._arguments.model
        things = {"the model": model, "the algorithm": given.algorithm} | given.code()
        found = fingerprints(things, model)
        for name, metric in (given.metrics or {}).items():  # Apart, since metrics may be added.
            found |= fingerprints({f"the metric {name}": metric}, model)
        # A layer in eval mode trains in eval mode, unless the whole model is in eval mode.
        frozen = [name for name, part in model.named_modules() if model.training > part.training]
        return found | fingerprints({"the set of layers in eval mode": frozen})

    @contextmanager
    def noting_scratch(self) -> Iterator[None]:
        """Fills in `scratch`. The model must run once before this block, and again in it."""
        before = self.now() if self.at_start else {}
        yield
        after = self.now() if self.at_start else {}
        self.scratch = {n for n, value in after.items() if self.at_start[n] != value == before[n]}


@dataclass
class Start:
    """Where a run starts. A resumed run also keeps its engine, its cores and its noise."""

    state: RunState
    history: list[Record] = field(default_factory=list)
    engine: str | None = None
    cores: int | None = None
    noise_multiplier: float | None = None
    ledger: list[int] = field(default_factory=list)
    """The private rounds that have drawn noise, in order."""

    @property
    def repeated(self) -> int:
        """The number of private rounds that crashes undid, whose noise ε still counts."""
        return max(0, len(self.ledger) - self.state.round)


class Checkpoints:
    """The files in one run's folder. Only rank 0 reads and writes them."""

    def __init__(
        self,
        folder: RunFolder,
        settings: dict[str, Any],
        options: Options,
        code: UserCode,
        data: RunData,
        model: RunModel,
        cluster: Transport,
    ) -> None:
        assert data.loads is not None
        self.folder, self._settings, self._options, self._code = folder, settings, options, code
        self._data, self._loads, self._model, self._cluster = data, data.loads, model, cluster
        self._callbacks, self._repeated = code.callbacks, 0
        self._keeps_ledger = options.privacy is not None and not options.privacy.repeatable
        self._header: dict[str, Any] = {}
        """The description of the run that goes into run.json and into each checkpoint."""
        self._fingerprints: Fingerprints = {}
        self._callbacks_at_start: list[int] = []
        self._acting: dict[int, str] = {}
        """Maps the position of each callback that has changed something to its fingerprint's name.
        """
        self._drifted: list[str] = []
        """The fingerprints that changed in the stored run, and now have their first values."""
        self._read_at: int | None = None
        self._frozen = FrozenWeights.of(code.model, options.seed) if folder.omits_frozen else None
        self._saved_at = time.monotonic()

    def open(self, stack: ExitStack, new: Start, resume: bool) -> Start:
        """Locks the folder, and returns where its run stopped, or `new` if it has no checkpoint."""

        def read() -> Any:
            stack.enter_context(self.folder.claimed(resume))
            if (saved := self._read(new.state)) and self._keeps_ledger:
                saved[1]["ledger"] = self.folder.read_ledger(saved[1]["repeated"])
            return saved

        if not (saved := self._cluster.from_leader(read)):
            return new
        (tensors, fields, history), server, rounds = saved, new.state.server, self._options.rounds
        placed = {name: tensor.to(server.x.device) for name, tensor in tensors.items()}
        state = unpack(placed, fields["state"], server)
        if state.round > rounds:
            raise InputError(f"The run is at round {state.round}, so rounds cannot be {rounds}.")
        try:
            self._model.restore(*state.changes or ({}, {}))
        except Unsaveable as what:
            raise InputError(
                f"A callback changed {what}, which a checkpoint cannot hold, so this run cannot be "
                f"resumed. {KEEP_IN_THE_MODEL}"
            ) from None
        memories = {c: memory for c, memory in state.memories.items() if self._cluster.owns(c)}
        state, multiplier = replace(state, memories=memories), fields.get("noise_multiplier")
        kept = fields["engine"], fields["cores"], multiplier, fields.get("ledger", [])
        return Start(state, history, *kept)

    def begin(self, start: Start, engine: str, cores: int, multiplier: float | None) -> None:
        """Writes the run's description to its folder. Call this once the setup has succeeded."""
        self._cluster.from_leader(self._check_restored)
        self._header |= {"engine": engine, "cores": cores}
        self._repeated = start.repeated
        if (privacy := self._options.privacy) is not None:
            self._header["noise_multiplier"] = multiplier
            if privacy.repeatable or self.folder.not_private:
                why = SEEDED_NOISE if privacy.repeatable else self.folder.not_private
                self._header |= {"privacy": NOT_PRIVATE, "not_private": why}
        if self._cluster.leads:
            self.folder.describe(self._header)
            if self._keeps_ledger:
                self.folder.write_ledger(start.ledger)
            if not (start.state.round or start.ledger):
                self._write(start.state)

    def charge(self, number: int) -> None:
        """Records that a private run has drawn the noise of round `number`."""
        if self._keeps_ledger:
            self.folder.charge(number)

    def rewrite(self, history: list[Record]) -> None:
        """Replaces the stored history, and brings the run's description up to date."""
        if self._cluster.leads:
            self.folder.describe(self._header)
            self.folder.write_history(history)

    def distrust(self, reason: str) -> None:
        """Marks the run so that it is neither resumed nor used, because of `reason`."""
        self._header["mismatch"] = reason

    def _read(self, initial: RunState) -> tuple[State, dict[str, Any], list[Record]] | None:
        """Returns the stored tensors, fields and history, or None if there is no checkpoint.

        Raises `InputError` if the checkpoint belongs to a different run.
        """
        folder = self.folder
        frozen = (p for p in self._model.template.model.parameters() if not p.requires_grad)
        weights = {"the model's frozen weights": checksum(frozen)}
        self._header["identity"] = self._settings | weights | self._data.identity()
        now = self._code.at_start | {_DATA: 0} | dict(folder.fingerprints)
        now |= self._buffer_checksums(initial)
        self._fingerprints = {name: [value] for name, value in now.items()}
        self._callbacks_at_start = list(map(fingerprint, self._callbacks))
        self._fingerprints[_CHANGING] = code_that_changes(self._callbacks)
        defaults = Options().identity() | {"privacy.unit": self._options.privacy and "client"}
        if (saved := folder.read(self._header["identity"], defaults)) is None:
            return None
        tensors, fields, _ = saved
        stored = fields["fingerprints"]
        if "mismatch" in fields:
            raise InputError(f"{folder.path} cannot be resumed. {fields['mismatch']}")
        if not folder.is_in_comparison:
            check_unchanged(stored, now, folder.path)
        now |= self._match_callbacks(stored)
        check_loads(loads := list(unpack_loads(tensors)), self._data.open_set, folder.path)
        self._loads.restore(loads)
        self._fingerprints |= stored
        self._read_at = fields["state"]["round"]
        self._drifted = [n for n in now if n in stored and stored[n][-1] != now[n] == stored[n][0]]
        return saved

    def _match_callbacks(self, stored: Fingerprints) -> dict[str, int]:
        """Finds the callbacks that changed the stored run, and refuses a new one that would."""
        place, at_start = self.folder.path, self._callbacks_at_start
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

    def _check_restored(self) -> None:
        """Refuses to continue if the user's objects have lost state that no checkpoint holds."""
        if self._drifted and self._read_at != self._options.rounds:
            now, is_outside = self._fingerprints_now(), self._model.has_changed_outside
            for name in self._drifted:
                is_harmless = name.startswith("the metric") or name in self._code.scratch
                if now[name] != self._fingerprints[name][-1] and (is_outside or not is_harmless):
                    raise InputError(
                        f"Cannot resume {self.folder.path}: a value that {name} holds or reads "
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
        return self._code.now() | acting | {_DATA: int(self._data.has_changed_in_place())}

    def _buffer_checksums(self, state: RunState) -> dict[str, int]:
        buffers = dict(self._model.template.model.named_buffers()) | state.server.buffers
        return {f"the buffer {name}": checksum([value]) for name, value in buffers.items()}

    def is_due(self, number: int) -> bool:
        """Returns whether to save a checkpoint after round `number`."""
        if (every := self._options.checkpoint_every) is None:
            return time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS
        return number % every == 0

    def save(
        self, state: RunState, weights: Weights, engine: str, multiplier: float | None = None
    ) -> None:
        """Writes the checkpoint, and `weights` as the model. Every rank must call this.

        Under DP-SGD, the largest noise `multiplier` may grow as lazy clients are read.
        """
        loads, cluster, model = self._loads, self._cluster, self._model
        memories = cluster.gather_dicts(state.memories, receivers=[0])
        if cluster.size > 1:
            sent = {} if cluster.leads else {cluster.rank: pack_loads(loads.noted)}
            for theirs in cluster.gather_dicts(sent, receivers=[0]).values():
                loads.restore(unpack_loads(theirs))
            loads.noted = loads.noted if cluster.leads else []
        if cluster.leads:
            self._update_fingerprints(state)
            self._header["engine"] = engine
            if multiplier and multiplier != self._header["noise_multiplier"]:
                self._header["noise_multiplier"] = multiplier
                self.folder.describe(self._header)
            self._write(replace(state, memories=memories))
            if "mismatch" in self._header:
                (self.folder.path / MODEL).unlink(missing_ok=True)
            elif model.is_whole:
                self.folder.write_model(model.at(weights), self._frozen)
        self._saved_at = time.monotonic()

    def _update_fingerprints(self, state: RunState) -> None:
        if state.round != self._read_at:
            self._fingerprints = with_latest(self._fingerprints, self._fingerprints_now())
        # A buffer that training changes is state, and the checkpoint replaces its first value.
        for name, value in self._buffer_checksums(state).items():
            if value not in self._fingerprints.get(name, [value]):
                del self._fingerprints[name]

    def _write(self, state: RunState) -> None:
        tensors, fields = pack(state)
        more = {"state": fields, "fingerprints": self._fingerprints, "repeated": self._repeated}
        self.folder.write_checkpoint(tensors | pack_loads(self._loads.noted), self._header | more)
