"""The compiled engine, which keeps the traces and their executables up to date."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

from fewsync.adapters.batch import CPU
from fewsync.adapters.python_state import PythonState
from fewsync.algorithms.interface import Round
from fewsync.core.seeding import GeneratorStates
from fewsync.core.state import State, prefixed, under
from fewsync.engines.accumulator import Accumulator
from fewsync.engines.compiled.executable import Executable
from fewsync.engines.compiled.feed import Feed
from fewsync.engines.compiled.graphs import KernelGraphs
from fewsync.engines.compiled.jit import check_compiler
from fewsync.engines.compiled.round_trace import NoReport, RoundTrace, Structure, any_round
from fewsync.engines.compiled.runtime import Runtime
from fewsync.engines.compiled.worklist import Entry, Worklist
from fewsync.engines.engine import Engine, InThreads, Job, Sent, Task
from fewsync.engines.order import MAX_DRAWS
from fewsync.engines.trace import Unsupported
from fewsync.rounds.client import stand_in_update
from fewsync.rounds.facts import facts_for
from fewsync.rounds.server import Broadcast

_MAX_STRUCTURES = 32


class CompiledEngine(Engine):
    """Trains clients in machine code, with no Python between their steps."""

    name = "compiled"
    allocates_each_step = False

    def __init__(self, job: Job, max_operations: float, team: int = 1) -> None:
        """Sets up the engine. `team` is the number of cores that share each client's steps."""
        super().__init__(job)
        if job.device(0) != CPU or job.template.autocast:
            raise Unsupported("its kernels are for a CPU, in full precision")
        check_compiler()
        self.graphs = self._graphs = KernelGraphs(job.template, CPU, max_operations)
        self._feed = Feed(self._graphs, job.augment)
        self._executables: dict[Structure, Executable] = {}
        self._team = team
        self._separate: set[str] = set()
        self._reports = job.uplink.codec is None
        self._runtimes: defaultdict[int, Runtime] = defaultdict(partial(Runtime, team))
        self._traced: dict[Hashable, tuple[RoundTrace, Executable]] = {}
        self._may_last = PythonState(job.algorithm).is_stock

    def prepare(self, broadcast: Broadcast, round: Round) -> None:
        self._sent = broadcast, round
        self._traced = {
            form: (trace, executable)
            for form, (trace, executable) in self._traced.items()
            if trace.move_on(broadcast, round)
        }
        self._fresh = _in_order(prefixed("memory", self.job.algorithm.init_memory(broadcast.x)))
        self._trace_for(self._fresh | prefixed("fact", facts_for(self.job.algorithm, broadcast.x)))

    def release(self) -> None:
        self._runtimes.clear()

    def is_current(self) -> bool:
        return self._graphs.are_current()

    def train(
        self,
        tasks: Sequence[Task],
        sent: Sent,
        accumulators: Sequence[Accumulator],
        in_threads: InThreads,
    ) -> None:
        alike: defaultdict[Hashable, list[Entry]] = defaultdict(list)
        draws, fresh = 0, _form(self._fresh | prefixed("fact", tasks[0].facts))
        for task in tasks:
            memory = self._remembered(task) if task.kept else self._fresh
            if task.facts:
                memory = memory | prefixed("fact", task.facts)
            draws += task.cost
            alike[_form(memory) if task.kept else fresh, draws // MAX_DRAWS].append((task, memory))
        runtimes = [
            self._runtimes[thread] for thread in range(max(1, len(accumulators) // self._team))
        ]
        for entries in alike.values():
            trace, executable = self._trace_for(entries[0][1])
            Worklist(self.job, trace, executable, self._feed, entries, len(runtimes)).work(
                runtimes, accumulators, in_threads
            )

    def _remembered(self, task: Task) -> State:
        memory = prefixed("memory", under("memory", task.kept)) or self._fresh
        return _in_order(memory | prefixed("buffer", under("buffer", task.kept)))

    def _trace_for(self, memory: State) -> tuple[RoundTrace, Executable]:
        """Returns the trace and the executable for clients whose memory is shaped like `memory`."""
        if (form := _form(memory)) not in self._traced:
            try:
                self._traced[form] = self._compiled(memory)
            except NoReport:
                self._reports = False
                self._traced[form] = self._compiled(memory)
        return self._traced[form]

    def _compiled(self, memory: State) -> tuple[RoundTrace, Executable]:
        """Traces a round, and compiles it unless its structure has been compiled before.

        A new structure is traced twice, to check that the algorithm's hooks do the same each time.
        """
        trace = self._trace(memory)
        if (executable := self._executables.get(trace.structure)) is None:
            if len(self._executables) == _MAX_STRUCTURES:
                raise Unsupported("the algorithm runs other operations in every round")
            # A first update may fill one of the algorithm's caches, which is a harmless change.
            stand_in_update(self.job.algorithm, *self._sent, 0.0)
            before, generators = PythonState(self.job.algorithm), GeneratorStates()
            is_same = self._trace(memory).is_same_as(trace) and not generators.have_moved()
            if not is_same or PythonState(self.job.algorithm) != before:
                raise Unsupported("the algorithm's hooks change Python values, or draw at random")
            executable = self._executables[trace.structure] = Executable(
                trace.structure, self._team
            )
        return trace, executable

    def _trace(self, memory: State) -> RoundTrace:
        broadcast, round = self._sent
        buffers = self._graphs.replica.local_buffers | broadcast.buffers
        given = buffers, memory, self._separate, self._reports
        # A trace is reused in later rounds only for a built-in algorithm, since a user's code may
        # have state that changes in between.
        if self._may_last and self._reports:
            try:
                return RoundTrace(self.job, broadcast, any_round(round), *given)
            except Unsupported:
                self._may_last = False
        return RoundTrace(self.job, broadcast, round, *given)


def _in_order(memory: State) -> State:
    """Returns `memory` sorted by name, and with contiguous tensors.

    A checkpoint restores memory in this order. Clients are grouped by `_form` and summed group by
    group, so another order could change the rounding after a resume.
    """
    return {name: memory[name].contiguous() for name in sorted(memory)}


def _form(memory: State) -> Hashable:
    """Returns a key that is equal for memories with the same names, shapes and dtypes."""
    return tuple((name, value.shape, value.dtype) for name, value in memory.items())
