"""Run one job in a fresh process and watch it from outside."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.speed import memory
from benchmarks.speed.runners.job import Job

REPOSITORY = Path(__file__).parents[2]

# Reading page tables slows the process that owns them, so it gets this share of the time at most.
SAMPLING_SHARE = 0.01
# Generous: it is there to end a hang, as when one of pfl's ranks dies and the rest wait.
SECONDS_ALLOWED_A_ROUND = 600


class UnsupportedError(Exception):
    """The contender declined the workload."""


class RunFailedError(Exception):
    """The runner crashed or hung."""


@dataclass(frozen=True)
class Run:
    round_seconds: list[float]  # from round 2 on
    seconds_to_first_round: float  # from the start of the process to the end of round 1
    peak_bytes: int
    test_accuracy: float
    test_loss: float
    versions: dict[str, str]


def measure(python: Path, module: str, job: Job, log: Path) -> Run:
    started = time.monotonic()  # one clock for all processes, so the runner's ticks compare
    report, samples = _execute(python, module, job, log)
    if "unsupported" in report:
        raise UnsupportedError(report["unsupported"])
    ticks = report["ticks"]
    in_training = [size for moment, size in samples if moment <= ticks[-1]]
    return Run(
        round_seconds=[end - start for start, end in itertools.pairwise(ticks)],
        seconds_to_first_round=ticks[0] - started,
        peak_bytes=max([report["peak_bytes"], *in_training]),
        test_accuracy=report["test_accuracy"],
        test_loss=report["test_loss"],
        versions=report["versions"],
    )


def measure_arithmetic(job: Job, log: Path) -> tuple[float, float, str]:
    """Return the FLOPs of a round, the device's peak FLOP/s, and the device's name."""
    report, _ = _execute(Path(sys.executable), "arithmetic", job, log)
    return report["flops_per_round"], report["peak_flops"], report["device_name"]


def _execute(
    python: Path, module: str, job: Job, log: Path
) -> tuple[dict[str, Any], list[tuple[float, int]]]:
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        job.save(Path(folder))
        process = subprocess.Popen(
            [python, "-m", f"benchmarks.speed.runners.{module}", folder],
            cwd=REPOSITORY,
            env=os.environ | _settings(job.device),
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            samples = _watch(process, SECONDS_ALLOWED_A_ROUND * job.workload.rounds)
        finally:
            # A worker left behind would take a core from the next contender.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if process.returncode != 0:
            raise RunFailedError(f"exit status {process.returncode}")
        return json.loads((Path(folder) / "report.json").read_text()), samples


def _watch(process: subprocess.Popen[bytes], time_limit: float) -> list[tuple[float, int]]:
    """Wait for the process, and return (moment, bytes) samples of it and its descendants."""
    deadline = time.monotonic() + time_limit
    root = psutil.Process(process.pid)
    samples = []
    while process.poll() is None and (moment := time.monotonic()) < deadline:
        cpu_before = time.process_time()
        # A lone process needs no sampling: it reports its exact peak.
        if descendants := root.children(recursive=True):
            samples.append((moment, memory.joint_bytes(p.pid for p in (root, *descendants))))
        time.sleep(max(0.1, (time.process_time() - cpu_before) / SAMPLING_SHARE))
    return samples


def _settings(device: str) -> dict[str, str]:
    return {
        # Naming the platform stops JAX from looking for TPUs; nothing may look for a cloud either.
        "JAX_PLATFORMS": device,
        "NO_GCE_CHECK": "true",
        "HF_HUB_OFFLINE": "1",
        "PFL_PYTORCH_DEVICE": device,
        "TQDM_DISABLE": "1",
        # True fp32 on a GPU, where the frameworks otherwise use TF32 in different places.
        "NVIDIA_TF32_OVERRIDE": "0",
        **({"JAX_DEFAULT_MATMUL_PRECISION": "highest"} if device == "cuda" else {}),
    }
