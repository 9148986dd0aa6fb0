"""Folders that format 1 wrote still open. Never rewrite tests/stored/: add to it."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fewsync.runs.comparison import TuningResult
from tests.command import fewsync, history, read

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def test_a_stored_run_resumes_as_if_unbroken():
    shutil.copytree(STORED / "run", "old")
    fewsync("run --resume old --rounds 4")
    fewsync("run old/config.toml --out new")
    assert history("old")[:2] == history(STORED / "run")
    # Not bit for bit, since another CPU ran the first two rounds.
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in ("old", "new")))


def tuning_of(folder):
    return TuningResult(**read(folder, "tuning.json"))


def test_a_stored_comparison_is_extended_and_reported():
    shutil.copytree(STORED / "comparison", "old")
    assert "fedadamom" in fewsync("compare --resume old --rounds 3 --jobs 1")
    assert tuning_of("old") == tuning_of(STORED / "comparison")
    assert len(history("old/runs/fedadamom/seed-0")) == 3


def test_the_command_that_made_a_stored_comparison_keeps_its_trials():
    shutil.copytree(STORED / "comparison", "old")
    flags = "--algorithms fedadamom --model linear --clients 3 --rounds 2 --seeds 1 --trials 2"
    fewsync(f"compare {flags} --jobs 1 --out old")
    assert tuning_of("old") == tuning_of(STORED / "comparison")


@pytest.mark.parametrize(
    ("command", "name"), [("run", "run/config.toml"), ("compare", "comparison/comparison.toml")]
)
def test_a_newer_format_is_refused(command, name):
    shutil.copytree(STORED, "old")
    file = Path("old", name)
    file.write_text(file.read_text().replace("format_version = 1", "format_version = 3"))
    assert "Upgrade fewsync" in fewsync(f"{command} --resume {file.parent}", code=2)


TRIAL = "comparison/tuning/fedadamom/trial-1"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("run/metrics.jsonl", b'"round": 2', b'"round": 3'),
        ("run/metrics.jsonl", b"{", b"\xff"),
        ("run/config.toml", b"rounds =", b"rounds"),
        ("run/config.toml", b"rounds =", b"ruonds ="),
        ("run/checkpoint.safetensors", b"crc32", b"crc33"),
        ("comparison/comparison.toml", b"seeds =", b"seeds"),
        ("comparison/comparison.toml", b"trials =", b"trails ="),
        ("comparison/fingerprints.json", b"{", b"["),
        (f"{TRIAL}/metrics.jsonl", b"{", b"["),
        (f"{TRIAL}/metrics.jsonl", b'"validation_loss"', b'"validation_loss": "low", "was"'),
    ],
)
def test_a_damaged_file_is_named(name, old, new):
    shutil.copytree(STORED, "old")
    file = Path("old", name)
    file.write_bytes(file.read_bytes().replace(old, new))
    resume = "run --resume old/run" if name[:3] == "run" else "compare --resume old/comparison"
    assert str(file) in fewsync(resume, code=2)
