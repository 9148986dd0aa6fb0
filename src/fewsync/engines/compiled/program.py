"""Statements as a table of calls, and the one compiled loop that runs such tables."""

import ctypes
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewsync.engines.compiled.expressions import Constants, Temporary
from fewsync.engines.compiled.jit import address_of
from fewsync.engines.compiled.kernels.function import Function
from fewsync.engines.compiled.kernels.loops import FAULT, loop_call
from fewsync.engines.compiled.kernels.products import product_calls
from fewsync.engines.compiled.kernels.transforms import transform_call
from fewsync.engines.compiled.kernels.transposes import transpose_call
from fewsync.engines.compiled.passes import optimised, plan
from fewsync.engines.compiled.printing import as_text
from fewsync.engines.compiled.statements import Call, Loop, Product, Repeat, Statement, Transform

logger = logging.getLogger("fewsync.compiler")

# The slots of `bases`: nothing, for absolute addresses; the fault; the temporaries; a row's own.
_ABSOLUTE, _WORKSPACE, _FIRST_OF_ROW = 0, 2, 3
_ROW_SLOTS = 1024


@dataclass(frozen=True)
class Given:
    """Memory whose address stands in this column of each row, as a step's batch does."""

    column: int


def _calls(statement: Statement) -> Iterator[Call]:
    if isinstance(statement, Repeat):
        for each in statement.body:
            yield from _calls(each)
    elif isinstance(statement, Product):
        yield from product_calls(statement)
    elif isinstance(statement, Transform):
        yield transform_call(statement)
    else:
        yield (
            (transpose_call(statement) or loop_call(statement))
            if isinstance(statement, Loop)
            else statement
        )


class Program:
    """Its table holds the number of calls, and for each: the kernel, a length and arguments."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        statements = optimised(statements)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("fewsync: compiling\n%s", as_text(statements))
        groups = [list(_calls(statement)) for statement in statements]
        self._memories = [[v.memory for call in group for v in call.operands] for group in groups]
        places, self.workspace = plan(self._memories)
        self.bound: list[Hashable] = []
        """The memory that the caller provides."""
        parts, calls = [], 0
        for statement, group in zip(statements, groups, strict=True):
            entries = np.array([entry for call in group for entry in self._entries(call, places)])
            count = statement.count if isinstance(statement, Repeat) else 1
            turns = np.tile(entries, (count, 1, 1))
            turns[..., 0] += np.arange(count)[:, None] * entries[:, 1]
            parts.append(turns.reshape(-1, 3))
            calls += count * len(group)
        self._table, _, self._unlinked = np.concatenate([[[calls, 0, -1]], *parts]).T

    def _entries(self, call: Call, places: dict[Hashable, int]) -> list[tuple[int, int, int]]:
        """Each with what a turn of a `Repeat` adds, and which of `bound` it is the slot of."""
        length = 2 + 2 * len(call.operands) + len(call.integers)
        entries = [(address_of(call.kernel), 0, -1), (length, 0, -1)]
        for view in call.operands:
            memory, slot, start, bound = view.memory, _ABSOLUTE, 0, -1
            if isinstance(memory, Constants):
                start = memory.values.ctypes.data
            elif isinstance(memory, Temporary):
                slot, start = _WORKSPACE, places[memory]
            elif isinstance(memory, Given):
                slot = _FIRST_OF_ROW + memory.column
            else:
                self.bound += [memory] * (memory not in self.bound)
                bound = self.bound.index(memory)
            size = view.dtype.itemsize
            entries += [(slot, 0, bound), (start + view.offset * size, view.step * size, -1)]
        return entries + [(value, 0, -1) for value in call.integers]

    def linked(self, slot_of: Callable[[Any], int]) -> np.ndarray:
        """A table to run. It points into this program, which must outlive it."""
        slots = np.array([*map(slot_of, self.bound), 0])
        return np.ascontiguousarray(self._table + slots[self._unlinked])


class Slots(dict[Hashable, int]):
    """Numbers the memory that some programs share, as it is asked for."""

    def __missing__(self, memory: Hashable) -> int:
        return self.setdefault(memory, _FIRST_OF_ROW + _ROW_SLOTS + len(self))


class Machine:
    """One thread's addresses and temporaries."""

    def __init__(self) -> None:
        self._bases = np.zeros(2 * _ROW_SLOTS, np.int64)
        self._workspace = torch.empty(0, dtype=torch.uint8)
        self._held: dict[int, Tensor] = {}
        self._blocks: dict[Hashable, Tensor] = {}

    def block(self, name: Hashable, nbytes: int) -> Tensor:
        """Memory that is the same from round to round, and so stays in the cache."""
        if name not in self._blocks or self._blocks[name].nbytes < nbytes:
            self._blocks[name] = torch.empty(nbytes, dtype=torch.uint8)
        return self._blocks[name]

    def bind(self, slot: int, tensor: Tensor) -> None:
        """Points `slot` at the start of the tensor's storage, for the next `run` only."""
        if slot >= len(self._bases):
            self._bases = np.concatenate([self._bases, np.zeros(slot, np.int64)])
        self._held[slot], self._bases[slot] = tensor, tensor.untyped_storage().data_ptr()

    def run(self, rows: np.ndarray, workspace: int) -> bool:
        """Each row is a table's address, and then its `Given` ones. Returns whether all indices
        were in range. Other threads run meanwhile."""
        assert rows.flags.c_contiguous
        assert rows.dtype == np.int64
        assert rows.shape[1] <= _ROW_SLOTS
        if workspace > len(self._workspace):
            self._workspace = torch.empty(workspace, dtype=torch.uint8)
        self._bases[_WORKSPACE], self._bases[FAULT] = self._workspace.data_ptr(), 0
        arguments = (ctypes.c_int64 * 3)(rows.ctypes.data, *rows.shape)
        _driver()(arguments, self._bases.ctypes.data)
        self._held.clear()
        return not self._bases[FAULT]


@dataclass(frozen=True)
class _Driver:
    def code(self) -> str:
        f = Function()
        rows = f.convert("inttoptr", f.argument(), "ptr")
        count, width = f.argument(), f.argument()
        with f.loop(0, count) as number:
            row = f.offset(rows, "i64", f.mul(number.index, width))
            with f.loop(1, width) as column:
                slot = f.offset(f.bases, "i64", f.add(column.index, _FIRST_OF_ROW - 1))
                f.store(slot, f.load(f.offset(row, "i64", column.index), "i64"))
            table = f.load(row, "ptr")
            with f.loop(0, f.load(table, "i64"), 1, [f.offset(table, "i64", 1)]) as call:
                (entry,) = call.values
                kernel, arguments = f.load(entry, "ptr"), f.offset(entry, "i64", 2)
                f.emit(f"call void {kernel.name}({arguments}, {f.bases})", "void")
                length = f.load(f.offset(entry, "i64", 1), "i64")
                call.values = [f.offset(entry, "i64", length)]
        return f.code()


@cache
def _driver() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address_of(_Driver()))
