"""Chooses the engine for a run.

The choice follows from the job's sizes, because a choice by timing would not be repeatable.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import nn

from fewsync.adapters.python_state import PythonState
from fewsync.adapters.randomness import Randomness
from fewsync.algorithms.interface import Algorithm, adds_to_loss
from fewsync.core.errors import InputError
from fewsync.core.seeding import preserved_generators
from fewsync.core.settings import EngineName
from fewsync.core.state import cloned
from fewsync.engines.batched import BatchedEngine
from fewsync.engines.channels_last import gains_from_channels_last
from fewsync.engines.compiled.engine import CompiledEngine
from fewsync.engines.engine import Engine, Job, Sent, Task
from fewsync.engines.heap import return_freed_memory
from fewsync.engines.loop import LoopEngine
from fewsync.engines.trace import NoGraph, Unsupported
from fewsync.engines.trial import check_engine
from fewsync.rounds.client import Client, StandInGradient
from fewsync.rounds.facts import facts_for, with_facts

logger = logging.getLogger("fewsync")

# The sizes below were set from timings on a CPU; docs/performance.md has the method.
_STACK_BYTES = {"cpu": 24 << 20, "cuda": 1 << 30}
"""The most memory for one stack. A larger stack saves more overhead, but overflows the cache."""
_MIN_STACK = 3
_MIN_CONVOLUTION_STACK = 32
_THREADED_BYTES = 1 << 20
"""A step that touches fewer bytes spends its time in Python, so threads do not speed it up."""
_COMPILING_SECONDS = 1.0
"""The time that it takes to compile a small model when no kernel is cached."""
_ROUND_SECONDS, _STEP_SECONDS, _BYTE_SECONDS = 8e-3, 100e-6, 0.3e-9
"""The time that compiled code saves on each round, each step, and each byte that a step touches."""
_OPERATION_SECONDS = 0.5e-3
"""The time that it takes to trace and lower one operation, for one shape of batch."""
_MAX_FILTER_BYTES = 2 << 20
"""With larger filters, torch's direct convolution uses the caches better than the compiler's."""
_LARGE_CLIENT_BYTES, _TEAM_BYTES = 128 << 20, 4 << 20
_SERIAL_SHARE = 0.1
"""The share of a compiled step that cannot run in parallel, if it touches `_TEAM_BYTES` or more."""

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


@dataclass(frozen=True)
class Workload:
    """The facts about a run, apart from its model, on which the choice of an engine depends."""

    cohort: int
    rounds: int
    """The number of rounds that would use the compiled code, in this run and in others."""
    steps: float
    """The number of steps that an average client takes in a round."""
    rows: int
    """The number of examples in the largest batch."""
    state_bytes: int
    """The bytes of the weights and the algorithm's state for one client in training."""
    cores: int
    threads_asked_for: bool
    memory_budget: int | None


class Choice(NamedTuple):
    """An engine, the number of threads to run it on, and the number of cores that they share."""

    engine: Engine
    threads: int
    cores: int


def _needs_torchs_convolutions(model: nn.Module, is_large: bool) -> bool:
    """Returns whether the model depends on convolutions that torch runs faster than the compiler.

    Those are grouped convolutions, and large ones that are neither plain matmuls nor suited to
    Winograd's algorithm.
    """
    fast = direct = 0
    for part in model.modules():
        size = sum(weight.nbytes for weight in part.parameters(recurse=False))
        if not isinstance(part, _CONVOLUTIONS):
            # A filter is used at every pixel of an image, but a dense layer's weight only once.
            fast += size // 16
        elif part.groups > 1:
            return True
        elif part.kernel_size in ((1, 1), (3, 3), (5, 5)) and part.dilation == (1, 1):
            fast += size
        else:
            direct += size
            is_large |= size > _MAX_FILTER_BYTES
    return is_large and direct > fast


