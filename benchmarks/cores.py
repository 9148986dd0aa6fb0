"""How much faster is a cohort of one on two cores than on one?

Run it with `python -m benchmarks.cores`. The models, batches and rates are the speed benchmark's,
and the engine is the default. The two settings take turns, and the order reverses between passes.
"""

import argparse
import itertools
import statistics
import sys
import time

import torch

import fewsync
from benchmarks.speed.runners.job import cores
from benchmarks.speed.runners.torch_models import MODELS
from benchmarks.speed.workloads import JOB_ROUNDS, WORKLOADS, Workload

NAMES = "paper-cnn", "resnet18"
IMAGE = 3, 32, 32


def time_rounds(workload: Workload, workers: int, rounds: int) -> tuple[list[float], str]:
    """Return the seconds of each round after the first, and the engine that ran them."""
    torch.manual_seed(0)
    model = MODELS[workload.model]()
    size = workload.mean_size
    clients = [(torch.randn(size, *IMAGE), torch.randint(10, (size,))) for _ in range(rounds + 1)]
    ticks: list[float] = []
    result = fewsync.simulate(
        model,
        clients,
        fewsync.FedAvg(lr=workload.lr),
        rounds=JOB_ROUNDS,
        clients_per_round=1,
        local_epochs=workload.epochs,
        batch_size=workload.batch_size,
        workers=workers,
        callbacks=[lambda *_: ticks.append(time.perf_counter()) or len(ticks) > rounds],
        progress=False,
    )
    return [end - start for start, end in itertools.pairwise(ticks)], result.engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--passes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4, help="timed rounds a run")
    options = parser.parse_args()
    if min(options.passes, options.rounds) < 1:
        parser.error("--passes and --rounds must be at least 1")
    if cores() < 2:
        sys.exit("This benchmark needs two cores.")

    print("| workload | engines | one core, s a round | two cores | speed-up |")
    print("|---|---|--:|--:|--:|")
    for name in options.workloads:
        seconds: dict[int, list[float]] = {1: [], 2: []}
        engines = {}
        for index in range(options.passes):
            for workers in reversed(seconds) if index % 2 else seconds:
                times, engines[workers] = time_rounds(WORKLOADS[name], workers, options.rounds)
                seconds[workers] += times
        one, two = map(statistics.median, seconds.values())
        figures = f"{one:.3f} | {two:.3f} | {one / two:.2f}×"
        print(f"| {name} | {engines[1]}, {engines[2]} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
