"""What privacy and the aggregators add to a round of many-small.

Run it with `python -m benchmarks.protection DATA`. Each pass runs every case in turn. A round is
timed from one callback to the next, so its accounting counts too.
"""

import argparse
import logging
import time
from statistics import median

import numpy as np
import torch

import fewsync
from benchmarks.speed.runners import torch_models
from benchmarks.speed.workloads import WORKLOADS
from fewsync import robust
from fewsync.rounds.accounting import accountant

CASES = {
    "plain": {},
    "privacy": {"privacy": fewsync.Privacy(noise_multiplier=1)},
    "privacy, adaptive": {"privacy": fewsync.Privacy(noise_multiplier=1, adaptive=True)},
    "median": {"aggregator": robust.Median()},
    "trimmed mean": {"aggregator": robust.TrimmedMean()},
    "Krum": {"aggregator": robust.Krum(10)},
    "geometric median": {"aggregator": robust.GeometricMedian()},
    "personal head": {"personal": "3.*"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Your copy of Fashion-MNIST.")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--one-core", action="store_true", help="CPU time, for a busy machine.")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.one_core else time.perf_counter
    if arguments.one_core:
        torch.set_num_threads(1)
    logging.getLogger("fewsync").setLevel(logging.ERROR)
    workload = WORKLOADS["many-small"]
    inputs, labels = fewsync.data.load("fashion-mnist", arguments.data).train
    clients = [(inputs[rows], labels[rows]) for rows in workload.client_rows()]
    torch.manual_seed(0)
    model, seconds, engines = torch_models.mlp(), {name: [] for name in arguments.cases}, {}

    def run(name: str) -> np.ndarray:
        accountant.cache_clear()
        ticks = []
        engines[name] = fewsync.simulate(
            model,
            clients,
            fewsync.FedAvg(lr=workload.lr),
            rounds=arguments.rounds,
            clients_per_round=workload.cohort,
            batch_size=workload.batch_size,
            callbacks=[lambda *_: ticks.append(clock())],
            **CASES[name],
        ).engine
        return np.diff(ticks)

    for _ in range(arguments.passes):
        for name, passes in seconds.items():
            passes.append(run(name))

    print("| | engine | median round | over plain | mean round | over plain |")
    print("|---|---|--:|--:|--:|--:|")
    times = {n: [median(map(f, p)) for f in (np.median, np.mean)] for n, p in seconds.items()}
    for name, own in times.items():
        pairs = zip(own, next(iter(times.values())), strict=True)
        cells = (f"{1000 * time:.1f} ms | {time / plain:.2f}" for time, plain in pairs)
        print(f"| {name} | {engines[name]} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
