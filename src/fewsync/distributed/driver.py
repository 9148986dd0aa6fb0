"""When one rank's round opens and closes. Each rank is a client, and holds the server too."""

import logging
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, Round, Worker
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.ranks import Ranks
from fewsync.core.state import State, prefixed, under
from fewsync.distributed.closure import Closure, refuse_second_gradient
from fewsync.distributed.inner import InnerOptimizer
from fewsync.distributed.rates import GroupRate
from fewsync.distributed.transport import (
    Shapes,
    SyncError,
    Transport,
    failures_explained,
    shapes_of,
)
from fewsync.rounds.aggregate import Aggregator, Total, Update, check_same_shape, is_finite
from fewsync.rounds.client import Client
from fewsync.rounds.gradient import ModuleGradient
from fewsync.rounds.server import DIVERGED, FAILURES_TO_STOP, Server
from fewsync.rounds.weights import FlatWeights

logger = logging.getLogger("fewsync")


@dataclass(frozen=True)
class SyncStats:
    """One rank's totals since training began."""

    syncs: int = 0
    bytes_sent: int = 0
    """The size of its uploads, after compression, as the simulator counts them."""
    seconds_waiting: float = 0.0
    """Spent in syncs: waiting for slower ranks, compressing, sending and the server's step."""


class _Status(NamedTuple):
    """What ranks tell one another before they send anything large."""

    round: float
    counts: float
    failed: float
    finished: float
    shapes: float
    """A checksum of the update's names and shapes."""
    settings: list[float]


def _copied(state: State, device: torch.device | str) -> State:
    return {name: value.to(device, copy=True) for name, value in state.items()}


