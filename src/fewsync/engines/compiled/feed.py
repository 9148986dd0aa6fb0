"""For each step: its graph, and the addresses of its batch and its seed for dropout."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fewsync.core.state import is_dense
from fewsync.engines.batch import CPU
from fewsync.engines.compiled.gradient import FIRST_TENSOR, INDICES, SEED
from fewsync.engines.engine import Augment, Task
from fewsync.engines.examples import Examples, TensorExamples
from fewsync.engines.graphs import Graph, Graphs
from fewsync.engines.order import Order

TableOf = Callable[[Graph, bool], int]


class CallRows(NamedTuple):
    """Each is a table's address, and then the columns that it is given."""

    values: np.ndarray
    tensors: list[Tensor]
    """What they point to."""


class _Source(NamedTuple):
    row: tuple[int, ...]
    tensors: list[Tensor]
    aliases: list[Tensor]
    """They keep the memory at those addresses from being freed and used for something else."""


class Feed:
    def __init__(self, graphs: Graphs, augment: Augment | None) -> None:
        self._graphs, self._augment = graphs, augment
        self._kinds: dict[Hashable, int] = {}
        self._sources: WeakKeyDictionary[Examples, _Source] = WeakKeyDictionary()
        self._by_size: dict[tuple[int, int], Graph] = {}

    def sources(self, tasks: Sequence[Task]) -> np.ndarray | None:
        """For each task: a number for its kind of example, and its tensors' addresses.

        None unless compiled code can gather every batch by itself.
        """
        found = [self._source(task.examples) for task in tasks]
        return np.array(found) if all(found) and len({each[0] for each in found}) == 1 else None

    def _source(self, examples: Examples) -> tuple[int, ...]:
        # The tensors are the user's, who may give them other memory, so each round looks again.
        known = self._sources.get(examples)
        if known and tuple(map(Tensor.data_ptr, known.tensors)) == known.row[1:]:
            return known.row
        if self._augment or not isinstance(examples, TensorExamples) or examples.is_one_graph:
            return ()
        tensors = examples.whole.tensors
        is_as_read = [(x.shape, x.dtype) for x in tensors] == examples.as_read
        if not (is_as_read and all(is_dense(x) and x.is_contiguous() for x in tensors)):
            return ()
        kind = self._kinds.setdefault((examples.kind, examples.whole.target_key), len(self._kinds))
        row = kind, *map(Tensor.data_ptr, tensors)
        self._sources[examples] = _Source(row, tensors, [x.detach() for x in tensors])
        return row

    def gathered(
        self,
        tasks: Sequence[Task],
        sources: np.ndarray,
        order: Order,
        span: slice,
        table_of: TableOf,
    ) -> CallRows:
        owners, counts, kind = order.owners[span], order.counts[span], int(sources[0, 0])
        sizes = sorted(set(counts.tolist()))
        for size in sizes:
            if (kind, size) not in self._by_size:
                batch = tasks[0].examples.take(torch.zeros(size, dtype=torch.int64), 0)
                self._by_size[kind, size] = self._graphs.of(batch)
        graphs, which = [self._by_size[kind, n] for n in sizes], np.searchsorted(sizes, counts)
        seeds = order.forward_seeds(span) if any(graph.masks for graph in graphs) else None
        rows = np.zeros((len(owners), FIRST_TENSOR + sources.shape[1]), np.int64)
        rows[:, 0] = np.array([table_of(graph, True) for graph in graphs])[which]
        rows[:, 1 + INDICES] = order.examples.ctypes.data + 8 * order.places[span]
        rows[:, 1 + FIRST_TENSOR :] = sources[owners, 1:]
        return CallRows(rows, [] if seeds is None else [_seeded(rows, seeds)])

    def loaded(
        self, tasks: Sequence[Task], order: Order, span: slice, table_of: TableOf
    ) -> CallRows:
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
    """Points each row at its seed. Returns the seeds' memory, which the caller must keep."""
    rows[:, 1 + SEED] = seeds.ctypes.data + 8 * np.arange(len(seeds))
    return torch.from_numpy(seeds.view(np.int64))
