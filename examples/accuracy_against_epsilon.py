"""What privacy costs FedAvg, FedAdam and FedAdamom on Fashion-MNIST, with 2,700 clients.

Each algorithm's server rate is tuned at each ε, on training images that no client holds. Run it
again to carry on after an interruption. An argument names your copy of the data.
"""

import logging
import sys
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import torch

import fewsync
from fewsync import data

OUT = Path("runs/epsilon")
EPSILONS, SEEDS = (0.5, 1, 2, 4, 8), (0, 1, 2)
SERVER_RATES = {
    "fedavg": (0.1, 0.3, 1, 3),
    "fedadam": (0.001, 0.003, 0.01, 0.03),
    "fedadamom": (0.1, 0.3, 1, 3),
}

logging.getLogger("fewsync").setLevel(logging.ERROR)  # Each run would say what ε does not cover.
splits = data.load("fashion-mnist", *sys.argv[1:])
train, validation = zip(*(part.split([54_000, 6_000]) for part in splits.train), strict=True)


def last_round(name, server_lr, epsilon, seed, **held_out):
    torch.manual_seed(seed)
    return fewsync.simulate(
        fewsync.models.build("linear", (1, 28, 28), 10),
        data.split(train, data.dirichlet(train[1], 2700, 1.0, seed=seed)),
        fewsync.algorithm(name, lr=0.03, server_lr=server_lr),
        privacy=fewsync.Privacy(clip=0.3, epsilon=epsilon, delta=1e-5, repeatable=True),
        rounds=100,
        clients_per_round=270,
        batch_size=10,
        eval_every=100,
        seed=seed,
        checkpoint=OUT / next(iter(held_out)) / f"{name}-{epsilon}-{server_lr}-seed{seed}",
        resume=True,
        **held_out,
    ).history[-1]


rows = []
for epsilon, (name, rates) in product(EPSILONS, SERVER_RATES.items()):
    trials = {rate: last_round(name, rate, epsilon, 0, validation=validation) for rate in rates}
    rate = max(rates, key=lambda rate: trials[rate]["validation_accuracy"])
    for seed in SEEDS:
        last = last_round(name, rate, epsilon, seed, test=splits.test)
        rows.append((name, last["epsilon"], rate, 100 * last["test_accuracy"]))

table = pd.DataFrame(rows, columns=["algorithm", "epsilon", "server_lr", "accuracy"])
table = table.groupby(["algorithm", "epsilon", "server_lr"]).accuracy.agg(["mean", "min", "max"])
print(table.round(2))

figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
for (name, own), marker in zip(table.reset_index().groupby("algorithm"), "osD", strict=True):
    axes.plot(own.epsilon, own["mean"], marker=marker, markersize=4, label=name)
    axes.fill_between(own.epsilon, own["min"], own["max"], alpha=0.15)
axes.set(xscale="log", xlabel="ε of the trained model, at δ = 1e-5", ylabel="Test accuracy (%)")
axes.set_xticks(EPSILONS, map(str, EPSILONS))
axes.minorticks_off()
axes.grid(alpha=0.3)
axes.legend()
figure.savefig(OUT / "epsilon.png", dpi=150)
