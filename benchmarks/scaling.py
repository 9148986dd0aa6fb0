"""The command's time and peak memory at ten times the usual clients, rows and rounds.

Run it with `python -m benchmarks.scaling`. It needs Linux, for the peak memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

USUAL = {"clients": 100, "rows": 50_000, "rounds": 100}
COLUMNS = 20


def write_table(path: Path, rows: int) -> None:
    values = np.random.default_rng(0).normal(size=(rows, COLUMNS))
    header = ",".join([*(f"x{n}" for n in range(COLUMNS)), "y"])
    table = np.column_stack([values, values[:, :5].argmax(1)])
    np.savetxt(path, table, fmt="%.4g", delimiter=",", header=header, comments="")


def measure(scratch: Path, clients: int, rows: int, rounds: int) -> tuple[float, int]:
    table = scratch / f"{rows}.csv"
    if not table.exists():
        write_table(table, rows)
    flags = f"--target y --clients {clients} --clients-per-round 10 --rounds {rounds}"
    command = [sys.executable, "-m", "fewsync", "run", "--data", table, *flags.split()]
    began = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=scratch, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {command}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def main() -> None:
    print("| clients | rows | rounds | seconds | peak MB |\n|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for sizes in (USUAL, *(USUAL | {name: 10 * size} for name, size in USUAL.items())):
            seconds, peak = measure(Path(scratch), **sizes)
            counts = " | ".join(f"{size:,}" for size in sizes.values())
            print(f"| {counts} | {seconds:.1f} | {peak / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
