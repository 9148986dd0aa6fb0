"""Compares privacy for examples, privacy for clients and no privacy, on four hospitals.

    python benchmarks/privacy_units.py heart_disease_uci.csv

The file is the UCI heart disease data, with the hospital in `dataset` and the diagnosis in
`HeartDisease`. The data is public, so the scales come from it, and each setting is chosen on
validation rows.
"""

import logging
import sys
from dataclasses import replace
from statistics import fmean, stdev

import pandas as pd
import torch

import fewsync
from fewsync import Privacy

TUNING_SEEDS, SEEDS = range(100, 102), range(10)
RATES, CLIPS = (0.03, 0.1, 0.3), (0.03, 0.1, 0.3)


def score(clients, held_out, lr, privacy, seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(held_out[0].shape[1], 2)
    job = {"rounds": 20, "eval_every": 20, "batch_size": 32, "engine": "loop", "seed": seed}
    algorithm = fewsync.FedAvg(lr=lr)
    result = fewsync.simulate(model, clients, algorithm, test=held_out, privacy=privacy, **job)
    return result.history[-1]["test_accuracy"]


def main(path):
    logging.getLogger("fewsync").setLevel(logging.ERROR)
    table = pd.read_csv(path).drop(columns="id")
    table["ill"] = table.pop("HeartDisease") > 0
    data = fewsync.data.read(table, target="ill", client_column="dataset")
    owners = torch.from_numpy(data.owners.train)
    clients = [tuple(x[owners == i] for x in data.train) for i in range(len(data.owners.names))]
    is_held = [torch.arange(len(y)) % 5 == 0 for _, y in clients]
    rest = [(x[~held], y[~held]) for (x, y), held in zip(clients, is_held, strict=True)]
    parts = [(x[held], y[held]) for (x, y), held in zip(clients, is_held, strict=True)]
    validation = tuple(map(torch.cat, zip(*parts, strict=True)))
    print(f"training rows {[len(y) for _, y in clients]}, test rows {len(data.test[1])}")

    candidates = {"no privacy": [(lr, None) for lr in RATES]}
    for epsilon in (1, 5):
        privacy = Privacy(epsilon=epsilon, repeatable=True)
        candidates[f"example, ε = {epsilon}"] = [
            (r, replace(privacy, unit="example")) for r in RATES
        ]
        candidates[f"client, ε = {epsilon}"] = [(0.1, replace(privacy, clip=c)) for c in CLIPS]
    for name, settings in candidates.items():
        lr, privacy = max(
            settings,
            key=lambda each: fmean(score(rest, validation, *each, seed) for seed in TUNING_SEEDS),
        )
        found = [score(clients, data.test, lr, privacy, seed) for seed in SEEDS]
        chosen = f"lr {lr}" + (f", clip {privacy.clip}" if privacy else "")
        print(f"{name}: {fmean(found):.1%} ± {stdev(found):.1%} ({chosen})")


if __name__ == "__main__":
    main(sys.argv[1])