@dataclass
class Driver:
    algorithm: Algorithm
    model: nn.Module
    weights: FlatWeights
    inner: InnerOptimizer | None
    groups: Callable[[], Sequence[dict[str, Any]]]
    transport: Transport
    site: Ranks | None
    aggregator: Aggregator

    def __post_init__(self) -> None:
        self._lr, self._weight_decay = GroupRate(self.weights), GroupRate(self.weights)
        self.stats = SyncStats()
        # `ticks` also counts the round's skipped steps, so that ranks stay aligned.
        self.ticks = self._steps = self._failures = 0
        # As the last round that counted left them. The memory waits on the host.
        self._memory: State | None = None
        self._residuals: State = {}
        self._warned_of: set[str] = set()

    def start(self, buffers: State) -> None:
        self.server = Server.start(self.algorithm, self.weights.y.clone(), buffers)
        self._open_round()

    def round_length(self, sync_every: int) -> int:
        return min(sync_every, self.algorithm.step_limit(self._opening) or sync_every)

    def step(self, closure: Closure | None, scale: Tensor | None) -> None:
        """Step on the gradients that the parameters hold, which are too large by `scale`."""
        self._client.worker.round = round = self._round(self._settings())
        if self.inner is not None:
            self.inner.step(round, closure, scale)
        else:
            self.weights.pull()
            backward = closure.repeat if closure else refuse_second_gradient
            gradient = ModuleGradient(self.model, self.weights, backward, taken=True, scale=scale)
            self._client.step(gradient)
            self.weights.add_up_aliased_steps()
            self.weights.push()
        self._steps += 1

    def sync(self, finished: bool) -> bool:
        """End the round. Returns whether every rank has finished."""
        began = time.perf_counter()
        update, memory = self._close_round()
        statuses = self._gather_statuses(update, memory is not None, finished)
        # A rank that does not count sends zeros, with none of its past rounding errors.
        residuals = {} if memory is None else dict(self._residuals)
        counted = any(status.counts for status in statuses)
        stepped = self._step_server(update, statuses, residuals) if counted else None
        if stepped is not None:
            self._commit(stepped, memory, residuals)
        elif counted or any(status.failed for status in statuses):
            self._failures += 1
        del memory
        self._open_round()
        if all_finished := all(status.finished for status in statuses):
            self.show(self.server.x, {})  # `begin` may have moved each rank's model its own way.

        if self.server.x.is_cuda:
            torch.cuda.synchronize(self.server.x.device)
        seconds = self.stats.seconds_waiting + time.perf_counter() - began
        self.stats = replace(self.stats, syncs=self.stats.syncs + counted, seconds_waiting=seconds)
        if self._failures >= FAILURES_TO_STOP:
            self._failures = 0
            raise SyncError(DIVERGED)
        return all_finished

    def _open_round(self) -> None:
        """Begin at the server's model, with the memory of the last round that counted."""
        x, y = self.server.x, self.weights.y
        if self._memory is None:
            memory = self.algorithm.init_memory(x)
        else:
            memory = _copied(self._memory, x.device)
        self.ticks = self._steps = 0
        self._opening = round = self._round(self._settings())
        self._client = Client.start(self.algorithm, self.server.broadcast(round), y, memory, round)
        self.show(y, self.server.buffers)

    def _close_round(self) -> tuple[Update, State | None]:
        """The client's update and its new memory: empty and None if this rank does not count."""
        client, inner = self._client, self.inner
        del self._client  # This and the scratch space make room for the sum.
        self.weights.free_scratch()
        self.weights.pull()
        buffers = shared_buffers(self.model)
        if self.site is not None:  # DistributedDataParallel goes by its first rank's buffers.
            with failures_explained():
                self.site.copy_from_first(list(buffers.values()))
        if not self._steps:
            return {}, None
        self._warn_of_new_parameters()
        update = client.finish(buffers)
        averaged = inner.averaged_state(self._opening.number) if inner else {}
        if is_finite([*update.values(), *(value.to_dense() for value in averaged.values())]):
            return update, _copied(client.worker.memory, "cpu")
        if inner is not None:
            inner.clear_non_finite_state()
        return {}, None

    def _gather_statuses(self, update: Update, counts: bool, finished: bool) -> list[_Status]:
        shapes = zlib.crc32(str(shapes_of(update)).encode())
        own = [self.server.steps + 1, counts, self._steps > 0 and not counts, finished, shapes]
        rows = self.transport.gather_numbers([*own, *self._settings()])
        statuses = [_Status._make([*row[: len(own)], row[len(own) :]]) for row in rows]
        rounds = [int(status.round) for status in statuses]
        if len(set(rounds)) > 1:
            raise SyncError(f"The ranks are in rounds {rounds}. Resume all from the same step.")
        if failed := [rank for rank, status in enumerate(statuses) if status.failed]:
            self._warn(f"round {rounds[0]}: dropped ranks {failed}: NaN or infinite.")
        return statuses

    def _step_server(
        self, update: Update, statuses: Sequence[_Status], residuals: State
    ) -> Server | None:
        """The server after its step on all ranks' updates, if finite. Nothing is committed."""
        if len({status.shapes for status in statuses}) > 1:
            update = self._in_common_shapes(update)
        settings = [status.settings for status in statuses if status.counts]
        mean = Total(self._sum(update, residuals), len(settings)).mean()
        # A rank that has finished is behind in its schedule, and every server must step alike.
        round = self._round([fmean(column) for column in zip(*settings, strict=True)])
        round = replace(round, share=lambda: len(settings) / len(statuses))
        # A buffer that has gone, as a mask does in `prune.remove`, must not be put back.
        buffers = {n: b for n, b in self.server.buffers.items() if f"buffer/{n}" in mean}
        stepped = replace(self.server, buffers=buffers).step(mean, round)
        if stepped is None:
            self._warn(f"round {round.number}: the server's step was not finite.")
        return stepped

    def _commit(self, stepped: Server, memory: State | None, residuals: State) -> None:
        """`memory` is None if this rank's update had no part in the step."""
        self.server, self._failures = stepped, 0
        if self.inner is not None:
            counts = memory is not None
            self.inner.average(
                stepped.steps, counts, self.transport, lambda state: self._sum(state, residuals)
            )
        if memory is not None:
            self._memory, self._residuals = memory, residuals

    def _in_common_shapes(self, update: Update) -> Update:
        """`update`, in the order of all ranks, with zeros for what only others have."""
        common: Shapes = {}
        for shapes in self.transport.gather_objects(shapes_of(update)):
            for name, (size, dtype) in shapes.items():
                check_same_shape(name, common.setdefault(name, (size, dtype))[0], size)
        return {
            name: update.pop(name) if name in update else self.server.x.new_zeros(size, dtype=dtype)
            for name, (size, dtype) in common.items()
        }

    def _sum(self, tensors: State, residuals: State) -> State:
        """The sum over ranks. It empties `tensors`, so that they are freed once they are coded."""
        shapes = shapes_of(tensors)
        exact = {n: tensors.pop(n) for n in shapes if not n.startswith(("upload/", "inner/"))}
        message = self.aggregator.encode(tensors, residuals)
        message.exact.update(exact)
        tensors.clear()
        self.stats = replace(self.stats, bytes_sent=self.stats.bytes_sent + message.nbytes)
        return self.transport.sum(message, self.aggregator, shapes)

    def _warn_of_new_parameters(self) -> None:
        known = set(self.weights.parameters)
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and parameter not in known and name not in self._warned_of:
                self._warned_of.add(name)
                self._warn(
                    f"{name} was replaced or unfrozen after the optimizer was made, so it is not "
                    "synchronised. To change a parameter's values, assign to its data."
                )

    def _warn(self, text: str) -> None:
        if self.transport.ranks.rank == 0:
            logger.warning("fewsync: %s", text)

    def _settings(self) -> list[float]:
        """Each group's rate, and then each one's weight decay."""
        groups = self.groups()
        return [float(group.get(key) or 0) for key in ("lr", "weight_decay") for group in groups]

    def _round(self, settings: Sequence[float]) -> Round:
        groups = self.groups()
        lr = self._lr(groups, settings[: len(groups)])
        return Round(self.server.steps + 1, lr, self._weight_decay(groups, settings[len(groups) :]))

    @torch.no_grad()
    def show(self, y: Tensor, buffers: Mapping[str, Tensor]) -> None:
        """Put these weights into the model."""
        self.weights.y.copy_(y)
        self.weights.push()
        set_buffers(self.model, buffers)

    def state_dict(self) -> dict[str, Any]:
        server, worker, weights = self.server, self._client.worker, self.weights
        weights.pull()
        tensors = (
            {"x": server.x}
            | prefixed("buffers", server.buffers)
            | prefixed("server", server.state)
            | prefixed("residuals", self._residuals)
            | prefixed("worker/memory", worker.memory)
            | prefixed("worker/state", worker.state)
        )
        if self._steps:  # What the rank falls back on, should this round not count.
            tensors |= prefixed("memory", self._memory or {})
        # What `y` holds beyond half-precision parameters, which a model's state dict lacks.
        for position in weights.separate:
            view, parameter = weights.views[position], weights.parameters[position]
            if parameter.dtype != view.dtype:
                tensors[f"remainders/{position}"] = view - parameter.detach()
        progress = {"round": server.steps + 1, "ticks": self.ticks, "steps": self._steps}
        progress["failures"] = self._failures
        return {"tensors": tensors, "progress": progress, "stats": asdict(self.stats)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        algorithm, y, progress = self.algorithm, self.weights.y, saved["progress"]
        tensors = {name: tensor.to(y.device) for name, tensor in saved["tensors"].items()}
        self.weights.pull()
        for position, remainder in under("remainders", tensors).items():
            self.weights.views[int(position)].add_(remainder)
        self.stats, self._residuals = SyncStats(**saved["stats"]), under("residuals", tensors)
        self.ticks, self._steps = progress["ticks"], progress["steps"]
        self._failures = progress["failures"]

        x, state = tensors["x"], under("server", tensors)
        if self.inner is not None:  # Version 0.1 ran no hooks with one, so saved none of theirs.
            state = algorithm.init_server(x) | state
        self.server = Server(algorithm, x, under("buffers", tensors), state, progress["round"] - 1)
        self._opening = round = self._round(self._settings())
        sent = self.server.broadcast(round)
        memory, state = under("worker/memory", tensors), under("worker/state", tensors)
        if self.inner is not None and not memory | state:
            fresh = Client.start(algorithm, sent, y.clone(), algorithm.init_memory(x), round).worker
            memory, state = fresh.memory, fresh.state
        self._client = Client(algorithm, sent, Worker(x, y, sent.received, memory, round, state))
        kept = under("memory", tensors) if self._steps else memory
        self._memory = _copied(kept, "cpu") or None
