"""Run folders written by hand, and the report's tables read back."""

import csv
import json

import tomli_w

from fewsync.reports.measures import Metric
from fewsync.reports.methods import pool
from fewsync.reports.runs import read_run

ACCURACY = Metric("test_accuracy")
COSTS = {"participants": 4, "gradient_evaluations": 40, "bytes_up": 4000, "bytes_down": 8000}


def write_run(folder, scores, *, key="test_accuracy", outcome=None, identity=None, **config):
    """A round for each of `scores`, of which None was not evaluated. `python=True`: no config."""
    folder.mkdir(parents=True)
    lines = []
    for number, score in enumerate(scores, 1):
        record = {"round": number, "train_loss": 1 / number, "seconds": 0.2, **COSTS}
        if score is not None:
            record |= {"test_loss": 1 - score} | {key: score}
        lines.append(json.dumps(record) + "\n")
    (folder / "metrics.jsonl").write_text("".join(lines))
    header = {"format_version": 1, "identity": {"clients": 4} | (identity or {})}
    (folder / "run.json").write_text(json.dumps(header))
    if not config.pop("python", False):
        defaults = {"dataset": "digits", "algorithm": "fedavg", "rounds": len(scores), "seed": 0}
        given = {name: value for name, value in (defaults | config).items() if value is not None}
        (folder / "config.toml").write_text(tomli_w.dumps(given), encoding="utf-8")
    if outcome is not None:
        (folder / "outcome.json").write_text(json.dumps(outcome))
    return folder


def methods_in(*folders):
    return pool([read_run(folder) for folder in folders])[0]


def method_of(root, *curves, label="a", diverged=(), **config):
    """A seed for each curve."""
    folders = [
        write_run(
            root / label / f"seed-{seed}",
            curve,
            label=label,
            seed=seed,
            outcome={"diverged": seed in diverged},
            **config,
        )
        for seed, curve in enumerate(curves)
    ]
    (method,) = methods_in(*folders)
    return method


def rows_of(report, name):
    with (report.page.parent / "tables" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
