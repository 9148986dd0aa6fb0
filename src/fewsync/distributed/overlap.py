"""A sync that travels while training goes on, and how a worker takes it in when it lands.

With y₀ the worker's model at the sending, and x the server's new one, y = x + (y − y₀). A running
sum s with decay β, such as Adam's v, gains β^τ·(the mean − s₀) after τ steps. That is what it would
hold had it started from the mean, so v stays positive.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Worker
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.core.buffers import buffer_changes, changed_buffers
from fewsync.core.errors import InputError
from fewsync.core.state import State
from fewsync.distributed.moments import Moments
from fewsync.rounds.server import Broadcast

Value = TypeVar("Value")


class Sent(NamedTuple):
    """As they stood at the sending."""

    buffers: State
    moments: Moments


def in_background(function: Callable[[], Value], daemon: bool) -> Future[Value]:
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fewsync", daemon=daemon).start()
    return future


def check_can_overlap(algorithm: Algorithm) -> None:
    name, hooks = type(algorithm).__name__, {"start", "begin", "broadcast"}
    cls = next(c for c in type(algorithm).__mro__ if (hooks | {"can_overlap"}) & set(vars(c)))
    if algorithm.steps_on_server or not vars(cls).get("can_overlap"):
        raise InputError(
            f"{name} cannot take overlap=, since its workers need the server's answer to begin a "
            "round. A class whose workers do not may set can_overlap = True."
        )
    if isinstance(algorithm, LocalSteps):
        rule = algorithm.worker_rule()
        for entry in rule.init(torch.zeros(1)):
            if entry not in rule.decays() and algorithm.averages(entry, 0):
                raise InputError(
                    f"{name} cannot take overlap=: it averages {type(rule).__name__}'s {entry}, "
                    "which is not among that rule's decays."
                )


def move(algorithm: Algorithm, worker: Worker, broadcast: Broadcast, steps: int) -> None:
    """`worker` began `steps` ago from its own guess at `broadcast`."""
    worker.y.sub_(worker.x).add_(broadcast.x)
    decays = algorithm.worker_rule().decays() if isinstance(algorithm, LocalSteps) else {}
    for name, mean in broadcast.received.items():
        if name in decays and name in worker.received:
            share = decays[name] ** steps
            worker.state[name].add_(mean, alpha=share).sub_(worker.received[name], alpha=share)
    worker.x, worker.received = broadcast.x, broadcast.received


def moved_buffers(now: Mapping[str, Tensor], sent: State, shared: State) -> State:
    alike = {
        name: value
        for name, value in shared.items()
        if name in now and name in sent and now[name].shape == sent[name].shape == value.shape
    }
    moved = changed_buffers(alike, buffer_changes({name: now[name] for name in alike}, sent))
    for name, mean in alike.items():
        if mean.is_floating_point():  # A buffer's decay is unknown, and a variance must stay one.
            crossed = (moved[name] < 0) & (mean >= 0) & (now[name] >= 0)
            moved[name] = torch.where(crossed, mean, moved[name])
    return moved
