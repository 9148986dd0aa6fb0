"""The loop engine, which trains one client at a time through the user's module and `backward`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewsync.adapters.batch import Batch, moved
from fewsync.adapters.replica import Replica
from fewsync.algorithms.interface import Round, adds_to_loss
from fewsync.core.errors import FewsyncError, InputError
from fewsync.engines.accumulator import Accumulator, Stat, Steps
from fewsync.engines.channels_last import channels_last, gains_from_channels_last
from fewsync.engines.engine import Engine, InThreads, Job, Sent, Task, on_device
from fewsync.engines.order import Order
from fewsync.engines.per_example import PerExample
from fewsync.engines.private_gradient import PrivateGradient
from fewsync.engines.trace import Unsupported, first_line
from fewsync.engines.upload import finish_clients
from fewsync.rounds.client import Client
from fewsync.rounds.facts import with_facts
from fewsync.rounds.gradient import ModuleForward, ModuleGradient
from fewsync.rounds.server import Broadcast


class LoopEngine(Engine):
    """The reference engine, which runs the user's own code at every step.

    Args:
        tuned: If this is true, the engine is named "tuned", and on a CPU it runs convolutions
            channels-last where that should be faster.
        rows: This is the size of the largest batch, from which a tuned engine estimates the gain.
    """

    is_fast_path = False

    def __init__(self, job: Job, tuned: bool = False, rows: int = 0) -> None:
        super().__init__(job)
        self.name = "tuned" if tuned else "loop"
        may_reorder = tuned and job.device(0).type == "cpu" and not job.dp_sgd
        self.reorders = may_reorder and gains_from_channels_last(job.template, rows)
        """Whether convolutions run channels-last."""
        self._replicas: dict[int, Replica] = {}
        self._per_example = PerExample(job.template, job.augment)

    @property
    def needs_checks(self) -> bool:
        return self.reorders

    def train(
        self,
        tasks: Sequence[Task],
        sent: Sent,
        accumulators: Sequence[Accumulator],
        in_threads: InThreads,
    ) -> None:
        in_threads(
            lambda thread, task: self.train_client(thread, task, sent, accumulators[thread]),
            tasks,
            [task.cost for task in tasks],
        )

    def release(self) -> None:
        self._replicas.clear()

    def train_failed(
        self,
        tasks: Sequence[Task],
        sent: Sent,
        accumulators: Sequence[Accumulator],
        in_threads: InThreads,
    ) -> None:
        """Trains again the clients whose updates were not finite on a fast path."""
        weights = np.sum([t.stats.cpu().numpy()[:, Stat.WEIGHT] for t in accumulators], 0).tolist()
        if failed := [task for task in tasks if not weights[task.row]]:
            for accumulator in accumulators:
                accumulator.stats[[task.row for task in failed]] = 0
                for task in failed:
                    accumulator.kept.pop(task.row, None)
            self.train(failed, sent, accumulators, in_threads)

    def train_client(self, thread: int, task: Task, sent: Sent, accumulator: Accumulator) -> None:
        """Trains one client on this thread's replica, and adds its update to `accumulator`."""
        if thread not in self._replicas:
            self._replicas[thread] = Replica(self.job.template, self.job.device(thread))
        replica = self._replicas[thread]
        if self.job.template.is_stateful:
            del self._replicas[thread]
        try:
            self._train(
                replica, task, on_device(sent.broadcast, replica.device), sent.round, accumulator
            )
        except FewsyncError:
            raise
        except IndexError as error:
            raise InputError(
                f"A label or an index in {task.examples.name} is out of the model's range: {error}"
            ) from error
        except Exception as error:
            error.add_note(f"This happened while {task.examples.name} was training.")
            raise

    def have_changed(self) -> bool:
        """Returns whether training has changed Python values in any replica."""
        return any(replica.has_changed() for replica in self._replicas.values())

    def _train(
        self,
        replica: Replica,
        task: Task,
        broadcast: Broadcast,
        round: Round,
        accumulator: Accumulator,
    ) -> None:
        job, weights, order = self.job, replica.weights, Order([task])
        assert job.dp_sgd == (task.dp_sgd is not None)
        clipped: list[Tensor] = []
        if job.diagnostics:
            round = replace(round, on_clip=clipped.append)
        round = with_facts(round, {n: moved(v, replica.device) for n, v in task.facts.items()})
        replica.load_buffers(task.buffers(broadcast))
        memory = task.memory(self.job.algorithm, broadcast.x)
        client = Client.start(job.algorithm, broadcast, weights.y, memory, round)
        steps, gradients = Steps(torch.from_numpy(order.counts)[None], replica.device), 0
        private = None
        if job.dp_sgd:
            private = PrivateGradient(job.algorithm, self._per_example, replica, task)
            steps.losses.fill_(math.nan)  # No noise would cover a loss.
        for step in range(task.steps):
            if job.cancelled.is_set():
                return
            gradient = private or self._gradient(replica, task, order.indices(0, step), step)
            client.step(gradient)
            weights.add_up_aliased_steps()
            if gradient.first_loss is not None:
                steps.losses[0, step] = gradient.first_loss
            if clipped:
                steps.clipped[0, step] = torch.stack(clipped).mean(0)
                clipped.clear()
            gradients += gradient.calls
        weights.clear_gradients()
        if job.template.is_stateful:
            replica.take_reassigned()
        steps.gradients[0] = gradients if private is None else private.close()
        finish_clients(self.job, [task], client, replica.buffers(), steps, accumulator)

    def _gradient(self, replica: Replica, task: Task, indices: Tensor, step: int) -> ModuleGradient:
        batch, forward = task.load(indices, step, self.job.augment, replica.device), None
        if adds_to_loss(self.job.algorithm):
            run = partial(self._output, replica, batch, task.seed, step)
            pair = replica.widened(batch).pair()
            forward = ModuleForward(replica.module, replica.weights, pair, run)
        backward = partial(self._backward, replica, batch, task.seed, step)
        return ModuleGradient(replica.module, replica.weights, backward, forward=forward)

    def _output(self, replica: Replica, batch: Batch, seed: int, step: int) -> Any:
        with replica.acting(), self.job.template.randomness.of(seed, step, replica.device):
            return replica.forward(batch.map(torch.clone))[0]

    def _backward(self, replica: Replica, batch: Batch, seed: int, step: int) -> Tensor:
        draws = self.job.template.randomness.of(seed, step, replica.device)
        # A model may change its input in place, and a step may ask for a second gradient.
        batch = batch.map(torch.clone)
        if not self.reorders:
            return replica.backward(batch, draws)
        try:
            return replica.backward(batch, channels_last(draws))
        except RuntimeError as error:  # The plain layout will show whether the model is at fault.
            raise Unsupported(f"the model fails channels-last ({first_line(error)})") from error
