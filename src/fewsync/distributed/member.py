"""One rank's part in training: a window of local steps, and the sync that ends it."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.buffers import buffer_changes, changed_buffers, shared_buffers
from fewsync.core.ranks import Ranks
from fewsync.core.state import State, prefixed, size_in_bytes, under
from fewsync.distributed.link import Link, SyncError, failures_explained
from fewsync.distributed.live_weights import LiveWeights
from fewsync.distributed.rates import GroupRate
from fewsync.distributed.stepping import Backward, Stepper
from fewsync.rounds.compress import Codec

logger = logging.getLogger("fewsync")

_FAILURES_TO_STOP = 5


@dataclass(frozen=True)
class SyncStats:
    """One rank's totals since training began."""

    syncs: int = 0
    bytes_sent: int = 0
    """The size of its uploads, after compression, as the simulator counts them."""
    seconds_waiting: float = 0.0
    """Spent in syncs: waiting for slower ranks, compressing, sending and the server's step."""


@dataclass
class Progress:
    round: int = 1
    ticks: int = 0
    """Calls of `step` in this window. A skipped step counts, so that ranks stay aligned."""
    steps: int = 0
    failures: int = 0


class _Report(NamedTuple):
    """What ranks tell one another before they send anything large."""

    round: float
    counts: float
    failed: float
    finished: float


