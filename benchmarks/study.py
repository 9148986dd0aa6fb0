"""What a study costs beyond training: the seconds of a round on loopback, and those of masking.

python -m benchmarks.study
"""

import argparse
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fewsync.deployment.secure_sum import Masks, to_fixed

SITES = "cork", "oslo", "york"


def masking_seconds(values, sites, repeats=5):
    """The time for one site to convert `values` float32 numbers to fixed point and mask them."""
    masks = [Masks(X25519PrivateKey.generate()) for _ in range(sites)]
    update, seconds = np.random.default_rng(0).standard_normal(values, np.float32), []
    for _ in range(repeats):
        began = time.perf_counter()
        masks[0].agree([each.public_key for each in masks], [each.salt for each in masks], 0)
        masks[0].masked([to_fixed(update.astype(np.float64) / sites, 1.0, sites)])
        seconds.append(time.perf_counter() - began)
    return median(seconds)


def round_seconds(folder, features, rounds):
    """The mean time of a whole round of a linear model, and its number of parameters.

    Each site takes one step on ten rows, so nearly all of that time is the study's own. It is
    measured between lines of the history, and so includes the scoring and the checkpoints.
    """

    def fewsync(line):
        command = [sys.executable, "-m", "fewsync", *line.split()]
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    rng = np.random.default_rng(0)
    for site in SITES:
        inputs = rng.standard_normal((100, features), np.float32)
        np.savez(folder / f"{site}.npz", x=inputs, y=np.arange(100) % 10)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = f"--model linear --rounds {rounds} --set local_steps=1 --set batch_size=10"
    with (folder / "log").open("w") as log, ExitStack() as stack:
        where = f"--sites {','.join(SITES)} --address {address} --out study"
        fewsync(f"deploy {where} {settings} --set engine=loop").wait()
        sides = [fewsync(f"join study/{site} --data {site}.npz") for site in SITES]
        sides.append(fewsync("serve study/server --out run"))
        for side in sides:
            stack.callback(side.kill)
        history, seen = folder / "run" / "metrics.jsonl", {}
        while any(side.poll() is None for side in sides):
            if any(side.returncode for side in sides):
                sys.exit((folder / "log").read_text())
            lines = history.read_bytes().count(b"\n") if history.exists() else 0
            seen.setdefault(lines, time.perf_counter())
            time.sleep(0.02)
    first = min(lines for lines in seen if lines >= 2)
    return (seen[rounds] - seen[first]) / (rounds - first), 10 * (features + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=22)
    parser.add_argument("--features", type=int, nargs="+", default=[100, 100_000])
    arguments = parser.parse_args()
    print(f"Masking 10 million values among 10 sites: {masking_seconds(10**7, 10):.2f} s a site")
    for features in arguments.features:
        with tempfile.TemporaryDirectory() as folder:
            seconds, parameters = round_seconds(Path(folder), features, arguments.rounds)
        print(f"A round of three sites, with {parameters:,} parameters: {seconds:.2f} s")


if __name__ == "__main__":
    main()
