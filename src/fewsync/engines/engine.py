"""What an engine is given, and what it gives back."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Round, adds_to_loss
from fewsync.core.state import State, cloned, prefixed, size_in_bytes, under
from fewsync.engines.batch import moved
from fewsync.engines.order import Augment, Task
from fewsync.engines.replica import Template
from fewsync.engines.trace import NoGraph
from fewsync.rounds.aggregate import Aggregator, Total, Update, is_finite, without_buffers
from fewsync.rounds.client import Client
from fewsync.rounds.server import CLIP, Broadcast

Sent: TypeAlias = tuple[Broadcast, Round]
Run: TypeAlias = Callable[[Callable[[int, Any], None], Sequence[Any], Sequence[float]], None]
"""As `Threads.run`: it calls ``work(thread, item)`` for items that have these costs."""


@dataclass(frozen=True)
class Job:
    """What stays the same from round to round."""

    template: Template
    algorithm: Algorithm
    devices: Sequence[torch.device]
    augment: Augment | None = None
    aggregator: Aggregator = field(default_factory=Aggregator)
    diagnostics: bool = False
    personal_buffers: frozenset[str] = frozenset()
    """Each client has its own, in `Task.kept` under "buffer/"."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Set when a thread has failed, or on Ctrl-C. The others then stop between two steps."""

    def device(self, thread: int) -> torch.device:
        return self.devices[thread % len(self.devices)]


class Figure(IntEnum):
    """What is noted of each client of the cohort."""

    WEIGHT = 0
    """Zero for a client whose update was left out."""
    LOSS = 1
    SQUARED_DISTANCE = 2
    CLIPPED = 3
    GRADIENTS = 4
    BYTES = 5


class Tally:
    """What one thread's clients add up to."""

    def __init__(self, cohort: int, device: torch.device) -> None:
        self.total = Total()
        self.figures = torch.zeros(cohort, len(Figure), dtype=torch.float64, device=device)
        self.kept: dict[int, State] = {}
        """By `Task.row`: what a client is to keep, if its update counts. Where the aggregator
        gathers, that update is here too, under "update/", and not in `total`."""

    def note(
        self, tasks: Sequence[Task], weights: Tensor, steps: "Steps", report: "Report"
    ) -> None:
        figures = steps.figures()
        figures[:, Figure.WEIGHT] = weights * report.counts
        figures[:, Figure.BYTES] = report.nbytes
        if report.squared_distance is not None:
            figures[:, Figure.SQUARED_DISTANCE] = report.squared_distance
        rows = moved(torch.tensor([task.row for task in tasks]), figures.device)
        self.figures.index_copy_(0, rows, figures)

    def merge(self, other: "Tally") -> None:
        self.total.merge(other.total)
        self.figures += other.figures.to(self.figures.device)
        self.kept |= other.kept


class Report(NamedTuple):
    """Of a client that has finished, or of a stack of them."""

    counts: Tensor
    """Whether its update was finite, and so was added."""
    squared_distance: Tensor | None
    nbytes: int
    kept: State


