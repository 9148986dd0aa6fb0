"""Runs one rank's rounds: decides when each ends, syncs, and takes the server's step."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fewsync.algorithms.interface import Rate, Round, Upload
from fewsync.core.state import State, prefixed, under
from fewsync.core.transport import SyncError
from fewsync.distributed.auto_sync import AutoSync
from fewsync.distributed.client import LocalClient, LocalResult, storage_of
from fewsync.distributed.overlap import PendingSync, in_background
from fewsync.distributed.quorum import History
from fewsync.distributed.schedule import Schedule
from fewsync.distributed.sync import GlobalState, SyncHeader, SyncRequest, SyncResult
from fewsync.rounds.aggregate import Total
from fewsync.rounds.gradient import Closure
from fewsync.rounds.server import FAILURES_TO_STOP, Server, diverged
from fewsync.rounds.weights import FlatWeights

logger = logging.getLogger("fewsync")


def rates_and_decays(groups: Sequence[dict[str, Any]]) -> list[float]:
    """Returns the learning rates of all the groups, followed by their weight decays."""
    return [float(group.get(key) or 0) for key in ("lr", "weight_decay") for group in groups]


class GroupSetting:
    """Turns one setting's value in each group into a number if all agree, or else a flat vector."""

    def __init__(self, weights: FlatWeights) -> None:
        self._weights = weights
        self._positions = {parameter: i for i, parameter in enumerate(weights.parameters)}
        self._values: list[float] = []
        self._vector: Tensor | None = None

    def __call__(self, groups: Sequence[dict[str, Any]], by_group: Sequence[float]) -> Rate:
        values = [0.0] * len(self._positions)  # A parameter in no group stays where it is.
        for group, value in zip(groups, by_group, strict=True):
            for parameter in group["params"]:
                if parameter in self._positions:
                    values[self._positions[parameter]] = value
        if len(set(values)) == 1:
            return values[0]
        if self._vector is None:
            self._vector = self._weights.y.new_empty(self._weights.y.shape)
        if values != self._values:
            for view, value in zip(self._weights.layout.split(self._vector), values, strict=True):
                view.fill_(value)
            self._values = values
        return self._vector


@dataclass(frozen=True)
class SyncStats:
    """One rank's totals, which `LocalOptimizer.stats` describes."""

    syncs: int = 0
    bytes_sent: int = 0
    seconds_waiting: float = 0.0
    sites: tuple[str, ...] = ()


