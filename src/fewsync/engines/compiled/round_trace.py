"""Traces the algorithm's hooks over one client's round: its start, one step, and its upload.

The round is traced again whenever the result could differ, so rates, schedules and settings are
never stale. Usually only the floats have changed. The new trace then has the same `Structure`, and
reuses the same executable.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fewsync.algorithms.interface import Gradient, Rate, Round, Worker
from fewsync.core.state import State, cloned, prefixed, under
from fewsync.engines.compiled.expressions import Argument
from fewsync.engines.compiled.lowering import has_rule
from fewsync.engines.engine import Job
from fewsync.engines.trace import Operation, Recorder, Unsupported, Value, first_line
from fewsync.engines.upload import add_update
from fewsync.rounds.aggregate import Total
from fewsync.rounds.client import Client
from fewsync.rounds.facts import with_facts
from fewsync.rounds.server import Broadcast

GRADIENT, DESCENT = "gradient", "descent"
"""The placeholder operations that stand for the model's forward and backward pass."""
LOSS, CLIPPED = 0, 1
"""The columns of a step's row that say where to write its loss and its share of clipped values."""
WEIGHT, ACCEPTED, DISTANCE, FIRST_MEMORY = 0, 1, 2, 3
"""The columns of a client's row, which its start and end programs receive.

From `FIRST_MEMORY` on come the tensors that the client kept from its last round, its facts,
and then the tensors that receive what it keeps from this round.
"""


class _Untouchable:
    """A placeholder that raises an error when it is compared, hashed or used in arithmetic."""

    __eq__ = __ne__ = __hash__ = __bool__ = None  # type: ignore[assignment]


def any_round(round: Round) -> Round:
    """Returns `round` with an unusable number, and with its learning rate as a tensor.

    If tracing succeeds with this round, the trace is valid for every round's number and rate.
    """
    number: Any = _Untouchable()
    return replace(round, number=number, lr=torch.tensor(round.lr, dtype=torch.float64))


class NoReport(Unsupported):
    """Raised if a client's steps can be compiled, but its upload must be computed in Python."""


@dataclass(frozen=True)
class Sum:
    """Names the memory of one entry of a thread's sum of updates."""

    name: str


class Structure(NamedTuple):
    """The parts of a `RoundTrace` that determine its compiled code."""

    start: tuple[Operation, ...]
    step: tuple[Operation, ...]
    end: tuple[Operation, ...]
    sizes: tuple[int, ...]
    numbers: int
    buffers: tuple[str, ...]
    outside: tuple[tuple[int, Hashable], ...]
    """The blocks whose memory the caller provides, each with its key.

    The key is an `Argument`, a `Sum`, or, for a constant, the block's own number.
    """
    lasting: frozenset[int]
    """The blocks that Python reads after the last step."""


class _NotedGradient(Gradient):
    """A `Gradient` that records a placeholder operation instead of running the model."""

    def __init__(self, recorder: Recorder, y: Tensor, buffers: State, loss: Tensor) -> None:
        self._recorder, self._y, self._buffers, self._loss = recorder, y, buffers, loss
        self.calls = 0
        self.blocks: list[int] = []

    @cached_property
    def g(self) -> Tensor:
        with self._recorder.paused():
            g = torch.zeros_like(self._y)
        self.blocks.append(self._recorder.input(g).memory)
        return g

    @cached_property
    def _later_loss(self) -> Tensor:
        """Receives the loss of each gradient after the first, which the history does not report."""
        with self._recorder.paused():
            loss = _scalar()
        self._recorder.input(loss)
        return loss

    @property
    def loss(self) -> Tensor:
        if not self.calls:
            return super().loss
        return self._latest_loss.to(self._y.dtype, copy=True).view(1)

    def __call__(self, at: Tensor) -> Tensor:
        if at.shape != self.g.shape or at.dtype != self.g.dtype:
            raise Unsupported("the algorithm asks for a gradient at an unusual point")
        is_scratch = self._recorder.value(at).memory == self._recorder.value(self.g).memory
        self._note(GRADIENT, at.clone() if is_scratch else at.contiguous(), self.g, self.g)
        return self.g

    def descend(self, y: Tensor, lr: Rate, weight_decay: Rate) -> None:
        is_scalar = not isinstance(lr, Tensor) or (not lr.dim() and lr.dtype == torch.float64)
        if y is not self._y or not is_scalar or isinstance(weight_decay, Tensor):
            super().descend(y, lr, weight_decay)
        else:
            keep = 1.0 - lr * weight_decay if weight_decay else None
            self._note(DESCENT, y, y, lr * -1.0, keep)

    def _note(self, what: str, at: Tensor, result: Tensor, *arguments: object) -> None:
        buffers, loss = (
            tuple(self._buffers.values()),
            self._later_loss if self.calls else self._loss,
        )
        written = result, loss, *buffers
        self._recorder.note(what, at, buffers, loss, not self.calls, *arguments, written=written)
        self._latest_loss = loss
        self.calls += 1


