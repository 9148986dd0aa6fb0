"""Emits a program: compiles a plan's kernels, and writes its calls as a table of integers."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fewsync.engines.compiled.expressions import Argument, Constants, ScratchBuffer
from fewsync.engines.compiled.jit import address_of
from fewsync.engines.compiled.kernels.function import ABSOLUTE, FIRST_OF_ROW, WORKSPACE
from fewsync.engines.compiled.planning import Calls, Plan
from fewsync.engines.compiled.statements import Call


class Program:
    """A compiled plan, held as a table of integers that the `Driver` kernel runs.

    The table begins with the offset of each core's part. A part holds the number of its calls, and
    then an entry for each call: the kernel's address, the entry's length and the arguments.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self.workspace = plan, plan.workspace  # The plan owns the constants.
        self._bound: dict[Hashable, int] = {}
        """A number for each key of memory that the caller provides. `linked` gives the slots."""
        parts = [self._part(work) for work in plan.cores]
        starts = np.cumsum([len(parts), *map(len, parts[:-1])])
        head = [(start, 0, -1) for start in starts]
        self._table, _, self._unlinked = np.concatenate([head, *parts]).T

    def _part(self, work: list[Calls]) -> np.ndarray:
        rows = [np.array([[sum(len(calls) * count for calls, count in work), 0, -1]])]
        for calls, count in work:
            entries = np.array([entry for call in calls for entry in self._entries(call)])
            iterations = np.tile(entries, (count, 1, 1))
            iterations[..., 0] += np.arange(count)[:, None] * entries[:, 1]
            rows.append(iterations.reshape(-1, 3))
        return np.concatenate(rows)

    def _entries(self, call: Call) -> list[tuple[int, int, int]]:
        """Returns a triple for each integer of the call's entry in the table.

        A triple holds the integer, the amount that each iteration of a `BlockLoop` adds to it, and
        a number from `_bound` if the integer is a slot that is still to be linked, or else −1.
        """
        length = 2 + 2 * len(call.operands) + len(call.integers)
        entries = [(address_of(call.kernel), 0, -1), (length, 0, -1)]
        for view in call.operands:
            memory, slot, start, bound = view.memory, ABSOLUTE, 0, -1
            if isinstance(memory, Constants):
                start = memory.values.ctypes.data
            elif isinstance(memory, ScratchBuffer):
                slot, start = WORKSPACE, self._plan.offsets[memory]
            elif isinstance(memory, Argument):
                slot = FIRST_OF_ROW + memory.column
            else:
                bound = self._bound.setdefault(memory, len(self._bound))
            size = view.dtype.itemsize
            entries += [(slot, 0, bound), (start + view.offset * size, view.step * size, -1)]
        return entries + [(value, 0, -1) for value in call.integers]

    def linked(self, slot_of: Callable[[Any], int]) -> np.ndarray:
        """Returns a table that is ready to run, given the slot of each key of the caller's memory.

        The table points to this program's constants, so the program must outlive it.
        """
        slots = np.array([*map(slot_of, self._bound), 0])
        return np.ascontiguousarray(self._table + slots[self._unlinked])
