"""The folders that `fewsync deploy` writes, and what it refuses."""

from pathlib import Path

import pandas as pd
import pytest

from tests.command import fewsync, read
from tests.deployment.support import SETTINGS, SITES, deploy


def test_each_secret_is_in_one_folder_only():
    deploy(SETTINGS)
    files = [path for path in Path("study").rglob("*") if path.is_file()]
    secrets = [path for path in files if b"PRIVATE KEY" in path.read_bytes()]
    assert sorted(path.parent.name for path in secrets) == sorted([*SITES, "server"])
    assert len({path.read_bytes() for path in secrets}) == 4
    assert all(path.stat().st_mode & 0o077 == 0 for path in [*secrets, Path("study")])
    assert not any(str(Path.cwd()) in path.read_text() for path in files)
    assert read("study/york/study.toml")["sites"] == list(SITES)
    assert "may hold a study's keys" in deploy(SETTINGS, code=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("--set aggregator=median", "the aggregator median needs each site's own update"),
        ("--algorithm fedvarp", "FedVARP needs each site's own update"),
        ("--set clients_per_round=2", "clients_per_round leaves sites out"),
        ("--set drop_rate=0.1", "drop_rate leaves sites out"),
        ("--algorithm pooled", "pooled is a baseline"),
        ("--set attack=sign-flip --set attack_clients=1", "attack is for simulations"),
        ("--set privacy_epsilon=1", "A private study needs a schema"),
        ("--set clients=5", "clients is a setting of simulations"),
        ("--set local_steps=[1,2]", "there are 3 clients"),
        ("--model lineal", "Did you mean 'linear'"),
        ("--sites a,b --secure-sums", "secure sums need three sites"),
        ("--sites a,A,b", "'A' is taken"),
        ("--sites a,Server,b", "'Server' is taken"),
        ("--sites a,../b,c", "cannot be a site's name"),
        ("--address example.org", "HOST:PORT"),
        ("--address https://example.org:1", "HOST:PORT"),
        ("--address 0.0.0.0:1", "--listen"),
    ],
)
def test_refusals(settings, message):
    assert message in deploy(f"{SETTINGS} {settings}", code=2)
    assert [path.name for path in Path().iterdir()] == ["data"]


def test_two_sites_are_told_that_they_have_no_secure_sums():
    assert "server sees each site's update" in deploy(f"{SETTINGS} --sites a,b")
    assert not read("study/a/study.toml")["secure_sums"]


def test_a_runs_schema_is_checked_at_the_site_and_is_not_made_public():
    fewsync(f"run --data data {SETTINGS} --out run")
    assert "needs a schema" in deploy("run --set privacy_epsilon=1", code=2)
    deploy("run")
    pd.read_csv("data/cork.csv").drop(columns=["age", "ward"]).to_csv("short.csv", index=False)
    # No server is listening, so the site would wait for ever if it tried to connect.
    message = fewsync("join study/cork --data short.csv", code=2)
    assert "'age'" in message
    assert "'ward'" in message
    assert not Path("study/cork/sent.jsonl").exists()
    assert "fewsync serve" in fewsync("join study/server --data short.csv", code=2)
    assert "study/server" in fewsync("serve study", code=2)