@dataclass
class Driver:
    """Counts one rank's steps, syncs when a round ends, and steps its copy of the server."""

    client: LocalClient
    groups: Callable[[], Sequence[dict[str, Any]]]
    synchronise: Callable[[SyncRequest], SyncResult]
    overlap: int
    auto: AutoSync | None
    schedule: Schedule | None
    """This is None if `steps` can never jump ahead, so that schedulers need no catching up."""

    def __post_init__(self) -> None:
        weights = self.client.weights
        self._lr, self._weight_decay = GroupSetting(weights), GroupSetting(weights)
        self.stats = SyncStats()
        # Calls of `step` in this round. Skipped steps count, so that ranks end a round together.
        self._calls = 0
        self._failures = 0
        self._residuals: State = {}
        self._pending: PendingSync | None = None
        # `auto` needs this round's training time, and the time spent starting an overlapped sync.
        self._training_since = time.perf_counter()
        self._seconds_training, self._timed_calls = 0.0, 0
        self._seconds_to_send = 0.0

    @property
    def server(self) -> Server:
        return self.global_state.server

    @property
    def steps(self) -> int:
        return self.global_state.steps + (self._pending.calls if self._pending else 0) + self._calls

    def is_at_server(self) -> bool:
        """Returns whether this rank's model is the one that every rank has."""
        client = self.client
        moved = self._calls or self._pending or client.personal
        return not moved and torch.equal(client.weights.y, self.server.x)

    def start(self, buffers: State) -> None:
        client = self.client
        server = Server.start(client.algorithm, client.layout, client.weights.y.clone(), buffers)
        self.global_state = GlobalState(server)
        self._start_round()

    def step(self, closure: Closure | None, scale: Tensor | None) -> None:
        self.client.step(self._current_round(), closure, scale)

    def count_step(self, sync_every: int | str) -> None:
        """Counts a step, taken or skipped, and starts or finishes a sync if one is due."""
        self._calls += 1
        self._timed_calls += 1
        if self._pending is not None and self._calls >= min(
            self.overlap, self._round_length(sync_every)
        ):
            with self._waiting():
                self._finish_overlapped_sync()
        if self._calls >= self._round_length(sync_every):
            if self.overlap:
                with self._waiting():
                    self._start_overlapped_sync()
            else:
                self.sync(finished=False)

    def sync(self, finished: bool) -> bool:
        """Ends the round and waits for the sync. Returns whether every rank has finished."""
        with self._waiting():
            idle = None
            if self._pending is not None:
                self._finish_overlapped_sync()
            elif not self.client.steps:
                idle = self.client.model_unless_shared(self.server)
            # Holding the old server through an ordinary sync would keep its tensors in memory.
            server = self.server if idle else None
            try:
                all_finished = self._sync_and_commit(finished)
            finally:  # After a failure too, the model is the last one that all ranks shared.
                self._calls = 0
                self._start_round()
            if idle and self.server is server and not idle[0].equal(self.client.weights.y):
                # The script loaded or clamped weights, and the server took no step, so keep them.
                self.client.set_model(*idle)
            elif all_finished:  # `begin` may have moved each rank's model its own way.
                self.client.set_model(self.client.shared_weights(self.server), {})
        return all_finished

    def _round_length(self, sync_every: int | str) -> int:
        length = self.auto.length if self.auto else int(sync_every)
        return min(length, self.client.algorithm.step_limit(self._round_at_start) or length)

    def _start_round(self) -> None:
        self._round_at_start = self._current_round()
        self.client.start_round(self.server, self._round_at_start)

    def _sync_and_commit(self, finished: bool) -> bool:
        began, stepped = time.perf_counter(), self.client.steps > 0
        local = self.client.end_round(self._round_at_start)
        sent = time.perf_counter()
        result = self.synchronise(self._request(local, stepped, finished))
        began += time.perf_counter() - sent  # `auto` times the transfer apart from the computing.
        if self._commit(result, local.memory, began) and self.client.inner is not None:
            self.client.inner.assign(result.inner_tensors)
        return all(header.finished for header in result.headers)

    def _start_overlapped_sync(self) -> None:
        began, stepped = time.perf_counter(), self.client.steps > 0
        following = replace(self._current_round(), number=self.server.steps + 2)
        local, sent = self.client.end_round_and_continue(
            self.server, self._round_at_start, following
        )
        request = self._request(local, stepped, finished=False)
        future = in_background(partial(self.synchronise, request), daemon=False)
        self._pending = PendingSync(future, sent, local.memory, self._calls)
        self._calls, self._round_at_start = 0, following
        self._seconds_to_send = time.perf_counter() - began

    def _finish_overlapped_sync(self) -> None:
        pending, self._pending = self._pending, None
        assert pending is not None
        self.client.weights.free_scratch()
        try:
            result = pending.future.result()
        except SyncError:
            self._start_round()
            raise
        began = time.perf_counter() - self._seconds_to_send
        counted = any(header.has_update for header in result.headers)
        if self._commit(result, pending.memory, began) or not counted:
            self._round_at_start = self._current_round()
            self.client.apply_sync(
                self.server, self._round_at_start, pending.sent, result.inner_tensors
            )
        else:  # The server's step was not finite, so the steps that built on it are dropped too.
            self._start_round()

    def _request(self, local: LocalResult, stepped: bool, finished: bool) -> SyncRequest:
        has_update = local.memory is not None
        header = SyncHeader(
            round=self.server.steps + 1,
            calls=self._calls,
            has_update=has_update,
            failed=stepped and not has_update,
            finished=finished,
            rates_and_decays=rates_and_decays(self.groups()),
            weight=self.client.facts.weight,
        )
        if self.auto is not None:
            if self._timed_calls:
                self.auto.measured(step=self._seconds_training / self._timed_calls)
            header = header._replace(times=self.auto.times())
        self._seconds_training, self._timed_calls = 0.0, 0
        place = self.schedule.place if self.schedule else None
        return SyncRequest(
            self.global_state, header, local.update, local.inner_tensors, self._residuals, place
        )

    def _commit(self, result: SyncResult, memory: State | None, began: float) -> bool:
        """Steps the server unless the result would not be finite, and returns whether it stepped.

        The client keeps `memory` only if its update was part of that step.
        """
        headers, before = result.headers, result.global_state
        counted = [header for header in headers if header.has_update]
        failed = [name for name, one in zip(result.names, headers, strict=True) if one.failed]
        stepped = self._server_step(before.server, result, counted) if counted else None
        steps = before.steps + int(max(header.calls for header in headers))
        self.global_state = before._replace(server=stepped or before.server, steps=steps)
        if self.schedule is not None and result.place is not None:
            self.schedule.adopt(result.place)
        self._residuals = result.residuals
        if stepped is not None:
            self._failures = 0
            if memory is not None and headers[result.rank].has_update:
                self.client.remember(memory)
        elif counted or failed:
            self._failures += 1
        if counted and stepped is None:
            self._residuals = {}  # The residuals now hold errors from a discarded step.

        number = before.server.steps + 1
        logs = result.rank == 0 and self.client.site.leads
        if failed and logs:
            logger.warning(
                "fewsync: round %d: dropped %s: NaN or infinite.", number, ", ".join(failed)
            )
        if counted and stepped is None and logs:
            logger.warning("fewsync: round %d: the server's step was not finite.", number)
        syncs, nbytes = self.stats.syncs + bool(counted), self.stats.bytes_sent + result.nbytes
        sites = tuple(n for n, one in zip(result.names, headers, strict=True) if one.has_update)
        sites = sites or self.stats.sites
        self.stats = replace(self.stats, syncs=syncs, bytes_sent=nbytes, sites=sites)
        if self.auto is not None:
            waited, transfer = result.seconds
            if transfer:
                local = time.perf_counter() - began
                self.auto.measured(headers=waited, transfer=transfer, local=local)
            if headers[0].times:
                self.auto.agree([header.times for header in headers], result.rank, logs)
        return stepped is not None

    def _server_step(
        self, server: Server, result: SyncResult, counted: list[SyncHeader]
    ) -> Server | None:
        mean = Total(result.sums, len(counted)).mean()
        # Average the rates of the ranks that count, so that every copy of the server takes the same
        # step. A rank that has finished is behind in its schedule.
        columns = zip(*(header.rates_and_decays for header in counted), strict=True)
        settings = [fmean(column) for column in columns]
        share = sum(one.weight for one in counted) / sum(one.weight for one in result.headers)
        round = replace(self._current_round(settings), number=server.steps + 1, share=lambda: share)
        round = replace(round, clients=len(result.headers))
        uploads = [
            Upload(rank, result.headers[rank].weight, upload)
            for rank, upload in enumerate(result.uploads)
            if result.headers[rank].has_update
        ]
        # A buffer that has gone, as a mask does in `prune.remove`, must not be put back.
        buffers = {n: b for n, b in server.buffers.items() if f"buffer/{n}" in mean}
        stepped = replace(server, buffers=buffers).step(mean, round, uploads)
        state = stepped.state if stepped else {}
        for name, value in state.items():
            if storage_of(value) == storage_of(self.client.weights.y):
                state[name] = value.clone()  # The sum reused the model's memory, which trains on.
        return stepped

    def _current_round(self, settings: Sequence[float] = ()) -> Round:
        groups = self.groups()
        settings = settings or rates_and_decays(groups)
        number = self.server.steps + 1 + (self._pending is not None)
        lr = self._lr(groups, settings[: len(groups)])
        decay = self._weight_decay(groups, settings[len(groups) :])
        return Round(number, lr, decay, layout=self.client.layout)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Times a part of a sync, and then raises a `SyncError` if the run keeps diverging."""
        began = self._clock()
        self._seconds_training += began - self._training_since
        yield
        self._training_since = self._clock()
        seconds = self.stats.seconds_waiting + self._training_since - began
        self.stats = replace(self.stats, seconds_waiting=seconds)
        if self._failures >= FAILURES_TO_STOP:
            self._failures = 0
            self._start_round()
            raise SyncError(diverged())

    def _clock(self) -> float:
        if not self.server.x.is_cpu:
            torch.accelerator.synchronize(self.server.x.device)
        return time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state to save, in which "ticks" is `_calls` and "flight" is `_pending`."""
        saved: dict[str, Any] = {"stats": asdict(self.stats)}
        own = self.client.tensors(pending=self._pending is not None)
        saved["tensors"] = self.global_state.tensors() | own
        if self._pending is None:
            saved["tensors"] |= prefixed("residuals", self._residuals)
        else:
            saved["flight"] = self._pending.state_dict(self.global_state)
        saved["progress"] = {
            "round": self.server.steps + 1,
            "ticks": self._calls,
            "steps": self.client.steps,
            "failures": self._failures,
            "shared_steps": self.global_state.steps,
            "history": list(self.global_state.history),
            "length": self.auto and self.auto.length,
        }
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        client, progress = self.client, saved["progress"]
        tensors = {
            name: value.to(client.weights.y.device) for name, value in saved["tensors"].items()
        }
        rounds, steps = progress["round"] - 1, progress["shared_steps"]
        loaded = GlobalState.of(client.algorithm, client.layout, tensors, rounds, steps)
        self.global_state = loaded._replace(history=History(*progress["history"]))
        self.stats, self._residuals = SyncStats(**saved["stats"]), under("residuals", tensors)
        self._calls, self._failures = progress["ticks"], progress["failures"]
        if self.auto is not None:
            self.auto.length = progress["length"] or self.auto.length
        if "flight" in saved:
            self._pending = PendingSync.loaded(saved["flight"], client.algorithm, self.global_state)
        self._round_at_start = self._current_round()
        client.load(tensors, progress["steps"], self.server, self._round_at_start)
        if saved.get("from_last_sync"):
            if self._pending is not None:
                self._finish_overlapped_sync()
            self._start_round()
