"""`fewsync schema`, and what a private run may take from its data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fewsync.experiments.config import resolve
from fewsync.experiments.problem import build_problem
from tests.command import fewsync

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
    fewsync(f"run {RUN} {PRIVATE} --set start_from=public --out tuned")
    assert Path("tuned/encoder.json").read_text() == Path("public/encoder.json").read_text()
    again = f"run {RUN} {PRIVATE} --set start_from=tuned"
    assert "this very data" in fewsync(again, code=2)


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
