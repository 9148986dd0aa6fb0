"""What an engine is given, and what it must do."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fewsync.adapters.batch import Batch, moved
from fewsync.adapters.examples import Examples
from fewsync.adapters.replica import Template
from fewsync.algorithms.interface import Algorithm, Round, adds_to_loss
from fewsync.core.seeding import Purpose, derive
from fewsync.core.state import State, under
from fewsync.engines.accumulator import Accumulator
from fewsync.engines.graphs import Graphs
from fewsync.engines.trace import NoGraph
from fewsync.rounds.compress import Uplink
from fewsync.rounds.server import Broadcast

Augment: TypeAlias = Callable[[Any, torch.Generator], Any]
InThreads: TypeAlias = Callable[[Callable[[int, Any], None], Sequence[Any], Sequence[float]], None]
"""As `Threads.run`: it calls ``work(thread, item)`` for items that have these costs."""


class Sent(NamedTuple):
    """What the server sent to a cohort."""

    broadcast: Broadcast
    round: Round


class Task(NamedTuple):
    """One client's work in one round."""

    row: int
    """Its place in the cohort."""
    weight: float
    examples: Examples
    steps: int
    seed: int
    """Derived from the run's seed, the round and the client."""
    kept: State
    """From its last round: the algorithm's "memory/", compression's "residual/" and its personal
    "buffer/". Read only."""

    @property
    def cost(self) -> int:
        return self.steps * self.examples.batch_size

    def memory(self, algorithm: Algorithm, x: Tensor) -> State:
        """A copy that the algorithm may change."""
        memory = under("memory", self.kept) or algorithm.init_memory(x)
        return {name: value.to(x.device, copy=True) for name, value in memory.items()}

    def buffers(self, broadcast: Broadcast) -> State:
        """Those that the client starts from. Read only."""
        own = under("buffer", self.kept)
        return broadcast.buffers | {name: moved(v, broadcast.x.device) for name, v in own.items()}

    def load(
        self, indices: Tensor, step: int, augment: Augment | None, device: torch.device
    ) -> Batch:
        batch = self.examples.take(indices, derive(self.seed, Purpose.LOADING, step)).to(device)
        if augment is None:
            return batch
        inputs, targets = batch.pair()
        random = torch.Generator().manual_seed(derive(self.seed, Purpose.AUGMENT, step))
        # It is copied, since `augment` may write its next result into the same tensor.
        return Batch.of(augment(inputs, random), targets, batch.target_key).map(torch.clone)


@dataclass(frozen=True)
class Job:
    """What stays the same from round to round."""

    template: Template
    algorithm: Algorithm
    devices: Sequence[torch.device]
    augment: Augment | None = None
    uplink: Uplink = field(default_factory=Uplink)
    diagnostics: bool = False
    personal_buffers: frozenset[str] = frozenset()
    """Each client has its own, in `Task.kept` under "buffer/"."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Set when a thread has failed, or on Ctrl-C. The others then stop between two steps."""

    def device(self, thread: int) -> torch.device:
        return self.devices[thread % len(self.devices)]


class Engine(ABC):
    """One serves all the threads of a run. Where it cannot be right, it raises `Unsupported`."""

    name: str
    is_fast_path: ClassVar[bool] = True
    """True of every engine but `loop`, which trains again any client that fails on another."""
    allocates_each_step: ClassVar[bool] = True
    """As autograd does. It then pays to keep freed memory from going back to the system."""
    graphs: Graphs | None = None
    """The traces of the model that it replays on the first device, if it has any."""

    def __init__(self, job: Job) -> None:
        if self.is_fast_path and adds_to_loss(job.algorithm):
            raise NoGraph("the algorithm adds a term to the loss")
        self.job = job

    @property
    def needs_checks(self) -> bool:
        """Whether it runs anything but the user's own code, as the `loop` engine does."""
        return self.is_fast_path

    def prepare(self, broadcast: Broadcast, round: Round) -> None:  # noqa: B027
        """Called on the main thread, before any client trains from `broadcast`."""

    def release(self) -> None:  # noqa: B027
        """Frees the working memory that it would otherwise keep for the next round."""

    def is_current(self) -> bool:
        """Whether it still does what the user's code would. Asked between rounds."""
        return True

    @abstractmethod
    def train(
        self,
        tasks: Sequence[Task],
        sent: Sent,
        accumulators: Sequence[Accumulator],
        in_threads: InThreads,
    ) -> None:
        """Take each client's steps, and add its update to the tally of the thread that did."""


def on_device(broadcast: Broadcast, device: torch.device) -> Broadcast:
    x, *states = broadcast
    return Broadcast(
        moved(x, device), *({n: moved(v, device) for n, v in s.items()} for s in states)
    )
