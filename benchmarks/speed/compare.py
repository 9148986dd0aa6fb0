"""Run one workload's contenders, interleaved."""

import os
import platform
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.speed.contenders import Contender
from benchmarks.speed.environments import environment_for
from benchmarks.speed.measure import RunFailedError, UnsupportedError, measure, measure_arithmetic
from benchmarks.speed.results import Comparison, Entry
from benchmarks.speed.runners.job import Job, cores


def compare(
    job: Job, contenders: dict[Contender, str | None], passes: int, cache: Path, logs: Path
) -> Comparison:
    entries = [Entry(contender, absence) for contender, absence in contenders.items()]
    libraries = {entry.contender.library for entry in entries if not entry.absence}
    pythons = {library: _python(library, job.device, cache) for library in sorted(libraries)}
    flops_per_round, peak_flops, device_name = measure_arithmetic(job, logs / "arithmetic.log")
    # fewsync's first run finds no kernels, and its later ones find that one's.
    with tempfile.TemporaryDirectory() as kernels, patch.dict(os.environ, FEWSYNC_CACHE=kernels):
        for index in range(passes):
            # There and back again, so that a machine that drifts favours nobody.
            for entry in reversed(entries) if index % 2 else entries:
                if not entry.absence:
                    outcome = _add_run(entry, pythons[entry.contender.library], job, logs)
                    print(f"{job.workload.name}, pass {index + 1}, {entry.contender}: {outcome}")

    machine = f"{device_name}, {cores()} CPU cores, Python {platform.python_version()}"
    return Comparison(job.workload, machine, job.arrays.name, flops_per_round, peak_flops, entries)


def _python(library: str, device: str, cache: Path) -> Path:
    environment = environment_for(library, device)
    return environment.install(cache) if environment else Path(sys.executable)


def _add_run(entry: Entry, python: Path, job: Job, logs: Path) -> str:
    """Record a run, or why there is none, and return a line for the terminal."""
    library, variant = entry.contender
    log = logs / f"{library}-{variant or 'default'}.log"
    try:
        run = measure(python, f"with_{library}", replace(job, variant=variant), log)
    except UnsupportedError as error:
        entry.absence = str(error)
        return f"n/a ({error})"
    except RunFailedError as error:
        entry.absence, entry.failed, entry.runs = f"failed with {error}", True, []
        return f"{entry.absence}; see {log}"
    entry.runs.append(run)
    return f"{statistics.median(run.round_seconds):.3g} s a round"
