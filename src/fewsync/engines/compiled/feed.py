"""Makes the row for each step: the addresses of its program, its batch and its dropout seed."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fewsync.adapters.batch import CPU
from fewsync.adapters.examples import Examples, TensorExamples
from fewsync.core.state import is_dense
from fewsync.engines.compiled.gradient import FIRST_TENSOR, INDICES, SEED
from fewsync.engines.engine import Augment, Task
from fewsync.engines.graphs import Graph, Graphs
from fewsync.engines.order import Order

TableOf = Callable[[Graph, bool], int]


class CallRows(NamedTuple):
    """Rows for `Runtime.run`. Each holds a program's address, and then its arguments."""

    values: np.ndarray
    tensors: list[Tensor]
    """The tensors that the rows point to, which must stay alive while the rows run."""


class _Source(NamedTuple):
    kind: int
    addresses: tuple[int, ...]
    tensors: tuple[Tensor, ...]
    aliases: list[Tensor]
    """These keep the memory at `addresses` from being freed and reused."""


class Sources(NamedTuple):
    """The tensors from which compiled code gathers the batches of some tasks."""

    kind: int
    """A number that is equal for tasks whose examples have the same shapes and dtypes."""
    addresses: np.ndarray
    """The address of each of each task's tensors, as ``[tasks, tensors]``."""


class Feed:
    """Provides the batches for compiled steps.

    Where a client's data are plain tensors, compiled code gathers each batch by its indices.
    Otherwise Python loads the batches beforehand.
    """

    def __init__(self, graphs: Graphs, augment: Augment | None) -> None:
        self._graphs, self._augment = graphs, augment
        self._kinds: dict[Hashable, int] = {}
        self._sources: WeakKeyDictionary[Examples, _Source] = WeakKeyDictionary()
        self._by_size: dict[tuple[int, int], Graph] = {}

    def sources(self, tasks: Sequence[Task]) -> Sources | None:
        """Returns the tasks' tensors, or None if compiled code cannot gather every batch itself."""
        known = self._sources.get
        found = [known(task.examples) or self._source(task.examples) for task in tasks]
        if not all(found):
            return None
        kinds, addresses, tensors, _ = zip(*found, strict=True)
        # The user may have given these tensors other memory, so each round checks the addresses.
        now = list(map(Tensor.data_ptr, chain(*tensors)))
        if now != list(chain(*addresses)):
            for task in tasks:
                self._sources.pop(task.examples, None)
            return self.sources(tasks)
        if len(set(kinds)) > 1:
            return None
        return Sources(kinds[0], np.array(now).reshape(len(tasks), -1))

    def _source(self, examples: Examples) -> _Source | None:
        if self._augment or not isinstance(examples, TensorExamples) or examples.is_one_graph:
            return None
        tensors = tuple(examples.whole.tensors)
        is_as_read = [(x.shape, x.dtype) for x in tensors] == examples.as_read
        if not (is_as_read and all(is_dense(x) and x.is_contiguous() for x in tensors)):
            return None
        kind = self._kinds.setdefault((examples.kind, examples.whole.target_key), len(self._kinds))
        addresses, aliases = tuple(map(Tensor.data_ptr, tensors)), [x.detach() for x in tensors]
        source = self._sources[examples] = _Source(kind, addresses, tensors, aliases)
        return source

    def gathered(
        self,
        tasks: Sequence[Task],
        sources: Sources,
        order: Order,
        span: slice,
        table_of: TableOf,
    ) -> CallRows:
        """Returns rows for the steps in `span`, which gather their own batches from `sources`."""
        owners, counts, kind = order.owners[span], order.counts[span], sources.kind
        sizes = sorted(set(counts.tolist()))
        for size in sizes:
            if (kind, size) not in self._by_size:
                batch = tasks[0].examples.take(torch.zeros(size, dtype=torch.int64), 0)
                self._by_size[kind, size] = self._graphs.of(batch)
        graphs = [self._by_size[kind, size] for size in sizes]
        seeds = order.forward_seeds(span) if any(graph.masks for graph in graphs) else None
        rows = np.zeros((len(owners), 1 + FIRST_TENSOR + sources.addresses.shape[1]), np.int64)
        tables = np.array([table_of(graph, True) for graph in graphs])
        rows[:, 0] = tables[np.array(sizes).searchsorted(counts)]
        rows[:, 1 + INDICES] = order.examples.ctypes.data + 8 * order.offsets[span]
        rows[:, 1 + FIRST_TENSOR :] = sources.addresses[owners]
        return CallRows(rows, [] if seeds is None else [_seeded(rows, seeds)])

    def loaded(
        self, tasks: Sequence[Task], order: Order, span: slice, table_of: TableOf
    ) -> CallRows:
        """Loads the batches for `span` in Python, and returns rows that point to them."""
        lists, held = [], []
        for at, owner in enumerate(order.owners[span].tolist(), span.start):
            task, step = tasks[owner], at - int(order.first[owner])
            batch = task.load(order.indices(owner, step), step, self._augment, CPU)
            graph = self._graphs.of(batch)
            tensors = [x.contiguous() for x in batch.tensors]
            lists.append(
                [table_of(graph, False), *[0] * FIRST_TENSOR, *map(Tensor.data_ptr, tensors)]
            )
            held += tensors
        width = max(map(len, lists))
        rows = np.array([row + [0] * (width - len(row)) for row in lists], np.int64)
        return CallRows(rows, [*held, _seeded(rows, order.forward_seeds(span))])


def _seeded(rows: np.ndarray, seeds: np.ndarray) -> Tensor:
    """Points each row at its seed, and returns the seeds, which the caller must keep alive."""
    rows[:, 1 + SEED] = seeds.ctypes.data + 8 * np.arange(len(seeds))
    return torch.from_numpy(seeds.view(np.int64))
