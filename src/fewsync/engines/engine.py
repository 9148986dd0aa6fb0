"""The interface of an engine, and the descriptions of the work that it is given."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from fewsync.adapters.batch import Batch, moved
from fewsync.adapters.examples import Examples
from fewsync.adapters.replica import Template
from fewsync.algorithms.interface import Algorithm, Round, adds_to_loss
from fewsync.core.seeding import Purpose, derive
from fewsync.core.state import State, under
from fewsync.core.torch_internals import pytree
from fewsync.engines.accumulator import Accumulator
from fewsync.engines.graphs import Graphs
from fewsync.engines.trace import NoGraph, Unsupported
from fewsync.rounds.compress import Uplink
from fewsync.rounds.dp_sgd import DPSGD
from fewsync.rounds.server import Broadcast

Augment: TypeAlias = Callable[[Any, torch.Generator], Any]
InThreads: TypeAlias = Callable[[Callable[[int, Any], None], Sequence[Any], Sequence[float]], None]
"""A function like `Threads.run`.

``in_threads(work, items, costs)`` calls ``work(thread, item)`` for each item, and balances the
threads by the costs.
"""


class Sent(NamedTuple):
    """The broadcast and the round's settings that the server sent to a cohort."""

    broadcast: Broadcast
    round: Round


class Task(NamedTuple):
    """One client's work in one round."""

    row: int
    """The client's position in the cohort."""
    weight: float
    examples: Examples
    steps: int
    seed: int
    """A seed that is derived from the run's seed, the round and the client."""
    kept: State
    """The state that the client kept from its last round, which must not be modified.

    The algorithm's memory is under "memory/", compression's residuals are under "residual/", and
    personal buffers are under "buffer/".
    """
    facts: State = {}  # noqa: RUF012
    """The client's `Round.facts`, which must not be modified."""
    dp_sgd: DPSGD | None = None
    """The client's noise and what it has spent. It is given exactly if `Job.dp_sgd` is set."""

    @property
    def cost(self) -> int:
        """The number of examples that the client processes, if every batch is full."""
        return self.steps * self.examples.batch_size

    def memory(self, algorithm: Algorithm, x: Tensor) -> State:
        """Returns a copy of the client's memory, which the algorithm may change."""
        memory = under("memory", self.kept) or algorithm.init_memory(x)
        return {name: value.to(x.device, copy=True) for name, value in memory.items()}

    def buffers(self, broadcast: Broadcast) -> State:
        """Returns the buffers that the client starts from. The caller must not modify them."""
        own = under("buffer", self.kept)
        return broadcast.buffers | {name: moved(v, broadcast.x.device) for name, v in own.items()}

    def load(
        self, indices: Tensor, step: int, augment: Augment | None, device: torch.device
    ) -> Batch:
        """Returns the batch of the examples at `indices` for `step`, augmented and on `device`."""
        batch = self.examples.take(indices, derive(self.seed, Purpose.LOADING, step)).to(device)
        if augment is None:
            return batch
        inputs, targets = batch.pair()
        random = torch.Generator().manual_seed(derive(self.seed, Purpose.AUGMENT, step))
        # The batch is copied, since `augment` may write its next result into the same tensor.
        return Batch.of(augment(inputs, random), targets, batch.target_key).map(torch.clone)


@dataclass(frozen=True)
class Job:
    """The parts of a run that an engine needs, and that stay the same from round to round."""

    template: Template
    algorithm: Algorithm
    devices: Sequence[torch.device]
    augment: Augment | None = None
    uplink: Uplink = field(default_factory=Uplink)
    diagnostics: bool = False
    personal_buffers: frozenset[str] = frozenset()
    """The names of the buffers that each client keeps for itself, in `Task.kept`."""
    dp_sgd: bool = False
    """Whether every gradient is taken by DP-SGD, which only the loop engine can do."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    """This is set when a thread fails, or on Ctrl-C. The others then stop between two steps."""

    def device(self, thread: int) -> torch.device:
        return self.devices[thread % len(self.devices)]


class Engine(ABC):
    """A way to train clients. One instance serves all the threads of a run.

    An engine raises `Unsupported` for a job that it cannot run correctly.
    """

    name: str
    is_fast_path: ClassVar[bool] = True
    """Whether the engine replays a trace, instead of running the user's model at each step.

    If a client's update is not finite on a fast path, the loop engine trains that client again.
    """
    allocates_each_step: ClassVar[bool] = True
    """Whether every step allocates memory, as autograd does.

    If so, it pays to keep freed memory instead of returning it to the system.
    """
    graphs: Graphs | None = None
    """The model's traces that the engine replays on the first device, if it uses any."""

    def __init__(self, job: Job) -> None:
        if self.is_fast_path and adds_to_loss(job.algorithm):
            raise NoGraph("the algorithm adds a term to the loss")
        if self.is_fast_path and job.dp_sgd:
            raise Unsupported("DP-SGD takes a gradient for each example")
        self.job = job

    @property
    def needs_checks(self) -> bool:
        """Whether the engine may differ from the plain loop, and so must be checked against it."""
        return self.is_fast_path

    def prepare(self, broadcast: Broadcast, round: Round) -> None:  # noqa: B027
        """Prepares for a round.

        It runs on the main thread, before any client trains from `broadcast`.
        """

    def release(self) -> None:  # noqa: B027
        """Frees the working memory that the engine would otherwise keep for the next round."""

    def is_current(self) -> bool:
        """Returns whether the traces still match the user's code. Call it between rounds."""
        return True

    @abstractmethod
    def train(
        self,
        tasks: Sequence[Task],
        sent: Sent,
        accumulators: Sequence[Accumulator],
        in_threads: InThreads,
    ) -> None:
        """Takes each client's steps, and adds its update to one of the threads' `accumulators`."""


def on_device(broadcast: Broadcast, device: torch.device) -> Broadcast:
    """Returns `broadcast` with all its tensors on `device`."""
    return cast(Broadcast, pytree.tree_map_only(Tensor, lambda v: moved(v, device), broadcast))
