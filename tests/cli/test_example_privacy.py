"""`privacy_unit=example` in the command: what it reads, what it stores, and what it reports."""

import csv
from pathlib import Path

import numpy as np
import pytest

from fewsync.experiments.problem import build_problem
from fewsync.experiments.resolving import resolve
from tests.command import fewsync, history, read

pytest.importorskip("dp_accounting")

PRIVATE = "--set schema=schema.toml --set privacy_unit=example --set privacy_clip=0.5"
JOB = f"--data sites.csv --target ill --client-column site --rounds 2 --set batch_size=8 {PRIVATE}"


@pytest.fixture
def sites():
    doses = np.random.default_rng(0).normal(size=50)
    rows = (f"{'ab'[i < 20]},{dose:.3f},{'ny'[int(dose > 0)]}\n" for i, dose in enumerate(doses))
    Path("sites.csv").write_text("site,dose,ill\n" + "".join(rows))
    fewsync("schema sites.csv --target ill --client-column site --out schema.toml")


def test_a_run_names_its_unit_and_shares_nothing_that_epsilon_does_not_cover(sites):
    summary = fewsync(f"run {JOB} --set privacy_epsilon=0.5 --set personal=*.bias --out a")
    assert "at delta 1e-05 for each example" in summary
    assert read("a/run.json")["identity"]["privacy.unit"] == "example"
    assert read("a/config.toml")["privacy_unit"] == "example"
    assert [set(record) for record in history("a")] == [{"round", "epsilon"}] * 2
    assert not any("train_loss" in record for record in history("a/private"))
    assert [path.parent.name for path in Path("a").rglob("client-ledger.jsonl")] == ["private"]
    fewsync("predict a sites.csv")


def test_a_comparison_trains_its_baselines_with_dp_sgd_too(sites):
    methods = "--algorithms fedavg,pooled,alone --seeds 1 --trials 0 --jobs 1"
    summary = fewsync(f"compare {JOB} --set privacy_epsilon=0.5 {methods} --out c")
    assert "It protects each example. Releasing all 3 runs spends at most 1.5" in summary
    with Path("c/report/tables/privacy.csv").open(encoding="utf-8-sig") as file:
        assert [row["Protects"] for row in csv.DictReader(file)] == ["each example"] * 3
    for method in ("fedavg", "pooled", "alone"):
        assert 0.499 < history(f"c/runs/{method}/seed-0")[-1]["epsilon"] <= 0.5


def test_trials_have_the_final_noise_and_privacy_can_be_varied_to_none(sites):
    tuned = "--algorithms fedavg --seeds 1 --trials 2 --set tuning_rounds=1 --jobs 1"
    fewsync(f"compare {JOB} --set batch_size=full --vary privacy_epsilon=none,0.5 {tuned} --out c")
    headers = [read(path) for path in Path("c").glob("*=0.5/*/fedavg/*/run.json")]
    assert len(headers) > 1
    assert len({header["noise_multiplier"] for header in headers}) == 1
    assert read("c/comparison.toml")["privacy_unit"] == "example"
    assert "epsilon" not in history("c/privacy_epsilon=none/runs/fedavg/seed-0")[-1]


def test_one_examples_class_never_moves_another_example():
    inputs, labels = np.arange(40.0)[:, None], np.arange(40) % 2
    np.savez("public.npz", x=inputs, y=labels)
    fewsync("schema public.npz --out schema.toml")
    settings = {"schema": "schema.toml", "privacy_unit": "example", "privacy_epsilon": 1}

    def rows(labels):
        np.savez("own.npz", x=inputs, y=labels)
        problem = build_problem(resolve(settings | {"data": "own.npz", "clients": 3}))
        return [x.tolist() for x, _ in problem.clients]

    assert rows(labels) == rows(np.r_[1, labels[1:]]) == rows(np.sort(labels))
    line = f"run --data own.npz {PRIVATE} --set privacy_epsilon=1 --set partition=dirichlet"
    assert "one example's class changes" in " ".join(fewsync(line, code=2).split())
