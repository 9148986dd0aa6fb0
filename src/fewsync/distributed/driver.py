"""When one rank's rounds open and close. Each rank is a client, and holds the server too."""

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

from fewsync.algorithms.interface import Round
from fewsync.core.state import State, prefixed, under
from fewsync.distributed.client import Closed, LocalClient, storage_of
from fewsync.distributed.closure import Closure
from fewsync.distributed.exchange import Offer, Outcome, Shared, Status
from fewsync.distributed.flight import Flight
from fewsync.distributed.link import SyncError
from fewsync.distributed.overlap import in_background
from fewsync.distributed.pace import Pace
from fewsync.distributed.rates import GroupRate, settings_of_groups
from fewsync.rounds.aggregate import Total
from fewsync.rounds.server import DIVERGED, FAILURES_TO_STOP, Server

logger = logging.getLogger("fewsync")


@dataclass(frozen=True)
class SyncStats:
    """One rank's totals since training began."""

    syncs: int = 0
    bytes_sent: int = 0
    """The size of its uploads, after compression, as the simulator counts them."""
    seconds_waiting: float = 0.0
    """For which syncs held up training: for slower ranks, the link and the server's step."""


@dataclass
class Driver:
    client: LocalClient
    groups: Callable[[], Sequence[dict[str, Any]]]
    exchange: Callable[[Offer], Outcome]
    overlap: int
    pace: Pace | None

    def __post_init__(self) -> None:
        weights = self.client.weights
        self._lr, self._weight_decay = GroupRate(weights), GroupRate(weights)
        self.stats = SyncStats()
        # Ticks are the round's steps and its skipped steps, by which ranks stay aligned.
        self._ticks = self._failures = 0
        self._residuals: State = {}
        self._flight: Flight | None = None
        # For `pace`: since when training has run, and its seconds and ticks in this round.
        self._running_since, self._worked, self._timed_ticks = time.perf_counter(), 0.0, 0
        self._sending = 0.0

    @property
    def server(self) -> Server:
        return self.shared.server

    @property
    def steps(self) -> int:
        return self.shared.steps + (self._flight.ticks if self._flight else 0) + self._ticks

    def start(self, buffers: State) -> None:
        client = self.client
        self.shared = Shared(Server.start(client.algorithm, client.weights.y.clone(), buffers))
        self._open()

    def step(self, closure: Closure | None, scale: Tensor | None) -> None:
        self.client.step(self._round(), closure, scale)

    def tick(self, sync_every: int | str) -> None:
        """Count a step, taken or skipped, and land, send or sync if that is due."""
        self._ticks += 1
        self._timed_ticks += 1
        if self._flight is not None and self._ticks >= min(self.overlap, self._length(sync_every)):
            with self._waiting():
                self._land()
        if self._ticks >= self._length(sync_every):
            if self.overlap:
                with self._waiting():
                    self._send()
            else:
                self.sync(finished=False)

    def sync(self, finished: bool) -> bool:
        """End the round, and wait for its outcome. Returns whether every rank has finished."""
        with self._waiting():
            if self._flight is not None:
                self._land()
            try:
                all_finished = self._close_and_commit(finished)
            finally:  # After a failure too, the model is the last one that all ranks shared.
                self._ticks = 0
                self._open()
            if all_finished:  # `begin` may have moved each rank's model its own way.
                self.client.show(self.client.shared_weights(self.server), {})
        return all_finished

    def _length(self, sync_every: int | str) -> int:
        length = self.pace.length if self.pace else int(sync_every)
        return min(length, self.client.algorithm.step_limit(self._opening) or length)

    def _open(self) -> None:
        self._opening = self._round()
        self.client.open(self.server, self._opening)

    def _close_and_commit(self, finished: bool) -> bool:
        began, stepped = time.perf_counter(), self.client.steps > 0
        closed = self.client.close(self._opening)
        sent = time.perf_counter()
        outcome = self.exchange(self._offer(closed, stepped, finished))
        began += time.perf_counter() - sent
        if self._commit(outcome, closed.memory, began) and self.client.inner is not None:
            self.client.inner.assign(outcome.moments)
        return all(status.finished for status in outcome.statuses)

    def _send(self) -> None:
        began, stepped = time.perf_counter(), self.client.steps > 0
        following = replace(self._round(), number=self.server.steps + 2)
        closed, sent = self.client.close_and_go_on(self.server, self._opening, following)
        offer = self._offer(closed, stepped, finished=False)
        outcome = in_background(partial(self.exchange, offer), daemon=False)
        self._flight = Flight(outcome, sent, closed.memory, self._ticks)
        self._ticks, self._opening = 0, following
        self._sending = time.perf_counter() - began

    def _land(self) -> None:
        flight, self._flight = self._flight, None
        assert flight is not None
        self.client.weights.free_scratch()
        try:
            outcome = flight.outcome.result()
        except SyncError:
            self._open()
            raise
        began = time.perf_counter() - self._sending
        counted = any(status.counts for status in outcome.statuses)
        if self._commit(outcome, flight.memory, began) or not counted:
            self._opening = self._round()
            self.client.land(self.server, self._opening, flight.sent, outcome.moments)
        else:  # The steps since the sending went on from an update that the server could not take.
            self._open()

    def _offer(self, closed: Closed, stepped: bool, finished: bool) -> Offer:
        counts = closed.memory is not None
        status = Status(
            self.server.steps + 1, self._ticks, counts, stepped and not counts, finished
        )
        status = status._replace(settings=settings_of_groups(self.groups()))
        if self.pace is not None:
            if self._timed_ticks:
                self.pace.measured(step=self._worked / self._timed_ticks)
            status = status._replace(times=self.pace.times())
        self._worked, self._timed_ticks = 0.0, 0
        return Offer(self.shared, status, closed.update, closed.moments, self._residuals)

    def _commit(self, outcome: Outcome, memory: State | None, began: float) -> bool:
        """Step the server, if that is finite. `memory` is kept if this rank's update was in it."""
        statuses, shared = outcome.statuses, outcome.shared
        counted = [status for status in statuses if status.counts]
        failed = [name for name, one in zip(outcome.names, statuses, strict=True) if one.failed]
        stepped = self._stepped(shared.server, outcome, counted) if counted else None
        steps = shared.steps + int(max(status.ticks for status in statuses))
        self.shared = Shared(stepped or shared.server, steps, shared.version)
        self._residuals = outcome.residuals
        if stepped is not None:
            self._failures = 0
            if memory is not None and statuses[outcome.rank].counts:
                self.client.remember(memory)
        elif counted or failed:
            self._failures += 1
        if counted and stepped is None:
            self._residuals = {}  # They now hold the rounding errors of what was not taken.

        number = shared.server.steps + 1
        if failed and outcome.rank == 0:
            logger.warning(
                "fewsync: round %d: dropped %s: NaN or infinite.", number, ", ".join(failed)
            )
        if counted and stepped is None and outcome.rank == 0:
            logger.warning("fewsync: round %d: the server's step was not finite.", number)
        syncs, nbytes = self.stats.syncs + bool(counted), self.stats.bytes_sent + outcome.nbytes
        self.stats = replace(self.stats, syncs=syncs, bytes_sent=nbytes)
        if self.pace is not None:
            meeting, transfer = outcome.seconds
            if transfer:
                local = time.perf_counter() - began
                self.pace.measured(meeting=meeting, transfer=transfer, local=local)
            if statuses[0].times:
                self.pace.agree([status.times for status in statuses], outcome.rank)
        return stepped is not None

    def _stepped(self, server: Server, outcome: Outcome, counted: list[Status]) -> Server | None:
        mean = Total(outcome.sums, len(counted)).mean()
        # A rank that has finished is behind in its schedule, and every server must step alike.
        settings = [fmean(column) for column in zip(*(s.settings for s in counted), strict=True)]
        share = len(counted) / len(outcome.statuses)
        round = replace(self._round(settings), number=server.steps + 1, share=lambda: share)
        # A buffer that has gone, as a mask does in `prune.remove`, must not be put back.
        buffers = {n: b for n, b in server.buffers.items() if f"buffer/{n}" in mean}
        stepped = replace(server, buffers=buffers).step(mean, round)
        state = stepped.state if stepped else {}
        for name, value in state.items():
            if storage_of(value) == storage_of(self.client.weights.y):
                state[name] = value.clone()  # The sum was made in the local model.
        return stepped

    def _round(self, settings: Sequence[float] = ()) -> Round:
        groups = self.groups()
        settings = settings or settings_of_groups(groups)
        number = self.server.steps + 1 + (self._flight is not None)
        lr = self._lr(groups, settings[: len(groups)])
        return Round(number, lr, self._weight_decay(groups, settings[len(groups) :]))

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        began = self._clock()
        self._worked += began - self._running_since
        yield
        self._running_since = self._clock()
        seconds = self.stats.seconds_waiting + self._running_since - began
        self.stats = replace(self.stats, seconds_waiting=seconds)
        if self._failures >= FAILURES_TO_STOP:
            self._failures = 0
            self._open()
            raise SyncError(DIVERGED)

    def _clock(self) -> float:
        if self.server.x.is_cuda:
            torch.cuda.synchronize(self.server.x.device)
        return time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"stats": asdict(self.stats)}
        saved["tensors"] = self.shared.tensors() | self.client.tensors(self._flight is not None)
        if self._flight is None:
            saved["tensors"] |= prefixed("residuals", self._residuals)
        else:
            saved["flight"] = self._flight.state_dict(self.shared)
        saved["progress"] = {
            "round": self.server.steps + 1,
            "ticks": self._ticks,
            "steps": self.client.steps,
            "failures": self._failures,
            "shared_steps": self.shared.steps,
            "length": self.pace and self.pace.length,
        }
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        client, progress = self.client, saved["progress"]
        tensors = {
            name: value.to(client.weights.y.device) for name, value in saved["tensors"].items()
        }
        rounds, steps = progress["round"] - 1, progress["shared_steps"]
        self.shared = Shared.of(client.algorithm, tensors, rounds, steps)
        if client.inner is not None:  # Version 0.1 ran no hooks with one, so saved none of theirs.
            state = client.algorithm.init_server(self.server.x) | self.server.state
            self.shared = self.shared._replace(server=replace(self.server, state=state))
        self.stats, self._residuals = SyncStats(**saved["stats"]), under("residuals", tensors)
        self._ticks, self._failures = progress["ticks"], progress["failures"]
        if self.pace is not None:
            self.pace.length = progress.get("length") or self.pace.length
        if "flight" in saved:
            self._flight = Flight.loaded(saved["flight"], client.algorithm, self.shared)
        self._opening = self._round()
        client.load(tensors, progress["steps"], self.server, self._opening)
        if saved.get("from_last_sync"):
            if self._flight is not None:
                self._land()
            self._open()
