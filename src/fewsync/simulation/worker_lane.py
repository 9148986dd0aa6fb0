"""The clients' side of a round, on one thread: start, step, finish and add up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Round, Worker
from fewsync.core.buffers import buffer_changes
from fewsync.core.state import State, prefixed, size_in_bytes, under
from fewsync.rounds.compress import codec_for
from fewsync.simulation.batches import Job, Order, single_steps, stacked_steps
from fewsync.simulation.engines.engine import Engine
from fewsync.simulation.examples import moved
from fewsync.simulation.options import Options
from fewsync.simulation.state import Version
from fewsync.simulation.totals import Column, Totals


def _first(stack: Worker, count: int) -> Worker:
    """The first workers of a stack, as views."""
    received, memory, state = (
        {name: value[:count] for name, value in part.items()}
        for part in (stack.received, stack.memory, stack.state)
    )
    return Worker(stack.x[:count], stack.y[:count], received, memory, stack.round, state)


def _updated(stack: Worker, first: Worker) -> Worker:
    """`stack`, with whatever steps have assigned to its `first` workers, and not done in place."""
    pairs = [(stack.y, first.y)]
    for whole, part in ((stack.state, first.state), (stack.memory, first.memory)):
        pairs += [(whole[name], value) for name, value in part.items()]
    for whole_value, value in pairs:
        if value.data_ptr() != whole_value.data_ptr():
            whole_value[: len(value)] = value
    return stack


class WorkerLane:
    def __init__(
        self, engine: Engine, algorithm: Algorithm, options: Options, check: Callable[[], None]
    ) -> None:
        self._engine, self._algorithm, self._options = engine, algorithm, options
        self._check_cancelled = check
        self._codec = codec_for(options.compression)
        self._device = engine.replica.device
        self._y = torch.empty(0)
        self.totals: Totals
        self.new_memories: dict[int, State]

    def begin_round(self, members: int, memories: Mapping[int, State]) -> None:
        self.totals = Totals(members, self._device)
        self._memories, self.new_memories = memories, {}

    def train(self, jobs: Sequence[Job], version: Version, round: Round) -> None:
        """Train one stack of clients, given longest first."""
        engine, augment, device = self._engine, self._options.augment, self._device
        order = Order(jobs)
        if engine.stacks:
            steps = stacked_steps(jobs, order, augment, device)
        else:
            steps = single_steps(jobs[0], order, augment, device)
        clipped: list[Tensor] = []
        if self._options.diagnostics:
            round = replace(round, on_clip=clipped.append)
        buffers = self._local(version.weights.buffers)
        engine.begin(buffers, len(jobs))
        worker = self._start(jobs, version, round)

        losses = torch.zeros(order.counts.T.shape, dtype=torch.float64, device=device)
        clips = torch.zeros_like(losses)
        notes = np.zeros((len(jobs), len(Column)))
        notes[:, Column.WEIGHT] = [job.weight for job in jobs]
        active, count = worker, len(jobs)
        for step in steps:
            self._check_cancelled()
            if len(step.counts) < count:  # Clients leave from the end as they run out of steps.
                count = len(step.counts)
                active = _first(_updated(worker, active), count)
            engine.advance(step)
            self._algorithm.step(active, engine)
            if engine.calls:
                losses[step.index, :count] = engine.loss
            if clipped:
                clips[step.index, :count] = torch.stack(clipped).mean(0)
                clipped.clear()
            notes[:count, Column.GRADIENTS] += engine.calls
        engine.settle()

        table = moved(torch.from_numpy(notes), device)
        counts = moved(torch.from_numpy(order.counts.T), device)
        table[:, Column.LOSS] = (losses * counts).sum(0) / counts.sum(0)
        table[:, Column.CLIPPED] = clips.sum(0) / counts.count_nonzero(0)
        self._finish(jobs, _updated(worker, active), buffers, table)

    def _local(self, state: Mapping[str, Tensor]) -> State:
        return {name: moved(value, self._device) for name, value in state.items()}

    def _start(self, jobs: Sequence[Job], version: Version, round: Round) -> Worker:
        x = moved(version.weights.x, self._device)
        shape = (len(jobs), len(x)) if self._engine.stacks else x.shape
        if self._y.shape != shape:  # Reusing it keeps the engine's views, and the cache, warm.
            self._y = x.new_empty(shape)
        memory: State = {}
        if fresh := self._algorithm.init_memory(x):
            each = [under("memory", self._memories.get(job.client, {})) or fresh for job in jobs]
            for name in fresh:
                rows = torch.stack([moved(one[name], self._device) for one in each])
                memory[name] = rows if self._engine.stacks else rows[0]
        return self._algorithm.start(self._y, x, self._local(version.received), memory, round)

    def _finish(self, jobs: Sequence[Job], worker: Worker, buffers: State, table: Tensor) -> None:
        def stacked(state: State) -> State:
            return state if self._engine.stacks else {n: v[None] for n, v in state.items()}

        sums: State = {}
        if self._options.diagnostics:
            sums = stacked({"travel": worker.y - worker.x})
            table[:, Column.SQUARED_DISTANCE] = sums["travel"].square().sum(1)
        upload = stacked(self._algorithm.finish(worker))
        before = [self._local(self._memories.get(job.client, {})) for job in jobs]
        residuals = [under("residual", memory) for memory in before]
        sent = sum(self._transmit(upload, name, residuals) for name in list(upload))
        table[:, Column.BYTES] = sent + size_in_bytes(buffers)

        now = stacked(self._engine.buffers())
        sums |= prefixed("upload", upload) | prefixed(
            "buffer",
            buffer_changes(
                {n: now[n] for n in buffers}, {n: b.expand_as(now[n]) for n, b in buffers.items()}
            ),
        )
        finite = self.totals.add([job.row for job in jobs], sums, table)

        memory = stacked(worker.memory)
        if memory or any(residuals):
            fresh = prefixed(
                "memory", self._algorithm.init_memory(worker.x.reshape(len(jobs), -1)[0])
            )
            for row, job in enumerate(jobs):
                new = prefixed("memory", {name: rows[row] for name, rows in memory.items()})
                new |= prefixed("residual", residuals[row])
                # A client whose update was left out keeps the state that it had.
                old = fresh | before[row]
                self.new_memories[job.client] = {
                    name: value.where(finite[row], old.get(name, 0)) for name, value in new.items()
                }

    def _transmit(self, upload: State, name: str, residuals: list[State]) -> int:
        """Replace one upload by what would arrive, and return the bytes that each client sends."""
        rows, codec = upload[name], self._codec
        if codec is None or not codec.applies_to(rows[0]):
            return rows.nbytes // len(rows)
        upload[name] = torch.empty_like(rows)
        for row, arrived, residual in zip(rows, upload[name], residuals, strict=True):
            wire = codec.encode(row, name, residual)
            arrived.copy_(codec.decode(wire)[: len(row)])
        return wire.nbytes
