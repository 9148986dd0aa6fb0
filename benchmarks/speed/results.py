"""What was measured, the figures derived from it, and its JSON file."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.contenders import PEER_VARIANTS, Contender
from benchmarks.speed.measure import Run
from benchmarks.speed.workloads import Workload


@dataclass
class Entry:
    """One contender on one workload: a run a pass, or the reason for having none."""

    contender: Contender
    absence: str | None = None
    failed: bool = False
    runs: list[Run] = field(default_factory=list)

    @property
    def round_seconds(self) -> list[float]:
        return [seconds for run in self.runs for seconds in run.round_seconds]

    @property
    def median(self) -> float:
        return statistics.median(self.round_seconds)

    @property
    def quartiles(self) -> tuple[float, float]:
        lower, upper = np.percentile(self.round_seconds, [25, 75])
        return float(lower), float(upper)


@dataclass
class Comparison:
    """One workload's entries. They ran interleaved, so they compare with each other alone."""

    workload: Workload
    machine: str
    arrays: str  # the folder's name, which tells a real text from the generated one
    flops_per_round: float
    peak_flops: float
    entries: list[Entry]

    def fastest(self, *libraries: str) -> Entry | None:
        timed = (e for e in self.entries if e.runs and e.contender.library in libraries)
        return min(timed, key=lambda entry: entry.median, default=None)

    @property
    def fastest_peer(self) -> Entry | None:
        return self.fastest(*PEER_VARIANTS)

    @property
    def fewsync(self) -> Entry | None:
        """At its defaults. A forced engine never stands in for it, even a faster one."""
        default = Contender("fewsync")
        return next((e for e in self.entries if e.runs and e.contender == default), None)

    @property
    def failed(self) -> bool:
        return any(entry.failed for entry in self.entries)

    def share_of_peak(self, entry: Entry) -> float:
        return self.flops_per_round / entry.median / self.peak_flops


def save(comparisons: dict[str, Comparison], path: Path) -> None:
    saved = {name: asdict(comparison) for name, comparison in comparisons.items()}
    path.write_text(json.dumps(saved, indent=1) + "\n")


def load(path: Path) -> dict[str, Comparison]:
    saved = json.loads(path.read_text()) if path.exists() else {}
    return {name: _comparison(**fields) for name, fields in saved.items()}


def _comparison(workload: dict[str, Any], entries: list[dict[str, Any]], **rest: Any) -> Comparison:
    return Comparison(Workload(**workload), entries=[_entry(**each) for each in entries], **rest)


def _entry(contender: list[str], runs: list[dict[str, Any]], **rest: Any) -> Entry:
    return Entry(Contender(*contender), runs=[Run(**run) for run in runs], **rest)
