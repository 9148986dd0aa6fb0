"""Each aggregator against each attack on Fashion-MNIST, with and without buckets.

Of 25 clients, 5 are hostile, and each holds two shards of the images sorted by class. Run it again
to carry on after an interruption. An argument names your copy of the data.
"""

import logging
import shelve
import sys
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import torch

import fewsync
from fewsync import data, robust

OUT = Path("runs/attacks")
HOSTILE, SEEDS = range(5), (0, 1, 2)
ATTACKS = {
    "no attack": None,
    "label flip": robust.LabelFlip(HOSTILE),
    "sign flip ×10": robust.SignFlip(HOSTILE, scale=10),
    "little is enough": robust.LittleIsEnough(HOSTILE, z=1),
    "mimic": robust.Mimic(HOSTILE),
}
RULES = {("mean", 1): None}
for bucket in (1, 2):  # Five hostile clients can spoil five of the 13 buckets.
    RULES |= {
        ("median", bucket): robust.Median(bucket=bucket),
        ("trimmed mean", bucket): robust.TrimmedMean(0.2 * bucket, bucket=bucket),
        ("Krum", bucket): robust.Krum(faulty=5, bucket=bucket),
        ("geometric median", bucket): robust.GeometricMedian(bucket=bucket),
    }

logging.getLogger("fewsync").setLevel(logging.ERROR)  # Each run would state its memory.
splits = data.load("fashion-mnist", *sys.argv[1:])
OUT.mkdir(parents=True, exist_ok=True)
with shelve.open(OUT / "accuracies") as found:
    for seed in SEEDS:
        clients = data.split(splits.train, data.shards(splits.train[1], 25, 2, seed=seed))
        torch.manual_seed(seed)
        model = fewsync.models.build("linear", (1, 28, 28), 10)
        for attack, (rule, bucket) in product(ATTACKS, RULES):
            if (key := f"{attack} {rule} {bucket} {seed}") not in found:
                last = fewsync.simulate(
                    model,
                    clients,
                    fewsync.FedAvg(lr=0.02),
                    aggregator=RULES[rule, bucket],
                    attack=ATTACKS[attack],
                    rounds=100,
                    local_steps=1,
                    batch_size=32,
                    test=splits.test,
                    eval_every=100,
                    seed=seed,
                    engine="compiled",  # The runs are short, but share what is compiled.
                ).history[-1]
                found[key] = attack, rule, bucket, 100 * last["test_accuracy"]
    rows = list(found.values())

table = pd.DataFrame(rows, columns=["attack", "rule", "bucket", "accuracy"])
table = table.groupby(["attack", "rule", "bucket"], sort=False).accuracy.agg(["mean", "min", "max"])
print(table["mean"].unstack("attack", sort=False).round(1).to_string())

names = list(dict.fromkeys(rule for rule, _ in RULES))
figure, panels = plt.subplots(1, len(ATTACKS), figsize=(11, 3.2), sharey=True, layout="constrained")
for axes, attack in zip(panels, ATTACKS, strict=True):
    for bucket, own in table.loc[attack].reset_index().groupby("bucket"):
        places = own.rule.map(names.index) + (bucket - 1.5) * 0.4 * (own.rule != "mean")
        spread = (own["mean"] - own["min"]).clip(0), (own["max"] - own["mean"]).clip(0)
        label = "buckets of 2" if bucket == 2 else "no buckets"
        axes.barh(places, own["mean"], 0.38, xerr=spread, label=label, error_kw={"lw": 1})
    axes.set(title=attack, xlim=(0, 90))
    axes.grid(axis="x", alpha=0.3)
panels[0].set_yticks(range(len(names)), names)
panels[0].invert_yaxis()
figure.supxlabel("Test accuracy (%)", fontsize=10)
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower right", ncols=2)
figure.savefig(OUT / "attacks.png", dpi=150)
