"""The command, as a user meets it."""

import json
import os
import signal
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from fewsync.algorithms.catalogue import ALGORITHMS
from tests.command import (
    assert_same_weights,
    fewsync,
    fewsync_process,
    history,
    read,
    wait_for_rounds,
)
from tests.ranks import output_of


def test_the_default_run_learns_the_digits():
    output = fewsync("run")
    (folder,) = Path("runs").iterdir()
    assert history(folder)[-1]["test_accuracy"] > 0.93
    assert "fedadamom on digits" in output
    assert str(folder) in output
    assert json.loads((folder / "run.json").read_text())["format_version"] == 2


@pytest.mark.slow
@pytest.mark.skipif("FEWSYNC_FASHION_MNIST" not in os.environ, reason="needs Fashion-MNIST")
def test_the_fashion_mnist_example_passes_84_percent():
    example = Path(__file__).parents[2] / "examples" / "fashion_mnist.toml"
    data = os.environ["FEWSYNC_FASHION_MNIST"]
    fewsync(f"run {example} --data {data} --out a")
    assert history("a")[-1]["test_accuracy"] > 0.84


def test_a_file_equals_flags_and_the_stored_file_reruns_the_run():
    # As Notepad saves it: a byte-order mark, and CRLF.
    text = 'algorithm = "fedavgm"\nclients-per-round = 3\nrounds = 9\nlr = 0.05\nout = "a"\n'
    Path("my.toml").write_text(
        text + "[hyperparameters]\nmomentum = 0.5\n", "utf-8-sig", newline="\r\n"
    )
    fewsync("run my.toml --rounds 2")
    flags = "--algorithm fedavgm --clients-per-round 3 --rounds 2 --set lr=.05 --set momentum=0.5"
    fewsync(f"run {flags} --out b")
    fewsync("run a/config.toml --out c")
    assert_same_weights("a", "b")
    assert_same_weights("a", "c")
    stored = tomllib.loads(Path("a/config.toml").read_text())
    assert stored["hyperparameters"] == {
        "lr": 0.05,
        "momentum": 0.5,
        "server_lr": 1,
        "weight_decay": 0,
    }


def test_a_run_is_never_overwritten():
    fewsync("run --rounds 1 --out a")
    before = Path("a/config.toml").read_text()
    assert "already holds a run" in fewsync("run --rounds 2 --out a", code=2)
    assert "cannot change its seed" in fewsync("run --resume a --seed 1", code=2)
    assert Path("a/config.toml").read_text() == before
    fewsync("run --rounds 1")
    fewsync("run --rounds 1")
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.slow
def test_ctrl_c_leaves_a_run_that_resumes_and_extends_exactly():
    # `auto` would go by the number of rounds, which differs here.
    settings = "--algorithm scaffold --model linear --clients-per-round 5 --set engine=compiled"
    with fewsync_process(f"run {settings} --rounds 99999 --out a") as process:
        wait_for_rounds(process, Path("a/metrics.jsonl"))
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 130, output
    assert "fewsync run --resume a" in output
    assert "Traceback" not in output

    rounds = len(history("a")) + 3
    fewsync(f"run --resume a --rounds {rounds}")
    fewsync(f"run {settings} --rounds {rounds} --out b")
    assert_same_weights("a", "b")
    assert [record["round"] for record in history("a")] == list(range(1, rounds + 1))


def test_a_users_own_model_and_algorithm():
    Path("my_lab.py").write_text(
        "from dataclasses import dataclass\n"
        "import fewsync\n"
        "from torch import nn\n"
        "def sized(input_shape, outputs):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(input_shape[1] ** 2, outputs))\n"
        "def fixed():\n"
        "    return sized((1, 8, 8), 10)\n"
        "@dataclass(frozen=True, kw_only=True)\n"
        "class Mine(fewsync.LocalSteps):\n"
        "    push: float = 0.9\n"
        "    def server_rule(self):\n"
        "        return fewsync.rules.HeavyBall(momentum=self.push)\n"
    )
    fewsync("run --model my_lab:sized --algorithm my_lab:Mine --set push=0.3 --rounds 2 --out a")
    fewsync("run --resume a --rounds 3")
    fewsync("run --model my_lab.py:fixed --algorithm fedavgm --set momentum=0.3 --rounds 3 --out b")
    assert_same_weights("a", "b")


def test_a_run_with_a_users_file_resumes_from_another_folder(monkeypatch):
    Path("lab").mkdir()
    Path("lab/far_away.py").write_text("import fewsync\nrule = fewsync.FedAvgM(momentum=0.5)\n")
    Path("lab/my.toml").write_text('algorithm = "far_away.py:rule"\nrounds = 1\nout = "a"\n')
    fewsync("run lab/my.toml")
    monkeypatch.chdir("lab/a")
    assert "far_away.py:rule on digits" in fewsync("run --resume . --rounds 2")


