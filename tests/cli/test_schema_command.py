"""`fewsync schema`, and what a private run may take from its data."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fewsync.experiments.problem import build_problem
from fewsync.experiments.resolving import resolve
from tests.command import fewsync, history

ROLES = "--target ill --client-column who"
RUN = f"--data secret.csv {ROLES} --model linear --rounds 1 --set engine=loop"
PRIVATE = "--set privacy_noise_multiplier=1"
SETTINGS = {"data": "secret.csv", "target": "ill", "client_column": "who", "model": "linear"}


@pytest.fixture(autouse=True)
def secret(in_a_scratch_folder):
    rows = np.arange(60)
    table = pd.DataFrame({"who": rows // 10, "age": rows * 7 % 31, "drug": [*"abb"] * 20})
    table = table.assign(ill=rows % 2)
    table.to_csv("public.csv", index=False)
    table.loc[table.who == 2, ["age", "drug"]] = 999, "rare-drug"
    table.to_csv("secret.csv", index=False)
    fewsync(f"schema public.csv {ROLES} --out schema.toml")
    return table


def test_a_draft_never_replaces_edits():
    assert Path("schema.toml").read_text() in fewsync(f"schema public.csv {ROLES}")
    assert "may hold your edits" in fewsync(f"schema secret.csv {ROLES} --out schema.toml", code=2)
    assert "rare-drug" not in Path("schema.toml").read_text()


def test_a_private_run_stores_the_encoder_of_its_schema():
    fewsync(f"run {RUN} {PRIVATE} --set schema=schema.toml --out private")
    fewsync(f"run {RUN.replace('secret', 'public')} --out public")
    assert Path("private/encoder.json").read_text() == Path("public/encoder.json").read_text()
    fewsync(f"run {RUN} {PRIVATE} --set start_from=public --set schema=schema.toml --out tuned")
    assert Path("tuned/encoder.json").read_text() == Path("public/encoder.json").read_text()


def test_a_private_run_takes_over_only_a_public_encoder(secret):
    secret[1:].to_csv("yesterday.csv", index=False)
    earlier = f"run {RUN.replace('secret', 'yesterday')}"
    fewsync(f"{earlier} --out fitted")
    fewsync(f"{earlier} --set schema=schema.toml --out stated")
    for start in ("fitted", "stated"):
        fewsync(f"{earlier} --set start_from={start} --out after-{start}")
    for start in ("fitted", "after-fitted"):
        said = fewsync(f"run {RUN} {PRIVATE} --set start_from={start} --out out", code=2)
        assert "would publish the scales and categories" in said
        assert not Path("out").exists()
    other = f"run {RUN.replace('secret', 'public')}"
    fewsync(f"{other} {PRIVATE} --set start_from=after-stated --out private")
    shutil.rmtree("private/private")
    fewsync(f"run {RUN} {PRIVATE} --set start_from=private --out out")
    assert Path("out/encoder.json").read_text() == Path("stated/encoder.json").read_text()


def test_a_private_run_refuses_weights_from_the_same_data():
    shutil.copy("secret.csv", "copy.csv")
    fewsync(f"run {RUN} --set schema=schema.toml --out same")
    fewsync(f"run {RUN.replace('secret', 'public')} --set start_from=same --out later")
    for data, start in product(("secret", "copy"), ("same", "same/model.safetensors", "later")):
        line = f"run {RUN.replace('secret', data)} {PRIVATE} --set schema=schema.toml"
        assert "this very data" in fewsync(f"{line} --set start_from={start}", code=2)


def test_a_misspelt_schema_stops_a_private_run_before_it_writes():
    schema = Path("schema.toml")
    schema.write_text(schema.read_text().replace('"a"', '"x"').replace('"b"', '"y"'))
    for command in ("run", "compare --trials 0"):
        said = fewsync(f"{command} {RUN} {PRIVATE} --set schema=schema.toml --out out", code=2)
        assert "'a', 'b', 'rare-drug', but those are 'x', 'y'" in said
        assert not list(Path("out").rglob("*"))


COMPARE = (
    f"compare {RUN} --set schema=schema.toml --algorithms fedavg --seeds 1 --trials 0 --jobs 1"
)


def test_a_comparison_with_a_setting_without_privacy_is_not_private():
    said = fewsync(f"{COMPARE} --vary privacy_noise_multiplier=none,1 --out mixed")
    run = "mixed/privacy_noise_multiplier=1/runs/fedavg/seed-0"
    assert history(run)[-1]["privacy"] == "not private"
    page = Path("mixed/report/index.html").read_text()
    for text in (said, page):
        assert "This report is not private" in text
        assert "is no guarantee" in text
        assert "ε is above" not in text
    assert "Scores are withheld" in page
    assert "evaluated yet" not in page


def test_a_private_comparison_cannot_gain_a_setting_without_privacy():
    fewsync(f"{COMPARE} --vary privacy_noise_multiplier=1 --out safe")
    before = set(Path("safe").rglob("*"))
    said = fewsync(f"{COMPARE} --vary privacy_noise_multiplier=1,none --out safe", code=2)
    assert "unsafe to share" in said
    assert set(Path("safe").rglob("*")) == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"run {PRIVATE}", f"fewsync schema PUBLIC_DATA {ROLES} --out schema.toml"),
        (f"compare {PRIVATE}", "needs a schema"),
        ("compare --trials 0 --vary privacy_epsilon=1,2", "needs a schema"),
        (f"run {PRIVATE} --set schema=schema.toml --set max_clients=3", "cannot use max_clients"),
        (f"run {PRIVATE} --set schema=schema.toml --set partition=iid", "Leave out partition"),
        (f"run {PRIVATE} --set schema=schema.toml --set data_version=1", "which was not private"),
    ],
)
def test_private_runs_that_would_leak_are_refused(command, message):
    assert message in fewsync(f"{command} {RUN} --out out", code=2)
    assert not list(Path().rglob("encoder.json"))


def test_removing_a_client_leaves_the_others_tensors_as_they_were(secret):
    secret[secret.who != 2].to_csv("less.csv", index=False)
    settings = SETTINGS | {"schema": "schema.toml", "validation_share": 0.2, "privacy_epsilon": 1}
    whole, less = (build_problem(resolve(settings, more)) for more in ({}, {"data": "less.csv"}))
    torch.testing.assert_close(whole.clients[:2] + whole.clients[3:], less.clients, rtol=0, atol=0)


def test_migrated_runs_keep_the_rows_that_format_1_chose(secret):
    secret.assign(row=np.arange(60) + 0.5).to_csv("secret.csv", index=False)
    settings = {"target": "row", "validation_share": 0.2, "max_clients": 3, "data_version": 1}
    problem = build_problem(resolve(SETTINGS, settings))
    test, validation = (
        problem.splits.encoder.target.decode(targets).astype(int).tolist()
        for _, targets in (problem.test, problem.validation)
    )
    # As commit 1d8b666 gives them.
    assert (test, validation) == ([20, 27, 34, 35, 51, 52], [53, 32, 55, 33, 38])
