"""`--data PATH`, from the file to each client's score."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fewsync import data, models
from fewsync.experiments.problem import build_problem
from fewsync.experiments.resolving import resolve
from fewsync.reports.runs import read_run
from tests.command import fewsync, history, read


@pytest.fixture(autouse=True)
def table(in_a_scratch_folder):
    random = np.random.default_rng(0)
    lines = ["site,x,noise,kind,amount"]
    for row in range(300):
        x, noise = random.normal(size=2)
        lines.append(
            f"{'aabbbc'[row % 6]},{x:.4f},{noise:.4f},{'up' if x > 0 else 'down'},{3 * x:.4f}"
        )
    Path("t.csv").write_text("\n".join(lines))


def test_natural_clients_are_scored_on_their_own_rows():
    flags = "--target kind --client-column site --set ignore=amount --model linear --rounds 20"
    output = fewsync(f"run --data t.csv {flags} --out a")
    assert "on t.csv, 3 clients" in output
    assert "noise" in output  # how it read each column
    assert history("a")[-1]["test_accuracy"] > 0.9

    splits = data.read("t.csv", target="kind", client_column="site", ignore=["amount"])
    model = models.build("linear", splits.test[0].shape[1:], 2)
    model.load_state_dict(load_file("a/model.safetensors"))
    hits = (model(splits.test[0]).argmax(1) == splits.test[1]).double()
    clients = read("a/outcome.json")["clients"]
    assert [client["name"] for client in clients] == ["a", "b", "c"]
    for number, client in enumerate(clients):
        assert client["accuracy"] == pytest.approx(hits[splits.owners.test == number].mean().item())
        assert client["examples"] == sum(client["classes"]) == (splits.owners.train == number).sum()


def test_dealt_clients_are_scored_by_their_class_mix():
    fewsync("run --model linear --rounds 1 --clients 5 --out a")
    splits, model = data.load("digits"), models.build("linear", (1, 8, 8), 10)
    model.load_state_dict(load_file("a/model.safetensors"))
    inputs, targets = splits.test
    recall = torch.stack(
        [(model(inputs[targets == c]).argmax(1) == c).float().mean() for c in range(10)]
    )
    for client in read("a/outcome.json")["clients"]:
        expected = np.average(recall, weights=client["classes"])
        assert client["accuracy"] == pytest.approx(expected)


def test_regression_runs_and_compares():
    flags = "--data t.csv --target amount --clients 4 --model linear --rounds 20"
    fewsync(f"run {flags} --out a")
    assert history("a")[-1]["test_loss"] < 0.05
    assert "test_accuracy" not in history("a")[-1]
    fewsync(f"compare {flags} --algorithms fedavg,fedadam --seeds 2 --trials 2 --jobs 1 --out b")
    assert "needs classes" in fewsync(f"run {flags} --set partition=shards", code=2)


def test_data_that_has_changed_is_refused():
    flags = "--data t.csv --target kind --clients 2 --model linear --rounds 1"
    fewsync(f"run {flags} --out a")
    fewsync(f"compare {flags} --algorithms fedavg --seeds 1 --trials 0 --out b")
    Path("t.csv").write_text(Path("t.csv").read_text().replace("up", "down", 1))
    assert "the data changed" in fewsync("run --resume a --rounds 2", code=2)
    assert "the data changed" in fewsync("compare --resume b --seeds 2", code=2)


def test_natural_clients_cannot_be_counted_anew():
    flags = "--data t.csv --target kind --client-column site --clients 7"
    assert "3 clients of its own" in fewsync(f"run {flags}", code=2)
    assert "7 clients" in fewsync(f"run {flags} --set partition=iid --rounds 1")


def test_flags_and_files_say_how_a_table_is_stored():
    frame = pd.read_csv("t.csv").replace("up", "höher")
    Path("sites").mkdir()
    frame[:100].to_csv("sites/a.csv", index=False, header=False, encoding="cp1252")
    with pd.ExcelWriter("sites/b.xlsx") as book:
        for name, rows in {"2023": frame[:10], "2024": frame[100:]}.items():
            rows.to_excel(book, sheet_name=name, index=False, header=False)
    flags = "--data sites --target c4 --model linear --rounds 1"
    assert "--encoding a.csv=cp1252" in fewsync(f"run {flags}", code=2)
    flags += " --encoding cp1252"
    assert "--no-header" in fewsync(f"run {flags}", code=2)
    flags += " --no-header --sheet 2024 --task classification"
    fewsync(f"run {flags} --out a")
    outcome = read("a/outcome.json")
    assert outcome["class_names"] == ["down", "höher"]
    assert [(c["name"], c["examples"]) for c in outcome["clients"]] == [("a", 80), ("b", 160)]
    fewsync("run a/config.toml --out b")
    assert history("b")[0]["test_loss"] == history("a")[0]["test_loss"]
    fewsync(f"compare {flags} --algorithms fedavg --seeds 1 --trials 0 --jobs 1 --out c")


@pytest.mark.skipif("FEWSYNC_TEST_DATA" not in os.environ, reason="needs the heart-disease table")
def test_the_heart_disease_example():
    example = Path(__file__).parents[2] / "examples" / "heart_disease.toml"
    table = Path(os.environ["FEWSYNC_TEST_DATA"], "tabular", "heart_disease_uci.csv")
    fewsync(f"compare {example} --data {table} --seeds 1 --trials 0 --rounds 2 --jobs 1 --out a")
    clients = read("a/runs/fedavg/seed-0/outcome.json")["clients"]
    assert len(clients) == 4


def test_an_outcome_lists_only_the_classes_that_a_client_has():
    rows = "".join(f"{n / 600},s{n % 50},c{n % 150}\n" for n in range(600))
    Path("many.csv").write_text("x,site,y\n" + rows)
    fewsync("run --data many.csv --target y --client-column site --rounds 1 --out a")
    clients = read("a/outcome.json")["clients"]
    assert max(len(client["classes"]) for client in clients) == 3
    drawn = read_run(Path("a")).clients.classes
    assert drawn.shape == (50, 150)
    assert drawn.sum(axis=1).tolist() == [client["examples"] for client in clients]


def test_no_scored_window_of_running_text_overlaps_a_training_window():
    Path("a.txt").write_text("".join(map(chr, range(1000, 2000))), encoding="utf-8")
    settings = {"data": "a.txt", "clients": 2, "validation_share": 0.1, "client_test": True}
    problem = build_problem(resolve(settings))
    trained, validated, tested = (
        {symbol for part in parts for tensor in part for symbol in tensor.flatten().tolist()}
        for parts in (problem.clients, [problem.validation], problem.client_test)
    )
    assert max(trained) + 1 == min(validated)
    assert max(validated) + 1 == min(tested)
    assert len(problem.validation[1]) == 72
