"""Implements `overlap=`, which runs a sync during training and applies its result later.

Let y₀ be the worker's model when the sync started, and x the server's new model. When the result is
applied τ steps later, the model becomes y = x + (y − y₀). A running sum s with decay β, such as
Adam's v, gains β^τ·(the mean − s₀), where s₀ is the value that was sent. The sum then holds what it
would have held had it started from the mean, so v stays positive.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Worker, takes_uploads
from fewsync.algorithms.local_steps import LocalSteps, fitted
from fewsync.core.buffers import buffer_changes, changed_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout
from fewsync.core.state import State, prefixed, under
from fewsync.distributed.inner import InnerTensors
from fewsync.distributed.quorum import History
from fewsync.distributed.sync import GlobalState, SyncHeader, SyncResult
from fewsync.rounds.server import Broadcast

Value = TypeVar("Value")


class Snapshot(NamedTuple):
    """The buffers and the inner optimizer's state, as they were when the sync started."""

    buffers: State
    inner_tensors: InnerTensors


@dataclass
class PendingSync:
    """A sync that has started, and whose result has yet to be applied."""

    future: Future[SyncResult]
    sent: Snapshot
    memory: State | None
    """The client's memory, to keep if the server uses its update."""
    calls: int
    """The number of steps in the round that this sync ends."""

    def state_dict(self, global_state: GlobalState) -> dict[str, Any]:
        """Waits for the sync and returns its result to save, so that resuming sends nothing."""
        result = self.future.result()
        tensors = (
            prefixed("sums", result.sums)
            | prefixed("residuals", result.residuals)
            | prefixed("means", _named(result.inner_tensors))
            | prefixed("moments", _named(self.sent.inner_tensors))
            | prefixed("buffers", self.sent.buffers)
            | prefixed("memory", self.memory or {})
        )
        for rank, upload in enumerate(result.uploads):
            tensors |= prefixed(f"uploads/{rank}", upload)
        if result.global_state.server is not global_state.server:
            tensors |= prefixed("shared", result.global_state.tensors())
        return {
            "tensors": tensors,
            "statuses": [list(header) for header in result.headers],
            "shared": [result.global_state.server.steps, result.global_state.steps],
            "history": list(result.global_state.history),
            "names": result.names,
            "rank": result.rank,
            "nbytes": result.nbytes,
            "ticks": self.calls,
        }

    @classmethod
    def loaded(
        cls, saved: dict[str, Any], algorithm: Algorithm, global_state: GlobalState
    ) -> "PendingSync":
        device: torch.device = global_state.server.x.device
        tensors = {name: tensor.to(device) for name, tensor in saved["tensors"].items()}
        if healed := under("shared", tensors):
            global_state = GlobalState.of(
                algorithm, global_state.server.layout, healed, *saved["shared"]
            )
        global_state = global_state._replace(history=History(*saved["history"]))
        headers = [SyncHeader(*row) for row in saved["statuses"]]
        result = SyncResult(
            global_state, saved["rank"], saved["names"], headers, under("sums", tensors)
        )
        result.inner_tensors, result.nbytes = _slotted(under("means", tensors)), saved["nbytes"]
        result.residuals = under("residuals", tensors)
        if takes_uploads(algorithm):
            result.uploads = [under(f"uploads/{rank}", tensors) for rank in range(len(headers))]
        future: Future[SyncResult] = Future()
        future.set_result(result)
        sent = Snapshot(under("buffers", tensors), _slotted(under("moments", tensors)))
        return cls(future, sent, under("memory", tensors), saved["ticks"])


def _named(tensors: InnerTensors) -> State:
    return {f"{position}/{name}": value for (name, position), value in tensors.items()}


def _slotted(named: State) -> InnerTensors:
    return {(key.split("/", 1)[1], int(key.split("/")[0])): value for key, value in named.items()}


def in_background(function: Callable[[], Value], daemon: bool) -> Future[Value]:
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fewsync", daemon=daemon).start()
    return future


def check_can_overlap(algorithm: Algorithm, layout: Layout) -> None:
    """Raises an `InputError` if the algorithm cannot begin a round before the last sync ends."""
    name, hooks = type(algorithm).__name__, {"start", "begin", "broadcast"}
    cls = next(c for c in type(algorithm).__mro__ if (hooks | {"can_overlap"}) & set(vars(c)))
    needs_x = algorithm.steps_on_server or "full_loss" in algorithm.asks_for
    if needs_x or not vars(cls).get("can_overlap"):
        raise InputError(
            f"{name} cannot take overlap=, since its workers need the server's answer to begin a "
            "round. A class whose workers do not may set can_overlap = True."
        )
    if isinstance(algorithm, LocalSteps):
        rule = algorithm.worker_rule().with_layout(layout)
        for entry in rule.init(torch.zeros(layout.size if rule.needs_layout else 1)):
            if entry not in rule.decays() and algorithm.averages(entry, 0):
                raise InputError(
                    f"{name} cannot take overlap=: it averages {type(rule).__name__}'s {entry}, "
                    "which is not among that rule's decays."
                )


def move_worker(algorithm: Algorithm, worker: Worker, broadcast: Broadcast, steps: int) -> None:
    """Applies the formulas at the top of this file, for a sync that started `steps` ago."""
    worker.y.sub_(worker.x).add_(broadcast.x)
    decays = {}
    if isinstance(algorithm, LocalSteps):
        decays = fitted(algorithm.worker_rule(), algorithm).decays()
    for name, mean in broadcast.received.items():
        if name in decays and name in worker.received:
            share = decays[name] ** steps
            worker.state[name].add_(mean, alpha=share).sub_(worker.received[name], alpha=share)
    worker.x, worker.received = broadcast.x, broadcast.received


def moved_buffers(now: Mapping[str, Tensor], sent: State, shared: State) -> State:
    """Returns the server's buffers, plus this rank's change to them since the sync started."""
    alike = {
        name: value
        for name, value in shared.items()
        if name in now and name in sent and now[name].shape == sent[name].shape == value.shape
    }
    moved = changed_buffers(alike, buffer_changes({name: now[name] for name in alike}, sent))
    for name, mean in alike.items():
        # A buffer's decay is unknown, and a running variance must not go negative.
        if mean.is_floating_point():
            crossed = (moved[name] < 0) & (mean >= 0) & (now[name] >= 0)
            moved[name] = torch.where(crossed, mean, moved[name])
    return moved