def _entries(worker: Worker) -> State:
    return prefixed("state", worker.state) | prefixed("memory", worker.memory)


class RoundTrace:
    """The trace of one client's round, which serves all clients with the same form of memory.

    Args:
        buffers: These are the initial values of all the model's buffers.
        memory: This is an example of what such a client has kept, with the keys of `Task.kept`.
            The client's facts are here too, under "fact/".
        separate: These entries of the worker need memory of their own. Tracing adds to the set
            when it finds another.
        reports: If this is true, the upload and its addition to the sum are traced too.
    """

    def __init__(
        self,
        job: Job,
        broadcast: Broadcast,
        round: Round,
        buffers: State,
        memory: State,
        separate: set[str],
        reports: bool,
    ) -> None:
        self._job, self.broadcast, self.round = job, broadcast, round
        self.constants: dict[int, Tensor] = {}
        self.sums: State = {}
        self.kept: State = {}
        """Like `sums`, this holds meta tensors, which have only shapes and dtypes."""
        try:
            while not self._trace(job if reports else None, buffers, memory, separate):
                pass
        except Unsupported:
            raise
        # If the algorithm is at fault, the loop engine will report the error.
        except Exception as error:
            raise Unsupported(first_line(error)) from error

    def is_same_as(self, other: "RoundTrace") -> bool:
        numbers = (str(each.numbers.tolist()) for each in (self, other))  # NaN equals itself.
        return self.structure == other.structure and len(set(numbers)) == 1

    def move_on(self, broadcast: Broadcast, round: Round) -> bool:
        """Points the trace at a new round's broadcast and rate, if it is valid for that round.

        Returns whether it is valid.
        """
        rate, others = self.round.lr, [(r.weight_decay, r.staleness) for r in (self.round, round)]
        if not isinstance(self.round.number, _Untouchable) or others[0] != others[1]:
            return False
        (old, before), (new, now) = _blocks(self.broadcast), _blocks(broadcast)
        if before != now:
            return False
        successors = dict(zip(old, new.values(), strict=True))
        self.constants = {n: successors.get(_address(v), v) for n, v in self.constants.items()}
        self.broadcast = broadcast
        cast(Tensor, rate).fill_(round.lr)
        return True

    def _trace(
        self, reporter: Job | None, first: State, remembered: State, separate: set[str]
    ) -> bool:
        """Traces the round once. Returns False if `separate` grew, which calls for a retry."""
        job, sent, round = self._job, self.broadcast, self.round
        self._recorder = recorder = Recorder(has_rule)
        self._outside: dict[int, Hashable] = {}
        given = {
            n: self._column(at, v) for at, (n, v) in enumerate(remembered.items(), FIRST_MEMORY)
        }
        loss, share = (self._column(at, _scalar()) for at in (LOSS, CLIPPED))
        clipped: list[Tensor] = []
        if job.diagnostics:
            round = replace(round, on_clip=clipped.append)
        recorder.input(y := torch.empty_like(sent.x))

        with recorder.recording():
            round = with_facts(round, cloned(under("fact", given)))
            first = first | under("buffer", given)
            buffers = {n: v.clone(memory_format=torch.contiguous_format) for n, v in first.items()}
            client = Client.start(job.algorithm, sent, y, cloned(under("memory", given)), round)
            worker, loss_is_finite = client.worker, torch.ones((), dtype=torch.bool)
            shared = self._separated(worker, separate)
            before, fields, begins = _entries(worker), self._fields(worker), recorder.cut()
            gradient = _NotedGradient(recorder, y, buffers, loss)
            known = len(recorder.trace.sizes)
            client.step(gradient)
            if fields != self._fields(worker):
                raise Unsupported("the algorithm's step changes a Python value in the worker")
            if job.algorithm.step_limit(round) != 1:
                changed = {
                    v.memory for op in recorder.trace.operations[begins:] for v in op.written
                }
                if not changed.isdisjoint(shared):
                    raise Unsupported("the algorithm both changes and replaces a shared tensor")
                if not self._carry(worker, before, known, gradient.blocks, separate):
                    return False
            if gradient.calls:
                loss_is_finite &= ~loss.isinf()
            if clipped:
                share.copy_(torch.stack(clipped).mean(0))
        self.gradients, ends = gradient.calls, recorder.cut()

        held = _entries(worker) | prefixed("buffer", buffers) | {"x": worker.x, "y": y}
        held |= prefixed("received", worker.received) | prefixed("fact", worker.round.facts)
        self._held = {} if reporter else {name: recorder.value(v) for name, v in held.items()}
        del gradient
        if reporter:
            self._report(
                reporter, client, {n: buffers[n] for n in sent.buffers}, loss_is_finite, len(given)
            )

        trace = recorder.trace
        self.numbers = torch.tensor([*trace.numbers, 0.0], dtype=torch.float64)
        self.constants = {value.memory: tensor for value, tensor in trace.constants.items()}
        sums = {memory for memory, name in self._outside.items() if isinstance(name, Sum)}
        # The sums exist before the client runs, so drop the operations that create them.
        end = (op for op in trace.operations[ends:] if op.written or not _makes(op, sums))
        self.structure = Structure(
            tuple(trace.operations[:begins]),
            tuple(trace.operations[begins:ends]),
            tuple(end),
            tuple(trace.sizes),
            len(trace.numbers),
            tuple(buffers),
            (*self._outside.items(), *((memory, memory) for memory in self.constants)),
            frozenset(value.memory for value in self._held.values()),
        )
        del self._recorder
        return True

    def _column(self, column: int, like: Tensor) -> Tensor:
        """Returns a placeholder for the tensor whose address will be in `column` of a row."""
        with self._recorder.paused():
            tensor = like.clone(memory_format=torch.contiguous_format)
        self._outside[self._recorder.input(tensor).memory] = Argument(column)
        return tensor

    def _fields(self, worker: Worker) -> list[int]:
        """Returns the `id` of each part of `worker` that a step may not replace."""
        fields = vars(worker) | {"state": None, "memory": None}
        tensors = *_entries(worker).values(), *worker.received.values()
        is_plain = type(worker) is Worker and fields.keys() == Worker.__dataclass_fields__.keys()
        if not (is_plain and all(isinstance(tensor, Tensor) for tensor in tensors)):
            raise Unsupported("the algorithm keeps a Python value in the worker")
        return list(map(id, (*fields.values(), *worker.received.values())))

    def _separated(self, worker: Worker, names: set[str]) -> set[int]:
        """Replaces the worker's entries called `names` by copies.

        Returns the blocks of both the originals and the copies, which a step must not change in
        place.
        """
        blocks = set()
        for part, name, tensor in _each_entry(worker):
            if name in names:
                part[name.partition("/")[2]] = own = tensor.clone()
                blocks |= {self._recorder.value(each).memory for each in (tensor, own)}
        return blocks

    def _carry(
        self, worker: Worker, before: State, known: int, scratch: list[int], separate: set[str]
    ) -> bool:
        """Copies each tensor that the step assigned into the tensor that it replaced.

        The same program runs every step, so the next step reads the old tensor's memory. If that
        memory is shared or not contiguous, the entry is added to `separate`, and the result is
        False.
        """
        value, after = self._recorder.value, _entries(worker)
        if before.keys() != after.keys():
            raise Unsupported("the algorithm adds to its state in mid-round")
        taken = [value(tensor).memory for tensor in (worker.y, *before.values(), *after.values())]
        taken += scratch
        for part, name, tensor in _each_entry(worker):
            old, new = value(before[name]), value(tensor)
            if old == new:
                continue
            is_fresh = new.memory >= known and taken.count(new.memory) == 1
            if not is_fresh or (old.shape, old.dtype) != (new.shape, new.dtype):
                raise Unsupported(f"the algorithm gives its {name} a shared tensor or a new shape")
            is_outside = old in self._recorder.trace.constants or old.memory in self._outside
            if is_outside or taken.count(old.memory) > 1 or not before[name].is_contiguous():
                if name in separate:
                    raise Unsupported(f"the algorithm's {name} cannot be carried from step to step")
                separate.add(name)
                return False
            part[name.partition("/")[2]] = before[name].copy_(tensor)
        return True

    def _report(
        self, job: Job, client: Client, buffers: State, loss_is_finite: Tensor, remembered: int
    ) -> None:
        """Traces the end of the round, which adds the client's update to the thread's sum."""
        total, recorder = Total(), self._recorder
        weight, accepted, distance = (
            self._column(c, _scalar()) for c in (WEIGHT, ACCEPTED, DISTANCE)
        )
        try:
            with recorder.recording():
                result = add_update(
                    job, client, buffers, [{}], weight, loss_is_finite, total, False
                )
                accepted.copy_(result.accepted)
                if result.squared_distance is not None:
                    distance.copy_(result.squared_distance)
                for column, tensor in enumerate(result.kept.values(), FIRST_MEMORY + remembered):
                    self._column(column, tensor).copy_(tensor)
        except Unsupported as reason:
            raise NoReport(str(reason)) from None
        sums = total.tensors()
        self._outside |= {recorder.value(v).memory: Sum(name) for name, v in sums.items()}
        self.sums = {name: v.to("meta") for name, v in sums.items()}
        self.kept = {name: v.to("meta") for name, v in result.kept.items()}
        self.nbytes = result.nbytes

    def client_in(self, blocks: dict[int, Tensor]) -> tuple[Client, State]:
        """Rebuilds the client and its buffers from the `blocks` in which it took its steps.

        This is needed when the upload was not traced, and so must be computed in Python.
        """

        def tensor(value: Value) -> Tensor:
            storage = (blocks | self.constants)[value.memory].untyped_storage()
            return torch.empty(0, dtype=value.dtype).set_(storage, *value[1:4])

        held = {name: tensor(value) for name, value in self._held.items()}
        received, memory, state = (under(part, held) for part in ("received", "memory", "state"))
        round = with_facts(self.round, under("fact", held))
        worker = Worker(held["x"], held["y"], received, memory, round, state)
        buffers = {name: held[f"buffer/{name}"] for name in self.broadcast.buffers}
        return Client(self._job.algorithm, self.broadcast, worker), buffers


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _blocks(broadcast: Broadcast) -> tuple[dict[int, Tensor], list[object]]:
    """Returns one tensor for each storage in `broadcast`, and a description of the whole layout.

    Two broadcasts have equal descriptions if they differ only in their addresses and values.
    """
    blocks: dict[int, Tensor] = {}
    numbers: dict[int, int] = {}
    layout: list[object] = [*broadcast.buffers, None, *broadcast.received]
    clip = () if broadcast.clip is None else (broadcast.clip,)
    for x in (broadcast.x, *broadcast.buffers.values(), *broadcast.received.values(), *clip):
        blocks[address := _address(x)] = x
        number = numbers.setdefault(address, len(numbers))
        layout.append((number, x.storage_offset(), x.shape, x.stride(), x.dtype))
    return blocks, layout


def _scalar() -> Tensor:
    return torch.zeros((), dtype=torch.float64)


def _makes(operation: Operation, blocks: set[int]) -> bool:
    return any(value is not None and value.memory in blocks for value in operation.results)


def _each_entry(worker: Worker) -> Iterator[tuple[State, str, Tensor]]:
    for prefix, part in (("state", worker.state), ("memory", worker.memory)):
        for name, tensor in list(part.items()):
            yield part, f"{prefix}/{name}", tensor
