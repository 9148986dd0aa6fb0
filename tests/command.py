"""Calling the command, and reading what it leaves."""

import json
import shlex
import signal
import sys
import time
import tomllib
from pathlib import Path

import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from fewsync.cli import app
from tests.ranks import started


def fewsync(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def fewsync_process(line):
    return started(
        [sys.executable, "-m", "fewsync", *shlex.split(line)],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for_rounds(process, metrics):
    while process.poll() is None and not (metrics.exists() and metrics.stat().st_size > 1000):
        time.sleep(0.02)


def history(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def read(*path):
    file = Path(*path)
    return (tomllib if file.suffix == ".toml" else json).loads(file.read_text(encoding="utf-8"))


def assert_same_weights(one, other):
    found, expected = (load_file(f"{folder}/model.safetensors") for folder in (one, other))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
