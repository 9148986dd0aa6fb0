"""Runs compiled programs. A runtime owns one client's working memory and team of cores."""

import ctypes
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewsync.engines.compiled.jit import address_of
from fewsync.engines.compiled.kernels.control import ABORTED, Driver
from fewsync.engines.compiled.kernels.function import FAULT, FIRST_OF_ROW, TEAM, WORKSPACE

_ROW_SLOTS = 1024


class Slots(dict[Hashable, int]):
    """Maps each key of memory to a slot in the table of base addresses, on demand."""

    def __missing__(self, memory: Hashable) -> int:
        return self.setdefault(memory, FIRST_OF_ROW + _ROW_SLOTS + len(self))


class Runtime:
    """Runs programs that were planned for `cores` cores. The calling thread is the first core."""

    def __init__(self, cores: int = 1) -> None:
        self._cores, self._team = cores, np.zeros(2 * ABORTED, np.int64)
        self._bases = np.zeros(2 * _ROW_SLOTS, np.int64)
        self._bases[TEAM] = self._team.ctypes.data
        self._workspace = torch.empty(0, dtype=torch.uint8)
        self._bound: dict[int, Tensor] = {}
        self._blocks: dict[Hashable, Tensor] = {}

    def block(self, name: Hashable, nbytes: int) -> Tensor:
        """Returns a buffer of at least `nbytes` bytes.

        The same `name` gets the same memory in every round, so that it stays in the cache.
        """
        if name not in self._blocks or self._blocks[name].nbytes < nbytes:
            self._blocks[name] = torch.empty(nbytes, dtype=torch.uint8)
        return self._blocks[name]

    def bind(self, slot: int, tensor: Tensor) -> None:
        """Points `slot` at the start of the tensor's storage, for the next `run` only."""
        if slot >= len(self._bases):
            self._bases = np.concatenate([self._bases, np.zeros(slot, np.int64)])
        self._bound[slot], self._bases[slot] = tensor, tensor.untyped_storage().data_ptr()

    def run(self, rows: np.ndarray, workspace: int) -> bool:
        """Runs one program for each row, and returns whether every index was in range.

        A row holds the address of a program's table, and then the address of each `Argument`.
        `workspace` is the number of bytes that the scratch buffers need. Other Python threads can
        run during the call.
        """
        assert rows.flags.c_contiguous
        assert rows.dtype == np.int64
        assert rows.shape[1] <= _ROW_SLOTS
        if workspace > len(self._workspace):
            self._workspace = torch.empty(workspace, dtype=torch.uint8)
        self._bases[WORKSPACE], self._bases[FAULT] = self._workspace.data_ptr(), 0
        is_in_range = self._run_team(rows) if self._cores > 1 else _run_core(rows, 0, self._bases)
        self._bound.clear()
        return is_in_range

    @cached_property
    def _others(self) -> ThreadPoolExecutor:
        # As on the first core's thread, values under 1e-38 count as zero.
        return ThreadPoolExecutor(self._cores - 1, "fewsync", torch.set_flush_denormal, (True,))

    def _run_team(self, rows: np.ndarray) -> bool:
        pool, cores = self._others, range(1, self._cores)
        self._team[:] = 0
        try:
            others = [pool.submit(_run_core, rows, core, self._bases.copy()) for core in cores]
            return all([_run_core(rows, 0, self._bases), *(each.result() for each in others)])
        except BaseException:  # After Ctrl-C, the others would wait for this core for ever.
            self._team[ABORTED] = 1
            pool.shutdown()
            del self._others
            raise


def _run_core(rows: np.ndarray, core: int, bases: np.ndarray) -> bool:
    _driver()((ctypes.c_int64 * 4)(rows.ctypes.data, *rows.shape, core), bases.ctypes.data)
    return not bases[FAULT]


@cache
def _driver() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address_of(Driver()))
