"""A stack of clients at once. A small model's step is nearly all overhead, above all on a GPU, and
a stack pays that once for all its clients."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fewsync.algorithms.interface import Gradient, Round, Worker
from fewsync.core.state import State, is_dense
from fewsync.engines.batch import Batch, moved
from fewsync.engines.engine import Engine, InThreads, Job, Sent, Task, on_device
from fewsync.engines.graphs import Graph, Graphs
from fewsync.engines.order import MOST_DRAWS, Order
from fewsync.engines.randomness import draw_mask, forward_seed
from fewsync.engines.replay import Replay
from fewsync.engines.stacking import check_stacks
from fewsync.engines.tally import Steps, Tally
from fewsync.engines.trace import NoShortcut
from fewsync.engines.upload import finish_clients
from fewsync.rounds.client import Client
from fewsync.rounds.server import Broadcast


class BatchedEngine(Engine):
    name = "batched"

    def __init__(self, job: Job, stack: int) -> None:
        super().__init__(job)
        if any(isinstance(part, nn.RNNBase) for part in job.template.model.modules()):
            raise NoShortcut("recurrent layers have no form for a stack")
        self.stack = stack
        self._graphs = {device: Graphs(job.template, device) for device in job.devices}
        self._replays: dict[Graph, Replay] = {}

    def train(
        self, tasks: Sequence[Task], sent: Sent, tallies: Sequence[Tally], in_threads: InThreads
    ) -> None:
        stacks = self._stacks(tasks, len(tallies))
        in_threads(
            lambda thread, stack: self._train_stack(thread, stack, *sent, tallies[thread]),
            stacks,
            [sum(task.cost for task in stack) for stack in stacks],
        )

    def _stacks(self, tasks: Sequence[Task], threads: int) -> list[Sequence[Task]]:
        ordered = sorted(tasks, key=lambda task: (-task.steps, -task.examples.size))
        draws = sum(task.cost for task in tasks)
        count = max(-(-len(tasks) // self.stack), -(-draws // MOST_DRAWS))
        size = -(-len(tasks) // (count + -count % threads))
        return [ordered[start : start + size] for start in range(0, len(tasks), size)]

    def prepare(self, broadcast: Broadcast, round: Round) -> None:
        check_stacks(self.job.algorithm, broadcast, round)

    def is_current(self) -> bool:
        return all(graphs.are_current() for graphs in self._graphs.values())

    def _train_stack(
        self, thread: int, tasks: Sequence[Task], broadcast: Broadcast, round: Round, tally: Tally
    ) -> None:
        """`tasks` come longest first, and all end together. Those at work are then always the
        first rows, and the short batches that end a pass mostly fall in one step."""
        job, device, order = self.job, self.job.device(thread), Order(tasks)
        broadcast, longest = on_device(broadcast, device), tasks[0].steps
        clipped: list[Tensor] = []
        if job.diagnostics:
            round = replace(round, on_clip=clipped.append)
        client, buffers = self._start(tasks, broadcast, round)
        counts = np.zeros((len(tasks), longest), dtype=np.int64)
        for row, task in enumerate(tasks):
            counts[row, longest - task.steps :] = order.counts_of(row)
        steps = Steps(torch.from_numpy(counts), device)

        for step, active in enumerate(np.count_nonzero(counts, 0).tolist()):
            if job.cancelled.is_set():
                return
            gradient = _StackGradient(self._graphs[device], self._replays, buffers)
            for row, task in enumerate(tasks[:active]):
                own = step - longest + task.steps
                batch = task.load(order.indices(row, own), own, job.augment, device)
                gradient.add(batch, task.seed, own)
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
            tally,
        )

    def _start(self, tasks: Sequence[Task], sent: Broadcast, round: Round) -> tuple[Client, State]:
        each = [task.memory(self.job.algorithm, sent.x) for task in tasks]
        memory = {name: torch.stack([one[name] for one in each]) for name in each[0]}
        shared = {name: b.expand(len(tasks), *b.shape) for name, b in sent.buffers.items()}
        local = self._graphs[sent.x.device].replica.local_buffers
        every = [local | task.buffers(sent) for task in tasks]
        y = sent.x.new_empty(len(tasks), len(sent.x))
        if not all(map(is_dense, local.values())):
            raise NoShortcut("a buffer is sparse")
        client = Client.start(self.job.algorithm, sent._replace(buffers=shared), y, memory, round)
        return client, {name: torch.stack([one[name] for one in every]) for name in every[0]}


def _step_first(client: Client, count: int, gradient: Gradient) -> None:
    """A step of the first workers of a stack."""
    whole = client.worker
    if count == len(whole.y):
        client.step(gradient)
        return
    received, memory, state = (
        {name: value[:count] for name, value in part.items()}
        for part in (whole.received, whole.memory, whole.state)
    )
    first = Worker(whole.x[:count], whole.y[:count], received, memory, whole.round, state)
    Client(client.algorithm, client.broadcast, first).step(gradient)
    for rows, part in ((whole.state, first.state), (whole.memory, first.memory)):
        if rows.keys() != part.keys():
            raise NoShortcut("the algorithm adds to its state in mid-round")
        # What the step has assigned, and not changed in place.
        assigned = {n: v.clone() for n, v in part.items() if v.data_ptr() != rows[n].data_ptr()}
        for name, value in assigned.items():
            rows[name] = torch.cat([value, rows[name][count:]])


class _StackGradient(Gradient):
    """For one step. Clients whose batches have one form share a pass, so nothing is padded."""

    def __init__(self, graphs: Graphs, replays: dict[Graph, Replay], buffers: State) -> None:
        self._graphs, self._replays, self._buffers = graphs, replays, buffers
        self._batches: list[Batch] = []
        self._seeds: list[tuple[int, int]] = []
        self._alike: dict[Hashable, list[int]] = {}
        self.calls = 0
        self.losses: Tensor | None = None

    def add(self, batch: Batch, seed: int, step: int) -> None:
        self._alike.setdefault(batch.form, []).append(len(self._batches))
        self._batches.append(batch)
        self._seeds.append((seed, step))

    def __call__(self, at: Tensor) -> Tensor:
        layout = self._graphs.replica.weights.layout
        result, losses = torch.empty_like(at), at.new_empty(len(at))
        for rows in self._alike.values():
            graph = self._graphs.of(self._batches[rows[0]])
            if graph not in self._replays:
                self._replays[graph] = Replay(graph)
            is_run = rows[-1] - rows[0] == len(rows) - 1
            part = slice(rows[0], rows[-1] + 1) if is_run else moved(torch.tensor(rows), at.device)
            buffers = {name: self._buffers[name][part].clone() for name in graph.buffers}
            inputs = *layout.views(at[part]), *buffers.values(), *self._data(graph, rows, at)
            loss, *gradients = self._replays[graph](inputs)
            losses[part] = loss.to(losses.dtype)
            for view, value in zip(layout.views(result), graph.gradients, strict=True):
                view[part] = 0 if value is None else gradients.pop(0)
            # Only a step's first gradient may move the buffers.
            for name, buffer in buffers.items() if not self.calls else ():
                self._buffers[name][part] = buffer
        self.losses = losses if self.losses is None else self.losses
        self.calls += 1
        return result

    def _data(self, graph: Graph, rows: list[int], at: Tensor) -> list[Tensor]:
        columns = zip(*(self._batches[row].tensors for row in rows), strict=True)
        stacks = [torch.stack(column) for column in columns]
        for number, (value, keep) in enumerate(graph.masks, 1):
            seeds = (forward_seed(*self._seeds[row]) for row in rows)
            like = at.new_empty(0, dtype=value.dtype)
            stacks.append(
                torch.stack([draw_mask(s, number, value.shape, keep, like) for s in seeds])
            )
        return stacks
