"""Compiles a traced round into programs: a client's start, its end, and a step for each graph."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fewsync.engines.compiled.expressions import dense
from fewsync.engines.compiled.gradient import (
    Frozen,
    GradientInputs,
    GraphStructure,
    descent,
    gradient,
)
from fewsync.engines.compiled.lowering import Location, Lowering
from fewsync.engines.compiled.planning import planned
from fewsync.engines.compiled.program import Program
from fewsync.engines.compiled.round_trace import DESCENT, GRADIENT, NoReport, Structure
from fewsync.engines.compiled.runtime import Runtime, Slots
from fewsync.engines.compiled.statements import Statement
from fewsync.engines.graphs import Graph
from fewsync.engines.trace import Operation, Unsupported, first_line

NUMBERS = "numbers"
"""The key of the memory that holds the Python floats of the traced round, such as rates."""


@dataclass(frozen=True)
class PersistentBuffer:
    """Names memory that lasts from one program to the next, such as a client's weights.

    Each thread has its own copy.
    """

    memory: int


def persistent_blocks(structure: Structure) -> set[int]:
    """Returns the blocks of memory that need a `PersistentBuffer`.

    Those are the blocks that more than one of the start, the step and the end use, and the blocks
    that Python reads afterwards. Blocks that the caller provides are left out.
    """
    uses: Counter[int] = Counter(structure.lasting)
    for part in structure[:3]:
        uses.update({v.memory for op in part for v in (*op.operands, *op.results) if v is not None})
    lasting = {memory for memory, count in uses.items() if count > 1} | structure.lasting
    return lasting - dict(structure.outside).keys()


@lru_cache(maxsize=1024)
def _program(
    structure: Structure, part: str, cores: int, graph: GraphStructure | None = None
) -> Program:
    """Compiles the "start", "step" or "end" of a traced round.

    The result is cached, so that runs of the same model, as in a comparison, share their programs.
    """
    try:
        return Program(planned(_lowered(structure, part, graph), cores))
    except Unsupported:
        raise
    except Exception as error:  # A gap in the compiler is no reason to stop a run.
        raise Unsupported(f"the compiler fails on it ({first_line(error)})") from error


def _lowered(structure: Structure, part: str, graph: GraphStructure | None) -> list[Statement]:
    """Returns the statements of one part of a round, with `graph` inlined for each gradient."""
    locations = {memory: Location(name) for memory, name in structure.outside}
    locations |= {
        memory: Location(PersistentBuffer(memory)) for memory in persistent_blocks(structure)
    }
    numbers = [dense(NUMBERS, (), torch.float64, at) for at in range(structure.numbers)]
    lowering = Lowering(structure.sizes, locations, numbers)
    operations: Iterable[Operation] = getattr(structure, part)
    for operation in operations:
        if operation.target not in (GRADIENT, DESCENT):
            lowering.lower([operation])
            continue
        if graph is None:
            raise Unsupported("the algorithm asks for a gradient after its step")
        at, buffers, loss, is_first, *others = lowering.decoded(operation.args)
        named = dict(zip(structure.buffers, buffers, strict=True))
        call = GradientInputs(at, named, loss, is_first)
        lower_graph = gradient if operation.target == GRADIENT else descent
        lowering.statements += lower_graph(graph, call, *others)
        for value in operation.written:
            lowering.wrote(lowering.view(value))
    return lowering.statements


class Executable:
    """The programs of one traced round, linked to the memory of one run.

    `start`, `end` and the result of `step` are addresses of the programs' tables. Each row that
    `run` takes begins with such an address.
    """

    def __init__(self, structure: Structure, cores: int = 1) -> None:
        self._structure, self._cores, self._slots = structure, cores, Slots()
        self.persistent_sizes = {
            memory: structure.sizes[memory] for memory in persistent_blocks(structure)
        }
        self._frozen: dict[Frozen, Tensor] = {}
        self._lock = threading.Lock()
        self._workspace = 0
        self._tables: list[tuple[Program, np.ndarray]] = []
        self._steps: dict[tuple[Graph, bool], int] = {}
        self.start = self._linked(_program(structure, "start", cores), {})
        try:
            self.end = self._linked(_program(structure, "end", cores), {})
        except Unsupported as reason:
            raise NoReport(str(reason)) from None

    def step(self, graph: Graph, gathers: bool) -> int:
        """Returns the address of the program for one step on `graph`, compiling it if need be.

        `gathers` is as in `GraphStructure`. Any thread may call this method.
        """
        with self._lock:
            if (graph, gathers) not in self._steps:
                program = _program(
                    self._structure, "step", self._cores, GraphStructure.of(graph, gathers)
                )
                constants = {value.memory: x for value, x in graph.trace.constants.items()}
                self._steps[graph, gathers] = self._linked(program, constants)
            return self._steps[graph, gathers]

    def run(self, runtime: Runtime, bound: Mapping[Hashable, Tensor], rows: np.ndarray) -> None:
        """Runs `rows` on `runtime`. `bound` gives the tensor for each key of memory."""
        with self._lock:
            for memory, tensor in (*bound.items(), *self._frozen.items()):
                runtime.bind(self._slots[memory], tensor)
        if not runtime.run(rows, self._workspace):
            raise Unsupported("an index or a probability is out of range")

    def _linked(self, program: Program, constants: dict[int, Tensor]) -> int:
        """Links `program` to this run's slots, keeps it alive, and returns its table's address."""

        def slot_of(memory: Hashable) -> int:
            if not isinstance(memory, Frozen):
                return self._slots[memory]
            tensor = constants[memory.memory]
            self._frozen[shared := Frozen(tensor.untyped_storage().data_ptr())] = tensor
            return self._slots[shared]

        table = program.linked(slot_of)
        self._tables.append((program, table))
        self._workspace = max(self._workspace, program.workspace)
        return table.ctypes.data
