"""The engine: it keeps the traces current, and the code for them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

from fewsync.adapters.batch import CPU
from fewsync.adapters.python_state import PythonState
from fewsync.algorithms.interface import Round
from fewsync.core.seeding import GeneratorStates
from fewsync.core.state import State, prefixed, under
from fewsync.engines.compiled.code import Code
from fewsync.engines.compiled.feed import Feed
from fewsync.engines.compiled.graphs import KernelGraphs
from fewsync.engines.compiled.hooks import Hooks, NoReport, Structure, any_round
from fewsync.engines.compiled.jit import check_compiler
from fewsync.engines.compiled.machine import Machine
from fewsync.engines.compiled.worklist import Entry, Worklist
from fewsync.engines.engine import Engine, InThreads, Job, Sent, Task
from fewsync.engines.order import MOST_DRAWS
from fewsync.engines.tally import Tally
from fewsync.engines.trace import NoShortcut
from fewsync.rounds.client import stand_in_update
from fewsync.rounds.server import Broadcast

_MOST_STRUCTURES = 32


class CompiledEngine(Engine):
    name = "compiled"
    allocates_each_step = False

    def __init__(self, job: Job, most_operations: float, team: int = 1) -> None:
        """`team` is the number of cores that share each client's steps."""
        super().__init__(job)
        if job.device(0) != CPU or job.template.autocast:
            raise NoShortcut("its kernels are for a CPU, in full precision")
        check_compiler()
        self.graphs = self._graphs = KernelGraphs(job.template, CPU, most_operations)
        self._feed = Feed(self._graphs, job.augment)
        self._codes: dict[Structure, Code] = {}
        self._team = team
        self._separate: set[str] = set()
        self._reports = job.uplink.codec is None
        self._machines: defaultdict[int, Machine] = defaultdict(partial(Machine, team))
        self._traced: dict[Hashable, tuple[Hooks, Code]] = {}
        self._may_last = PythonState(job.algorithm).is_stock

    def prepare(self, broadcast: Broadcast, round: Round) -> None:
        self._sent = broadcast, round
        self._traced = {
            form: (hooks, code)
            for form, (hooks, code) in self._traced.items()
            if hooks.move_on(broadcast, round)
        }
        self._fresh = _in_order(prefixed("memory", self.job.algorithm.init_memory(broadcast.x)))
        self._hooks_for(self._fresh)

    def release(self) -> None:
        self._machines.clear()

    def is_current(self) -> bool:
        return self._graphs.are_current()

    def train(
        self, tasks: Sequence[Task], sent: Sent, tallies: Sequence[Tally], in_threads: InThreads
    ) -> None:
        alike: defaultdict[Hashable, list[Entry]] = defaultdict(list)
        draws, fresh = 0, _form(self._fresh)
        for task in tasks:
            memory = self._remembered(task) if task.kept else self._fresh
            draws += task.cost
            alike[_form(memory) if task.kept else fresh, draws // MOST_DRAWS].append((task, memory))
        machines = [self._machines[thread] for thread in range(max(1, len(tallies) // self._team))]
        for entries in alike.values():
            hooks, code = self._hooks_for(entries[0][1])
            Worklist(self.job, hooks, code, self._feed, entries, len(machines)).work(
                machines, tallies, in_threads
            )

    def _remembered(self, task: Task) -> State:
        memory = prefixed("memory", under("memory", task.kept)) or self._fresh
        return _in_order(memory | prefixed("buffer", under("buffer", task.kept)))

    def _hooks_for(self, memory: State) -> tuple[Hooks, Code]:
        if (form := _form(memory)) not in self._traced:
            try:
                self._traced[form] = self._compiled(memory)
            except NoReport:
                self._reports = False
                self._traced[form] = self._compiled(memory)
        return self._traced[form]

    def _compiled(self, memory: State) -> tuple[Hooks, Code]:
        hooks = self._trace(memory)
        if (code := self._codes.get(hooks.structure)) is None:
            if len(self._codes) == _MOST_STRUCTURES:
                raise NoShortcut("the algorithm runs other operations in every round")
            stand_in_update(self.job.algorithm, *self._sent, 0.0)  # It may fill a cache.
            before, generators = PythonState(self.job.algorithm), GeneratorStates()
            is_same = self._trace(memory).is_same_as(hooks) and not generators.have_moved()
            if not is_same or PythonState(self.job.algorithm) != before:
                raise NoShortcut("the algorithm's hooks change Python values, or draw at random")
            code = self._codes[hooks.structure] = Code(hooks.structure, self._team)
        return hooks, code

    def _trace(self, memory: State) -> Hooks:
        broadcast, round = self._sent
        buffers = self._graphs.replica.local_buffers | broadcast.buffers
        given = buffers, memory, self._separate, self._reports
        # Only the library's own code is known to have no state that could change meanwhile.
        if self._may_last and self._reports:
            try:
                return Hooks(self.job, broadcast, any_round(round), *given)
            except NoShortcut:
                self._may_last = False
        return Hooks(self.job, broadcast, round, *given)


def _in_order(memory: State) -> State:
    """Sorted, as from a checkpoint: clients are grouped by their form, and added group by group."""
    return {name: memory[name].contiguous() for name in sorted(memory)}


def _form(memory: State) -> Hashable:
    return tuple((name, value.shape, value.dtype) for name, value in memory.items())
