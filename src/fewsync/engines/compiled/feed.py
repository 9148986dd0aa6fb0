"""For each step: its graph, and the addresses of its batch and its dropout masks."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fewsync.core.state import is_dense
from fewsync.engines.batch import CPU
from fewsync.engines.compiled.gradient import FIRST_TENSOR, INDICES
from fewsync.engines.engine import Augment, Task
from fewsync.engines.examples import Examples, TensorExamples
from fewsync.engines.graphs import Graph, Graphs
from fewsync.engines.order import Order
from fewsync.engines.randomness import draw_mask, forward_seed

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
        after, most = FIRST_TENSOR + sources.shape[1], max(len(graph.masks) for graph in graphs)
        rows = CallRows(np.zeros((len(owners), after + most), np.int64), [])
        rows.values[:, 0] = np.array([table_of(graph, True) for graph in graphs])[which]
        rows.values[:, 1 + INDICES] = order.examples.ctypes.data + 8 * order.places[span]
        rows.values[:, 1 + FIRST_TENSOR : after] = sources[owners, 1:]
        for at, owner in enumerate(owners.tolist() if most else ()):
            step = span.start + at - int(order.first[owner])
            masks = _masks(graphs[which[at]], tasks[owner], step)
            rows.values[at, after : after + len(masks)] = [mask.data_ptr() for mask in masks]
            rows.tensors.extend(masks)
        return rows

    def loaded(
        self, tasks: Sequence[Task], order: Order, span: slice, table_of: TableOf
    ) -> CallRows:
        lists, held = [], []
        for at, owner in enumerate(order.owners[span].tolist(), span.start):
            task, step = tasks[owner], at - int(order.first[owner])
            batch = task.load(order.indices(owner, step), step, self._augment, CPU)
            graph = self._graphs.of(batch)
            tensors = [*(x.contiguous() for x in batch.tensors), *_masks(graph, task, step)]
            lists.append(
                [table_of(graph, False), *[0] * FIRST_TENSOR, *map(Tensor.data_ptr, tensors)]
            )
            held += tensors
        width = max(map(len, lists))
        return CallRows(np.array([row + [0] * (width - len(row)) for row in lists], np.int64), held)


def _masks(graph: Graph, task: Task, step: int) -> list[Tensor]:
    seed = forward_seed(task.seed, step)
    return [
        draw_mask(seed, number, value.shape, keep, torch.empty(0, dtype=value.dtype))
        for number, (value, keep) in enumerate(graph.masks, 1)
    ]
