"""What a runner is told and what it reports, as two JSON files in the job's folder."""

import importlib.metadata
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

from benchmarks.speed import memory
from benchmarks.speed.workloads import Workload


@dataclass(frozen=True)
class Job:
    workload: Workload
    arrays: Path
    device: str
    variant: str = ""

    def save(self, folder: Path) -> None:
        (folder / "job.json").write_text(json.dumps(asdict(self), default=str))

    @classmethod
    def receive(cls) -> Self:
        saved = json.loads((Path(sys.argv[1]) / "job.json").read_text())
        workload = Workload(**saved.pop("workload"))
        return cls(workload, Path(saved.pop("arrays")), **saved)

    @property
    def parallel_clients(self) -> int:
        """One client a core, for the peers that have to be told."""
        return min(cores(), self.workload.cohort)


class Score(NamedTuple):
    test_accuracy: float
    test_loss: float


class Clock:
    """Every contender is timed alike: it calls `tick` at the end of each round."""

    def __init__(self, job: Job, wait_for_device: Callable[[], object] = lambda: None) -> None:
        self.ticks: list[float] = []
        self._rounds = job.workload.rounds
        self._wait_for_device = wait_for_device
        self._peak_bytes = 0

    def tick(self) -> None:
        self._wait_for_device()
        self.ticks.append(time.monotonic())
        if len(self.ticks) == self._rounds:
            self._peak_bytes = memory.own_peak_bytes()  # before evaluation can raise it

    def report(self, score: Score, *packages: str) -> None:
        if len(self.ticks) != self._rounds:
            raise RuntimeError(f"{len(self.ticks)} rounds ran, not {self._rounds}")
        versions = {name: importlib.metadata.version(name) for name in packages}
        reply(ticks=self.ticks, peak_bytes=self._peak_bytes, versions=versions, **score._asdict())


def reply(**report: object) -> None:
    (Path(sys.argv[1]) / "report.json").write_text(json.dumps(report))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
