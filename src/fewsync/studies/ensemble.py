"""Runs many independent copies of one algorithm, side by side in one tensor."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Round, takes_uploads
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout
from fewsync.core.state import State
from fewsync.rounds.client import Client, FunctionGradient
from fewsync.rounds.server import Broadcast, Server

BatchGradient: TypeAlias = Callable[[Tensor], Tensor]
"""Maps the workers' models ``[M, ..., D]`` to one step's stochastic gradient, as a new tensor."""


class Ensemble:
    """A batch of independent runs, each with its own server and `workers` workers.

    `start`, ``[..., D]``, holds each run's initial weights. Algorithms reduce over the last axis
    only, so the runs never mix. `lr` may give each run its own learning rate. Workers have equal
    weight, and keep no state between rounds except what the server averages.
    """

    def __init__(
        self, algorithm: Algorithm, start: Tensor, workers: int = 1, lr: Tensor | None = None
    ) -> None:
        if algorithm.asks_for or takes_uploads(algorithm):
            raise InputError(
                f"{type(algorithm).__name__} tells clients apart, but a study's workers are alike."
            )
        x = start.clone(memory_format=torch.contiguous_format)
        layout = Layout({"x": x.shape[-1:]}, x.dtype)  # There is no model, and so no layers.
        self._server = Server.start(algorithm.with_layout(layout), layout, x, {})
        self._workers = workers
        self._lr = algorithm.lr if lr is None else lr

    @property
    def x(self) -> Tensor:
        return self._server.x

    @property
    def state(self) -> State:
        return self._server.state

    def round(
        self, batches: Iterable[BatchGradient], watch: Callable[[Tensor], None] | None = None
    ) -> None:
        """Takes a local step for each batch, and then the server's step.

        `watch` is called with the workers' models after each local step.
        """
        server, algorithm = self._server, self._server.algorithm
        round = Round(server.steps + 1, self._lr, algorithm.weight_decay, layout=server.layout)
        sent = server.broadcast(round)
        x = sent.x.expand(self._workers, *sent.x.shape)
        received = {name: v.expand(self._workers, *v.shape) for name, v in sent.received.items()}
        y = x.new_empty(x.shape)
        client = Client.start(algorithm, Broadcast(x, {}, received), y, {}, round)
        for batch in batches:
            client.step(FunctionGradient(batch))
            if watch:
                watch(y)
        mean = {name: worker_mean(value) for name, value in client.finish({}).items()}
        self._server = server.unchecked_step(mean, replace(round, clients=self._workers))

    def keep(self, rows: Tensor) -> None:
        """Drops all the runs but `rows`. Runs with their own learning rates are not supported."""
        state = {name: value[rows] for name, value in self.state.items()}
        self._server = replace(self._server, x=self.x[rows], state=state)


def worker_mean(stack: Tensor) -> Tensor:
    return stack[0] if len(stack) == 1 else stack.mean(0)


def normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


@contextmanager
def small_tensors() -> Iterator[None]:
    """Turns off autograd and extra threads, which cost more than the arithmetic at these sizes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(threads)