def _team_size(cores: int, clients: int) -> int:
    """Returns how many cores should share each client's steps, by Amdahl's law.

    A client can pass from one team to the next in mid-round. Five clients therefore take four teams
    1.25 times as long as they take five teams, and not twice as long.
    """

    def duration(size: int) -> float:
        return (_SERIAL_SHARE + (1 - _SERIAL_SHARE) / size) / min(clients, cores // size)

    return min(range(1, cores + 1), key=duration)


def _changes_python_values(algorithm: Algorithm, sent: Sent) -> bool:
    """Returns whether the algorithm's step changes a value outside the worker, such as a counter.

    A trace would freeze that value, and stacks and threads would share it.
    """
    state, x = PythonState(algorithm), sent.broadcast.x
    if state.is_stock or adds_to_loss(algorithm):
        return False
    gradient, memory = StandInGradient(torch.ones_like), cloned(algorithm.init_memory(x))
    round = with_facts(sent.round, facts_for(algorithm, x))
    with preserved_generators(x.device):
        client = Client.start(algorithm, sent.broadcast, torch.empty_like(x), memory, round)
        client.step(gradient)  # The first step may fill a cache, which is harmless.
        if algorithm.step_limit(sent.round) == 1:
            return state.has_iterator
        state = PythonState(algorithm)
        client.step(gradient)
    return state.has_iterator or PythonState(algorithm) != state


class Chooser:
    """Chooses a run's engine, and remembers which engines were refused and why.

    `asked` is the engine that the user asked for, and `stored` is the engine that a resumed run has
    used so far.
    """

    def __init__(self, load: Workload, asked: EngineName, stored: str | None) -> None:
        self._load, self._asked, self._stored = load, asked, stored
        self._refused: dict[str, Unsupported] = {}
        self._against_all: Unsupported | None = None
        self._announced: str | None = None

    def refuse(self, engine: Engine, reason: Unsupported) -> None:
        """Rules out `engine` for the rest of the run."""
        self._refused[engine.name] = reason.with_traceback(None)

    def refuse_all(self, reason: Unsupported) -> None:
        """Rules out every engine but `loop`."""
        self._against_all = reason

    def choose(self, job: Job, sent: Sent, tasks: Sequence[Task]) -> Choice:
        """Returns the first engine that supports `job` and agrees with `loop` on `tasks`."""
        if self._asked != "loop" and _changes_python_values(job.algorithm, sent):
            self.refuse_all(Unsupported("the algorithm's hooks change Python values"))
        if self._against_all is not None:
            fast = takewhile("loop".__ne__, self._candidates(job))
            self._refused = dict.fromkeys(fast, self._against_all)
        for name in self._candidates(job):
            if name in self._refused:
                continue
            try:
                choice = self._built(name, job, sent, tasks)
            except Unsupported as reason:
                self._refused[name] = reason.with_traceback(None)
                continue
            self._announce(name, job)
            return choice
        raise AssertionError("The loop engine takes every job.")

    def _candidates(self, job: Job) -> Iterator[str]:
        if self._asked != "auto":
            yield from (self._asked, "loop")
        if job.dp_sgd:
            yield "loop"
        if self._stored is not None:  # Rounding depends on the engine, so a run keeps it.
            yield self._stored
        if self._gains_from_compiling(job):
            yield "compiled"
        if self._gains_from_stack(job):
            yield "batched"
        is_heavy = self._client_bytes(job) >= _THREADED_BYTES
        if job.device(0).type == "cpu" and (
            is_heavy or gains_from_channels_last(job.template, self._load.rows)
        ):
            yield "tuned"
        yield "loop"

    def _client_bytes(self, job: Job) -> int:
        return self._load.state_bytes + job.template.activation_bytes * self._load.rows

    def _saving(self, job: Job) -> float:
        """Estimates the seconds that compiled code would save over the whole job."""
        load = self._load
        step = _STEP_SECONDS + _BYTE_SECONDS * self._client_bytes(job)
        round = _ROUND_SECONDS + load.cohort * load.steps * step
        return load.rounds * round

    def _gains_from_compiling(self, job: Job) -> bool:
        template, is_large = job.template, self._client_bytes(job) > _LARGE_CLIENT_BYTES
        if job.device(0).type != "cpu" or template.autocast:
            return False
        if is_large and 4 * template.score_bytes > template.activation_bytes:
            return False  # Over long sequences, torch's fused attention saves much memory.
        if _needs_torchs_convolutions(template.model, is_large):
            return False
        return self._saving(job) >= _COMPILING_SECONDS

    def _stack_room(self, job: Job) -> int:
        return _STACK_BYTES[job.device(0).type] // self._client_bytes(job)

    def _gains_from_stack(self, job: Job) -> bool:
        convolves = any(isinstance(part, _CONVOLUTIONS) for part in job.template.model.modules())
        min_stack = _MIN_CONVOLUTION_STACK if convolves else _MIN_STACK
        return self._load.cohort > 1 and self._stack_room(job) >= min_stack

    def _built(self, name: str, job: Job, sent: Sent, tasks: Sequence[Task]) -> Choice:
        stack = max(2, self._stack_room(job)) if name == "batched" else 1
        threads, cores, stack = self._sizes(name, job, stack)
        team = 1
        if name == "compiled":
            if self._client_bytes(job) >= _TEAM_BYTES:
                team = _team_size(cores, threads)
            threads = cores = min(threads, cores // team) * team
        seconds = max(self._saving(job), 10) if self._asked == "auto" else math.inf
        budget = seconds / _OPERATION_SECONDS
        builders: dict[str, Callable[[Job], Engine]] = {
            "loop": LoopEngine,
            "tuned": partial(LoopEngine, tuned=True, rows=self._load.rows),
            "batched": partial(BatchedEngine, stack=stack, max_operations=budget),
            "compiled": partial(CompiledEngine, max_operations=budget, team=team),
        }
        return_freed_memory(sent.broadcast.x.nbytes)
        engine = builders[name](job)
        engine.prepare(*sent)
        check_engine(engine, tasks, sent)
        return Choice(engine, threads, cores)

    def _sizes(self, name: str, job: Job, stack: int) -> tuple[int, int, int]:
        """Returns the numbers of threads, of cores and of clients in a stack, within the memory
        budget."""
        load, template, each = self._load, job.template, self._client_bytes(job)
        cores, threads = load.cores, min(load.cores, load.cohort)
        if name != "compiled" and not load.threads_asked_for:
            on_cpu = job.device(0).type == "cpu"
            if on_cpu and min(stack, -(-load.cohort // cores)) * each < _THREADED_BYTES:
                cores = threads = 1
            # Threads would share any global or closure that a forward pass changes.
            elif name == "loop" or not on_cpu or template.is_stateful:
                threads = 1
        if template.randomness is Randomness.GLOBAL:
            threads = 1
        if load.memory_budget is not None:
            room = max(1, load.memory_budget // each)
            threads = min(threads, room)
            stack = min(stack, room // threads)
        return threads, cores, stack

    def _announce(self, name: str, job: Job) -> None:
        """Warns that the engine `name` replaces a refused one.

        Raises `InputError` instead if the user asked for `batched`, and the job can never run on
        it.
        """
        if name == self._announced:
            return
        is_first, self._announced = self._announced is None, name
        if not self._refused:
            return
        refused, reason = next(iter(self._refused.items()))
        if is_first and self._asked == "batched" and isinstance(reason, NoGraph):
            raise InputError(
                f"The batched engine cannot run this job: it cannot be batched, as {reason}. Use "
                "engine 'auto'."
            )
        logger.warning(
            "fewsync: clients train on the %s engine, as the job cannot be %s: %s.",
            name,
            refused,
            reason,
        )
