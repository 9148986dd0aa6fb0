"""Folders that format 1 wrote still open. Never rewrite tests/stored/: add to it."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.command import fewsync, history, read

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def test_a_stored_run_resumes_as_if_unbroken():
    shutil.copytree(STORED / "run", "old")
    fewsync("run --resume old --rounds 4")
    fewsync("run old/config.toml --out new")
    assert history("old")[:2] == history(STORED / "run")
    # Not bit for bit, since another CPU ran the first two rounds.
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in ("old", "new")))


def test_a_stored_comparison_is_extended_and_reported():
    shutil.copytree(STORED / "comparison", "old")
    assert "fedadamom" in fewsync("compare --resume old --rounds 3 --jobs 1")
    assert read("old/tuning.json") == read(STORED / "comparison" / "tuning.json")
    assert len(history("old/runs/fedadamom/seed-0")) == 3


@pytest.mark.parametrize(
    ("command", "name"), [("run", "run/config.toml"), ("compare", "comparison/comparison.toml")]
)
def test_a_newer_format_is_refused(command, name):
    shutil.copytree(STORED, "old")
    file = Path("old", name)
    file.write_text(file.read_text().replace("format_version = 1", "format_version = 2"))
    assert "Upgrade fewsync" in fewsync(f"{command} --resume {file.parent}", code=2)
