"""The batched engine, which trains a stack of clients at once.

A small model's step is nearly all overhead, above all on a GPU. A stack pays that overhead once for
all its clients.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fewsync.adapters.batch import Batch, moved
from fewsync.adapters.examples import TensorExamples
from fewsync.adapters.python_state import PythonState
from fewsync.adapters.randomness import draw_masks, forward_seed
from fewsync.algorithms.interface import Gradient, Round, Worker
from fewsync.core.state import State, is_dense
from fewsync.engines.accumulator import Accumulator, Steps
from fewsync.engines.engine import Engine, InThreads, Job, Sent, Task, on_device
from fewsync.engines.graphs import Graph, Graphs
from fewsync.engines.order import MAX_DRAWS, Order
from fewsync.engines.replay import Replay
from fewsync.engines.stacking import check_stacks
from fewsync.engines.trace import Unsupported
from fewsync.engines.upload import finish_clients
from fewsync.rounds.client import Client
from fewsync.rounds.facts import with_facts
from fewsync.rounds.server import Broadcast


class BatchedEngine(Engine):
    """Trains up to `stack` clients at once, by replaying the model's trace under `torch.vmap`."""

    name = "batched"

    def __init__(self, job: Job, stack: int, max_operations: float) -> None:
        super().__init__(job)
        if any(isinstance(part, nn.RNNBase) for part in job.template.model.modules()):
            raise Unsupported("recurrent layers have no form for a stack")
        self.stack = stack
        self._graphs = {each: Graphs(job.template, each, max_operations) for each in job.devices}
        self.graphs = self._graphs[job.device(0)]
        self._replays: dict[Graph, Replay] = {}
        self._is_stock = PythonState(job.algorithm).is_stock
        self._is_known_to_stack = False

    def train(
        self,
        tasks: Sequence[Task],
        sent: Sent,
        accumulators: Sequence[Accumulator],
        in_threads: InThreads,
    ) -> None:
        stacks = self._stacks(tasks, len(accumulators))
        in_threads(
            lambda thread, stack: self._train_stack(thread, stack, *sent, accumulators[thread]),
            stacks,
            [sum(task.cost for task in stack) for stack in stacks],
        )

    def _stacks(self, tasks: Sequence[Task], threads: int) -> list[Sequence[Task]]:
        """Sorts the tasks, longest first, and cuts them into stacks for the threads to share."""
        ordered = sorted(tasks, key=lambda task: (-task.steps, -task.examples.size))
        draws = sum(task.cost for task in tasks)
        count = max(-(-len(tasks) // self.stack), -(-draws // MAX_DRAWS))
        size = -(-len(tasks) // (count + -count % threads))
        return [ordered[start : start + size] for start in range(0, len(tasks), size)]

    def prepare(self, broadcast: Broadcast, round: Round) -> None:
        if not self._is_known_to_stack:
            check_stacks(self.job.algorithm, broadcast, round)
            self._is_known_to_stack = self._is_stock  # A user's code may differ in a later round.

    def is_current(self) -> bool:
        return all(graphs.are_current() for graphs in self._graphs.values())

    def _train_stack(
        self,
        thread: int,
        tasks: Sequence[Task],
        broadcast: Broadcast,
        round: Round,
        accumulator: Accumulator,
    ) -> None:
        """Trains one stack of clients, whose `tasks` are sorted with the longest first.

        Shorter tasks start later, so that all end together. The active clients are then always the
        first rows, and the short batches that end an epoch mostly fall in the same step.
        """
        job, device = self.job, self.job.device(thread)
        loader = _Loader(job, tasks, device)
        broadcast = on_device(broadcast, device)
        clipped: list[Tensor] = []
        if job.diagnostics:
            round = replace(round, on_clip=clipped.append)
        client, buffers = self._start(tasks, broadcast, round)
        steps = Steps(torch.from_numpy(loader.counts), device)

        for step, active in enumerate(np.count_nonzero(loader.counts, 0).tolist()):
            if job.cancelled.is_set():
                return
            gradient = _StackGradient(self, loader.groups(step, active), buffers)
            _step_first(client, active, gradient)
            if gradient.losses is not None:
                steps.losses[:active, step] = gradient.losses
            if clipped:
                steps.clipped[:active, step] = torch.stack(clipped).mean(0)
                clipped.clear()
            steps.gradients[:active] += gradient.calls
        finish_clients(
            self.job,
            tasks,
            client,
            {name: buffers[name] for name in broadcast.buffers},
            steps,
            accumulator,
        )

    def differentiate(self, group: "_Group", at: Tensor, buffers: State) -> tuple[Tensor, Tensor]:
        """Returns the losses and the gradients of a group, and changes `buffers` in place."""
        graphs = self._graphs[at.device]
        graph = graphs.of(group.batch.map(lambda stack: stack[0]))
        if graph not in self._replays:
            self._replays[graph] = Replay(graph, graphs.replica.weights.layout)
        seeds = [forward_seed(*pair) for pair in group.steps] if graph.masks else []
        masks = [
            draw_masks(seeds, number, value.shape, keep, at.new_empty(0, dtype=value.dtype))
            for number, (value, keep) in enumerate(graph.masks, 1)
        ]
        # A model may change its input in place, and a step may ask for a second gradient.
        batch = map(torch.clone, group.batch.tensors)
        inputs = [*(buffers[name] for name in graph.buffers), *batch, *masks]
        return self._replays[graph](at, inputs)

    def _start(self, tasks: Sequence[Task], sent: Broadcast, round: Round) -> tuple[Client, State]:
        each = [task.memory(self.job.algorithm, sent.x) for task in tasks]
        memory = {name: torch.stack([one[name] for one in each]) for name in each[0]}
        shared = {name: b.expand(len(tasks), *b.shape) for name, b in sent.buffers.items()}
        local = self._graphs[sent.x.device].replica.local_buffers
        every = [local | task.buffers(sent) for task in tasks]
        y = sent.x.new_empty(len(tasks), len(sent.x))
        if not all(map(is_dense, local.values())):
            raise Unsupported("a buffer is sparse")
        facts = {name: torch.stack([task.facts[name] for task in tasks]) for name in tasks[0].facts}
        round = with_facts(round, {name: moved(value, y.device) for name, value in facts.items()})
        client = Client.start(self.job.algorithm, sent._replace(buffers=shared), y, memory, round)
        return client, {name: torch.stack([one[name] for one in every]) for name in every[0]}


def _step_first(client: Client, count: int, gradient: Gradient) -> None:
    """Takes one step for the first `count` workers of a stack."""
    whole = client.worker
    if count == len(whole.y):
        client.step(gradient)
        return
    received, memory, state, facts = (
        {name: value[:count] for name, value in part.items()}
        for part in (whole.received, whole.memory, whole.state, whole.round.facts)
    )
    round = with_facts(whole.round, facts)
    first = Worker(whole.x[:count], whole.y[:count], received, memory, round, state)
    Client(client.algorithm, client.broadcast, first).step(gradient)
    for rows, part in ((whole.state, first.state), (whole.memory, first.memory)):
        if rows.keys() != part.keys():
            raise Unsupported("the algorithm adds to its state in mid-round")
        # These are the entries that the step replaced, instead of changing them in place.
        assigned = {n: v.clone() for n, v in part.items() if v.data_ptr() != rows[n].data_ptr()}
        for name, value in assigned.items():
            rows[name] = torch.cat([value, rows[name][count:]])


class _Group(NamedTuple):
    """The clients whose batches have the same form in one step, and so run together unpadded."""

    rows: slice | Tensor
    batch: Batch
    """The clients' batches, stacked along a new first axis."""
    steps: list[tuple[int, int]]
    """Each client's seed, and the number of the step within that client's task."""


class _Loader:
    """Loads the batches of a stack.

    If the clients' data are plain tensors, their examples are concatenated once. One gather then
    serves a step, however many clients there are.
    """

    def __init__(self, job: Job, tasks: Sequence[Task], device: torch.device) -> None:
        self._job, self._tasks, self._device = job, tasks, device
        self._order = order = Order(tasks)
        self._delays = tasks[0].steps - np.diff(order.first)
        columns = np.arange(len(order.owners)) - (order.first[:-1] - self._delays)[order.owners]
        self.counts = np.zeros((len(tasks), tasks[0].steps), dtype=np.int64)
        """The size of each client's batch at each step of the stack."""
        self.counts[order.owners, columns] = order.counts
        self._joined = None if job.augment else self._join()

    def _join(self) -> tuple[Batch, np.ndarray] | None:
        """Returns the concatenated examples, and the row among them of each of `Order.examples`.

        Returns None if the clients' data cannot be concatenated.
        """
        sets = [t.examples for t in self._tasks if isinstance(t.examples, TensorExamples)]
        kinds = {(examples.kind, examples.whole.target_key) for examples in sets}
        if len(sets) < len(self._tasks) or len(kinds) > 1 or any(e.is_one_graph for e in sets):
            return None
        order, parts, start = self._order, [], 0
        places = np.empty_like(order.examples)
        for row, examples in enumerate(sets):
            last = order.first[row + 1] - 1
            span = slice(order.offsets[order.first[row]], order.offsets[last] + order.counts[last])
            whole, indices = examples.whole, order.examples[span]
            if len(indices) < examples.size:  # Copy only what this round uses.
                whole = examples.take(torch.from_numpy(indices), 0)
                indices = np.arange(len(indices))
            places[span] = start + indices
            start += min(len(indices), examples.size)
            parts.append([moved(tensor, self._device) for tensor in whole.tensors])
        if not all(map(is_dense, parts[0])):
            return None
        return sets[0].whole.holding(map(torch.cat, zip(*parts, strict=True))), places

    def groups(self, step: int, active: int) -> list[_Group]:
        """Returns the batches of the first `active` clients at `step`, grouped by their form."""
        order, own = self._order, step - self._delays[:active]
        if self._joined is None:
            return self._loaded(own)
        joined, places = self._joined
        groups = []
        for count in np.unique(self.counts[:active, step]).tolist():
            rows = np.flatnonzero(self.counts[:active, step] == count)
            starts = order.offsets[order.first[rows] + own[rows]]
            indices = torch.from_numpy(places[starts[:, None] + np.arange(count)])
            flat = moved(indices.flatten(), self._device)
            stacks = [x.index_select(0, flat).unflatten(0, indices.shape) for x in joined.tensors]
            groups.append(self._group(rows.tolist(), joined.holding(stacks), own))
        return groups

    def _loaded(self, own: np.ndarray) -> list[_Group]:
        alike: dict[Hashable, dict[int, Batch]] = {}
        for row, step in enumerate(own.tolist()):
            indices = self._order.indices(row, step)
            batch = self._tasks[row].load(indices, step, self._job.augment, self._device)
            alike.setdefault(batch.form, {})[row] = batch
        groups = []
        for batches in alike.values():
            columns = zip(*(batch.tensors for batch in batches.values()), strict=True)
            stacked = next(iter(batches.values())).holding(map(torch.stack, columns))
            groups.append(self._group(list(batches), stacked, own))
        return groups

    def _group(self, rows: list[int], batch: Batch, own: np.ndarray) -> _Group:
        is_run = rows[-1] - rows[0] == len(rows) - 1
        part = slice(rows[0], rows[-1] + 1) if is_run else moved(torch.tensor(rows), self._device)
        seeds = (self._tasks[row].seed for row in rows)
        return _Group(part, batch, list(zip(seeds, own[rows].tolist(), strict=True)))


class _StackGradient(Gradient):
    """Computes the gradients of a whole stack for one step."""

    def __init__(self, engine: BatchedEngine, groups: list[_Group], buffers: State) -> None:
        self._engine, self._groups, self._buffers = engine, groups, buffers
        self.calls = 0
        self.losses: Tensor | None = None
        """The losses that came with the first gradient."""

    def __call__(self, at: Tensor) -> Tensor:
        if len(self._groups) == 1:
            losses, result = self._of_group(self._groups[0], at)
        else:
            losses, result = at.new_empty(len(at)), torch.empty_like(at)
            for group in self._groups:
                losses[group.rows], result[group.rows] = self._of_group(group, at)
        self.losses = losses if self.losses is None else self.losses
        self._latest_losses = losses
        self.calls += 1
        return result

    @property
    def loss(self) -> Tensor:
        return self._latest_losses[:, None].clone() if self.calls else super().loss

    def _of_group(self, group: _Group, at: Tensor) -> tuple[Tensor, Tensor]:
        buffers = {name: buffer[group.rows].clone() for name, buffer in self._buffers.items()}
        outputs = self._engine.differentiate(group, at[group.rows], buffers)
        # Only a step's first gradient may change the buffers.
        for name, buffer in buffers.items() if not self.calls else ():
            self._buffers[name][group.rows] = buffer
        return outputs