def test_tensorboard_holds_the_history_once_after_a_resume():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    fewsync("run --rounds 2 --model linear --set tensorboard=true --out a")
    fewsync("run --resume a --rounds 4")
    written = events.EventAccumulator("a/tensorboard").Reload().Scalars("test_loss")
    assert [event.step for event in written] == [1, 2, 3, 4]
    expected = [record["test_loss"] for record in history("a")]
    assert [event.value for event in written] == pytest.approx(expected)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard.writer", None)
    assert "fewsync[tensorboard]" in fewsync("run --set tensorboard=true", code=2)


def test_a_run_that_diverges_says_so_in_its_folder():
    assert "learning rate" in fewsync("run --set lr=1e30 --out a", code=1)
    assert read("a/outcome.json")["diverged"]


def test_a_long_job_gives_its_time_before_its_first_round(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("fewsync.experiments.prepared.PreparedRun.train", interrupted)
    assert "should take about" in fewsync("run --set local_epochs=500", code=130)
    assert "should take about" not in fewsync("run", code=130)


def test_early_stopping_reports_the_model_that_it_kept():
    settings = "--set validation_share=0.2 --set patience=1 --set lr=1 --set partition=shards"
    output = fewsync(f"run {settings} --set augment=true --set crop_padding=1 --out a")
    assert f"from round {len(history('a')) - 1}" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--algorithm fedadamon", "Did you mean 'fedadamom'?"),
        ("--model mpl", "Did you mean 'mlp'?"),
        ("--dataset digit", "Did you mean 'digits'?"),
        ("--set round=3", "Did you mean 'rounds'?"),
        ("--set bta2=0.1", "Did you mean 'beta2'?"),
        ("--set alpha=0.1", "Did you mean 'dirichlet_alpha'?"),
        ("--set partition=dirichet", "Did you mean 'dirichlet'?"),
        ("--set momentum=0.9", "fedadamom has no momentum"),
        ("--set beta2=2", "beta2 must be in [0, 1), not 2.0"),
        ("--set lr=0,1", "lr must be a number"),
        ("--set rounds=many", "rounds must be a whole number"),
        ("--set lr", "KEY=VALUE"),
        ("--set patience=2", "validation_share"),
        ("--seed -1", "seed must be"),
        ("--clients-per-round 21", "only 20 clients"),
        ("--clients 5000", "clients"),
        ("--model cnn", "16×16"),
        ("--model nowhere:net", "Cannot import nowhere:net"),
        ("--device cuda:99", "no device cuda:99"),
        ("--dataset cifar-10 --data cut", "data_batch_1.bin"),
        ("--rounds 1000000000000000000000", "rounds must be in [1, 1000000000]"),
        ("--set local_epochs=1000000000", "local_epochs must be in [1, 1000000]"),
        ("--target y", "target is for your own data"),
        ("--set partition=natural", "no natural clients"),
        ("cifar10-cnn", "Did you mean 'cifar-10-cnn'?"),
        ("absent.toml", "Cannot read absent.toml"),
        ("broken.toml", "line 1"),
        ("--resume cut", "no run to resume"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message):
    Path("broken.toml").write_text("algorithm = fedavg\n")
    Path("cut").mkdir()
    for name in [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]:
        Path("cut", name).write_bytes(bytes(5000))
    output = fewsync(f"run {arguments}", code=2)
    assert message in output
    assert output.count("\n") == 1
    assert not Path("runs").exists()


def test_the_version_is_the_packages():
    assert fewsync("--version") == f"fewsync {metadata.version('fewsync')}\n"


def test_list_names_everything_even_on_a_pipe_of_windows():
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, "-m", "fewsync", "list"]
    words = output_of(command, env=narrow, encoding="cp1252").split()
    assert {*ALGORITHMS, "digits", "cifar-100", "resnet18", "dirichlet_alpha"} <= set(words)


def test_help_needs_no_torch_and_the_library_nothing_heavier():
    script = (
        "import sys, fewsync.cli\n"
        "print('torch' in sys.modules)\n"
        "fewsync.simulate, fewsync.LocalOptimizer, fewsync.data.dirichlet\n"
        "heavy = {'sklearn', 'pydantic', 'safetensors', 'pooch', 'flwr', 'pandas', 'PIL'}\n"
        "print(heavy & set(sys.modules))"
    )
    assert output_of([sys.executable, "-c", script]).split() == ["False", "set()"]