@dataclass
class Member:
    algorithm: Algorithm
    model: nn.Module
    weights: LiveWeights
    stepper: Stepper
    groups: Callable[[], Sequence[dict[str, Any]]]
    ranks: Ranks
    site: Ranks | None
    link: Link
    codec: Codec | None

    def __post_init__(self) -> None:
        self._lr, self._weight_decay = GroupRate(self.weights), GroupRate(self.weights)
        self.progress, self.stats = Progress(), SyncStats()
        self._residuals: State = {}

    def start(self, buffers: State) -> None:
        self.x, self.buffers = self.weights.y.clone(), buffers
        self._server = self.stepper.init_server(self.x)
        self._open_window()

    def window_length(self, sync_every: int) -> int:
        return min(sync_every, self.algorithm.step_limit(self._opening) or sync_every)

    def step(self, backward: Backward) -> None:
        self.stepper.step(self._round(self._settings()), backward)
        self.weights.push()
        self.progress.steps += 1

    def sync(self, finished: bool) -> bool:
        """End the window. Returns whether every rank has finished."""
        began, progress = time.perf_counter(), self.progress
        upload, changes = self._upload()
        counts = upload is not None
        report = _Report(progress.round, counts, progress.steps > 0 and not counts, finished)
        rows = self.link.table([*report, *self._settings()])
        reports = [_Report(*row[: len(report)]) for row in rows]
        self._check(reports)

        settings = [row[len(report) :] for row, r in zip(rows, reports, strict=True) if r.counts]
        if workers := len(settings):
            exact = prefixed("buffer", changes)
            sums = self._total(prefixed("upload", upload or self.stepper.blank()), exact, counts)
            mean = {name: value.div_(workers) for name, value in sums.items()}
            self.stepper.share_state(self.link, counts, lambda a, b: self._total(a, b, counts))
            # A rank that has finished is behind in its schedule, and every server must step alike.
            round = self._round([fmean(column) for column in zip(*settings, strict=True)])
            round = replace(round, share=lambda: workers / self.ranks.size)
            self.algorithm.apply(self.x, self._server, under("upload", mean), round)
            self.buffers = changed_buffers(self.buffers, under("buffer", mean))
            progress.round += 1
        progress.ticks = progress.steps = 0
        self._open_window()
        if self.x.is_cuda:
            torch.cuda.synchronize(self.x.device)
        seconds = self.stats.seconds_waiting + time.perf_counter() - began
        self.stats = replace(
            self.stats, syncs=self.stats.syncs + bool(workers), seconds_waiting=seconds
        )
        return all(report.finished for report in reports)

    def _upload(self) -> tuple[State | None, State]:
        """The upload, or None if this rank does not count, and the buffers' changes."""
        if self.site is not None:  # DistributedDataParallel goes by its first rank's buffers.
            with failures_explained():
                self.site.copy_from_first(list(shared_buffers(self.model).values()))
        if self.progress.steps:
            upload = self.stepper.upload()
            changes = buffer_changes(shared_buffers(self.model), self.buffers)
            norms = [torch.linalg.vector_norm(value) for value in (upload | changes).values()]
            if torch.stack(norms).isfinite().all() and self.stepper.is_finite():
                return upload, changes
            self.stepper.forget()
        return None, buffer_changes(self.buffers, self.buffers)

    def _check(self, reports: Sequence[_Report]) -> None:
        rounds = [int(report.round) for report in reports]
        if len(set(rounds)) > 1:
            raise SyncError(f"The ranks are in rounds {rounds}. Resume all from the same step.")
        failed = [rank for rank, report in enumerate(reports) if report.failed]
        if failed and self.ranks.rank == 0:
            logger.warning(
                "fewsync: round %d: dropped ranks %s: NaN or infinite.", rounds[0], failed
            )
        if any(report.counts for report in reports):
            self.progress.failures = 0
        elif failed:
            self.progress.failures += 1
            if self.progress.failures >= _FAILURES_TO_STOP:
                self._open_window()
                raise SyncError(
                    f"{_FAILURES_TO_STOP} windows in a row gave only NaN or infinite updates. The "
                    "likely cause is a learning rate that is too high, or NaN in the data. The "
                    "model is back at the last sync."
                )

    def _total(self, compressible: State, exact: State, counts: bool) -> State:
        codec, sums, sent = self.codec, {}, 0
        exact = dict(exact)
        for name, values in compressible.items():
            if codec is None or not codec.applies_to(values):
                exact[name] = values
                continue
            rows = codec.encode(values, name, self._residuals if counts else {})
            sums[name] = self.link.sum_encoded(rows, codec, values)
            sent += rows.nbytes
        sent += size_in_bytes(exact)
        self.stats = replace(self.stats, bytes_sent=self.stats.bytes_sent + sent)
        return sums | self.link.sum(exact)

    def _settings(self) -> list[float]:
        """Each group's rate, and then each one's weight decay."""
        groups = self.groups()
        return [float(group.get(key) or 0) for key in ("lr", "weight_decay") for group in groups]

    def _round(self, settings: Sequence[float]) -> Round:
        groups = self.groups()
        lr = self._lr(groups, settings[: len(groups)])
        return Round(self.progress.round, lr, self._weight_decay(groups, settings[len(groups) :]))

    def _open_window(self) -> None:
        self._opening = self._round(self._settings())
        self.stepper.begin(self.x, self._server, self._opening)
        self.show(self.weights.y, self.buffers)

    @torch.no_grad()
    def show(self, y: Tensor, buffers: Mapping[str, Tensor]) -> None:
        """Put these weights into the model."""
        self.weights.y.copy_(y)
        self.weights.push()
        for name, value in buffers.items():
            self.model.get_buffer(name).copy_(value)

    def state_dict(self) -> dict[str, Any]:
        tensors = (
            {"x": self.x}
            | prefixed("buffers", self.buffers)
            | prefixed("server", self._server)
            | prefixed("residuals", self._residuals)
            | prefixed("worker", self.stepper.tensors())
            | {f"remainders/{p}": value for p, value in self.weights.remainders().items()}
        )
        return {"tensors": tensors, "progress": asdict(self.progress), "stats": asdict(self.stats)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        tensors = {name: t.to(self.weights.y.device) for name, t in saved["tensors"].items()}
        self.progress, self.stats = Progress(**saved["progress"]), SyncStats(**saved["stats"])
        self.x, self.buffers = tensors["x"], under("buffers", tensors)
        self._server, self._residuals = under("server", tensors), under("residuals", tensors)
        for position, remainder in under("remainders", tensors).items():
            self.weights.views[int(position)].add_(remainder)
        self._opening = self._round(self._settings())
        self.stepper.restore(self.x, self._server, self._opening, under("worker", tensors))