class Engine(ABC):
    """One serves all the threads of a run. Where it cannot be right, it raises `NoShortcut`."""

    name: ClassVar[str]
    is_shortcut: ClassVar[bool] = True
    """A shortcut never has the last word on a failure: `loop` takes that client again."""

    def __init__(self, job: Job) -> None:
        if self.is_shortcut and adds_to_loss(job.algorithm):
            raise NoGraph("the algorithm adds a term to the loss")
        self.job = job

    def prepare(self, broadcast: Broadcast, round: Round) -> None:  # noqa: B027
        """Called on the main thread, before any client trains from `broadcast`."""

    def is_current(self) -> bool:
        """Whether it still does what the user's code would. Asked between rounds."""
        return True

    @abstractmethod
    def train(self, tasks: Sequence[Task], sent: Sent, tallies: Sequence[Tally], run: Run) -> None:
        """There is a tally for each thread of `run`."""

    def memory_of(self, task: Task, x: Tensor) -> State:
        """A copy that the algorithm may change."""
        kept = under("memory", task.kept)
        fresh = {} if kept else self.job.algorithm.init_memory(x)
        return fresh | {name: value.to(x.device, copy=True) for name, value in kept.items()}

    def buffers_of(self, task: Task, broadcast: Broadcast) -> State:
        """Those that the client starts from. Read only."""
        own = under("buffer", task.kept)
        return broadcast.buffers | {name: moved(v, broadcast.x.device) for name, v in own.items()}

    def report(
        self,
        client: Client,
        buffers: Mapping[str, Tensor],
        residuals: Sequence[State],
        weight: Tensor,
        is_sound: Tensor,
        total: Total,
        may_wait: bool,
    ) -> Report:
        """Finish a client, or a stack of them, and add its update to `total` if that is finite.

        Unless it `may_wait` for a tensor's value, it never asks for one, so it can be traced.
        """
        worker, stacked = client.worker, weight.dim() == 1
        travel = {"travel": worker.y - worker.x} if self.job.diagnostics else {}
        distance = travel["travel"].square().sum(-1) if travel else None
        update = client.finish(buffers)
        own = {name: b for name, b in buffers.items() if name in self.job.personal_buffers}
        nbytes = self._transmit(update, residuals, stacked) * len(residuals)
        nbytes = (nbytes + size_in_bytes(buffers) - size_in_bytes(own)) // len(residuals)
        update |= travel
        counts = is_finite(update.values(), stacked) & is_sound
        update = without_buffers(update, own)
        kept = prefixed("memory", worker.memory) | prefixed("buffer", own)
        if self.job.aggregator.gathers:
            kept |= {f"update/{n}": update.pop(n) for n in list(update) if n not in travel}
        if not (may_wait and counts.all()):
            for name, value in update.items():
                spread = counts.view([*counts.shape] + [1] * (value.dim() - counts.dim()))
                update[name] = value.where(spread, 0)
        if CLIP in client.broadcast.received and not self.job.aggregator.gathers:
            unclipped = {name: update.pop(name) for name in travel}
            total.add_clipped(update, client.broadcast.received[CLIP], weight * counts)
            update = unclipped
        total.add(update, weight)
        return Report(counts, distance, nbytes, kept)

    def _transmit(self, update: Update, residuals: Sequence[State], stacked: bool) -> int:
        """Replace the upload by what would arrive, and return the bytes that each client sends."""
        aggregator, upload = self.job.aggregator, under("upload", update)
        nbytes = 0
        for name, values in list(upload.items()):
            packing = aggregator.packing(name)
            if packing.always_fits if packing else aggregator.codec is None:
                one = values[0] if stacked else values
                nbytes += packing.nbytes(one) if packing else one.nbytes
                del upload[name]  # It would arrive as it is.
        if not upload:
            return nbytes
        arrived = []
        for row, own in enumerate(residuals):
            sent = {name: value[row] for name, value in upload.items()} if stacked else upload
            message = aggregator.encode(sent, own)
            arrived.append(aggregator.decode(message, sent))
        for name in upload:
            rows = [each[name] for each in arrived]
            update[f"upload/{name}"] = torch.stack(rows) if stacked else rows[0]
        return nbytes + message.nbytes

    def finish(
        self,
        tasks: Sequence[Task],
        client: Client,
        buffers: Mapping[str, Tensor],
        steps: "Steps",
        tally: Tally,
    ) -> None:
        """`report`, and take note. `tasks` are the rows of a stack, or there is one."""
        device, stacked = client.worker.y.device, client.worker.y.dim() == 2
        weights = torch.tensor([task.weight for task in tasks], dtype=torch.float64)
        weights, is_sound = moved(weights, device), ~steps.losses.isinf().any(1)
        residuals = [
            {name: moved(value, device) for name, value in under("residual", task.kept).items()}
            for task in tasks
        ]
        ours = (weights, is_sound) if stacked else (weights[0], is_sound[0])
        report = self.report(client, buffers, residuals, *ours, tally.total, device.type == "cpu")
        tally.note(tasks, weights, steps, report)
        for row, task in enumerate(tasks):
            own = {name: v[row] for name, v in report.kept.items()} if stacked else report.kept
            own = {name: value.detach() for name, value in own.items()}
            if kept := cloned(own) | prefixed("residual", residuals[row]):
                tally.kept[task.row] = kept


class GroupEngine(Engine):
    """One whose threads each take a group of clients by themselves."""

    def train(self, tasks: Sequence[Task], sent: Sent, tallies: Sequence[Tally], run: Run) -> None:
        def work(thread: int, group: Sequence[Task]) -> None:
            self.train_group(thread, group, *sent, tallies[thread])

        groups = self.groups(tasks, len(tallies))
        run(work, groups, [sum(task.cost for task in group) for group in groups])

    def groups(self, tasks: Sequence[Task], threads: int) -> list[Sequence[Task]]:
        return [[task] for task in tasks]

    @abstractmethod
    def train_group(
        self, thread: int, tasks: Sequence[Task], broadcast: Broadcast, round: Round, tally: Tally
    ) -> None: ...


class Steps:
    """Figures for each step of some clients, ``[clients, steps]``, which stay on the device."""

    def __init__(self, counts: Tensor, device: torch.device) -> None:
        self._counts = moved(counts, device)
        self.losses = torch.zeros(counts.shape, dtype=torch.float64, device=device)
        self.clipped = torch.zeros_like(self.losses)
        self.gradients = torch.zeros(len(counts), dtype=torch.float64)

    def figures(self) -> Tensor:
        figures = self.losses.new_zeros(len(self.losses), len(Figure))
        # A batch with no label has a loss of NaN and a gradient of 0.
        counts = self._counts * ~self.losses.isnan()
        figures[:, Figure.LOSS] = (self.losses * counts).nansum(1) / counts.sum(1)
        figures[:, Figure.CLIPPED] = self.clipped.sum(1) / self._counts.count_nonzero(1)
        figures[:, Figure.GRADIENTS] = moved(self.gradients, figures.device)
        return figures


def on_device(broadcast: Broadcast, device: torch.device) -> Broadcast:
    x, *states = broadcast
    return Broadcast(
        moved(x, device), *({n: moved(v, device) for n, v in s.items()} for s in states)
    )
