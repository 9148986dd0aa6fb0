"""A user's algorithm is the one that they named, with the settings that they meant."""

import sys
from pathlib import Path

import pytest

from fewsync.experiments.comparison.reading import read_plan
from fewsync.experiments.resolving import read_file
from fewsync.experiments.user_code import find_algorithm
from tests.command import assert_same_weights, fewsync, read

SMALL = "--clients 2 --rounds 1 --set local_steps=1"
CLASHING = """
from __future__ import annotations
import dataclasses
import fewsync

Share = float

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(fewsync.FedAvg):
    {name}: Share = 0.25

    def search_space(self):
        return {{"{name}": (0.1, 0.9)}}
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def with_rate(rate):
    return f"import fewsync\nalg = fewsync.FedAvg(lr={rate})\n"


@pytest.fixture
def namesakes():
    write("a/mine.py", with_rate(0.25))
    write("b/mine.py", with_rate(0.5))


def test_files_of_one_name_are_two_methods(namesakes):
    methods = "--algorithms a/mine.py:alg,b/mine.py:alg --seeds 1 --trials 0 --jobs 1"
    summary = fewsync(f"compare {SMALL} {methods} --out both")
    for folder, rate in (("a", 0.25), ("b", 0.5)):
        assert f"{folder}/mine.py:alg" in summary
        fewsync(f"run {SMALL} --algorithm fedavg --set lr={rate} --set workers=1 --out {rate}")
        assert_same_weights(f"both/runs/{folder}-mine.py-alg/seed-0", rate)
    fewsync("compare --resume both --jobs 1")
    write("a/mine.py", with_rate(0.125))
    assert "run again: a/mine.py:alg." in fewsync("compare --resume both --jobs 1")
    fewsync(f"run {SMALL} --algorithm fedavg --set lr=0.125 --set workers=1 --out edited")
    assert_same_weights("both/runs/a-mine.py-alg/seed-0", "edited")


@pytest.mark.parametrize(
    "command", ["run --algorithm", "compare --seeds 1 --trials 0 --jobs 1 --algorithms"]
)
def test_an_edit_to_a_helper_of_the_model_is_refused_and_a_comment_is_not(command):
    write("sizes.py", "def gain(): return 1.0")
    model = (
        "import sizes, torch\ndef build():\n    layer = torch.nn.Linear(64, 10)\n"
        "    layer.weight.data *= sizes.gain()\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), layer)\n"
    )
    write("net.py", model)
    fewsync(f"{command} fedavg {SMALL} --model net.py:build --out a")
    write("net.py", f"# A comment.\n{model}def unrelated(): pass")
    resume = f"{command.split()[0]} --resume a"
    fewsync(f"{resume} --rounds 2")
    write("sizes.py", "def gain(): return 2.0")
    assert "changed since the run began" in fewsync(resume, code=2)


def test_each_file_has_its_own_table_of_settings():
    for folder in ("", "lab/a/", "lab/b/"):
        write(f"{folder}mine.py", with_rate(0.5))
    write(
        "plan.toml",
        'trials = 0\nalgorithms = ["mine.py:alg", "lab/a/mine.py:alg", "lab/b/mine.py:alg"]\n'
        '[methods."mine.py:alg"]\nlr = 1\n[methods."lab/b/mine.py:alg"]\nlr = 2\n',
    )
    settings = read_file(Path("plan.toml").resolve())
    assert [method.fixed.get("lr") for method in read_plan(settings).methods] == [1, None, 2]
    (alone,) = read_plan(settings, {"algorithms": settings["algorithms"][2:]}).methods
    assert (alone.label, alone.fixed["lr"]) == ("mine.py:alg", 2)


@pytest.mark.parametrize("helper", ["rates", "lab.rates"])
def test_a_file_imports_its_own_neighbours(helper):
    for folder, rate in (("a", 0.25), ("b", 0.5)):
        write(f"{folder}/{helper.replace('.', '/')}.py", f"RATE = {rate}")
        write(f"{folder}/mine.py", f"from {helper} import RATE\n" + with_rate("RATE"))
    found = [find_algorithm(f"{folder}/mine.py:alg", {}).lr for folder in "abab"]
    assert found == [0.25, 0.5, 0.25, 0.5]


def test_a_file_is_run_once(namesakes):
    write("a/mine.py", CLASHING.format(name="share"))
    names = ("a/mine.py:Mine", "b/mine.py:alg", "a/mine.py:Mine")
    first, _, again = (find_algorithm(name, {}) for name in names)
    assert type(first) is type(again)


@pytest.mark.parametrize("stem", ["random", "rule.v2"])
def test_a_file_may_have_any_name(stem):
    before = sys.modules["random"]
    write(f"{stem}.py", CLASHING.format(name="share"))
    assert find_algorithm(f"{stem}.py:Mine", {"share": 0.5}).share == 0.5
    assert sys.modules["random"] is before


def test_a_missing_file_is_not_taken_for_its_namesake(namesakes):
    said = fewsync("compare --algorithms a/mine.py:alg,c/mine.py:alg", code=2)
    assert "Cannot import c/mine.py:alg" in said


def test_a_name_that_the_command_has_too_is_pointed_out(caplog):
    write("mine.py", CLASHING.format(name="lr_decay"))
    fewsync(f"run {SMALL} --algorithm mine.py:Mine --set lr_decay=0.5 --out a")
    assert "Mine has a setting called lr_decay" in caplog.text
    assert "stays at 0.25" in caplog.text
    assert read("a/config.toml")["lr_decay"] == 0.5


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("compression", "run --set hyperparameters.compression=0.5"),
        ("drop_rate", "run settings.toml"),
        ("drop_rate", "compare settings.toml --trials 0"),
        ("trials", "compare --set hyperparameters.trials=0"),
        ("lr_decay", "compare"),
    ],
)
def test_such_a_name_is_neither_set_nor_tuned_in_place_of_the_commands(name, command):
    write("mine.py", CLASHING.format(name=name))
    write("settings.toml", f"[hyperparameters]\n{name} = 0.5\n")
    said = fewsync(f"{command} {SMALL} --algorithm mine.py:Mine --out a", code=2)
    assert name in said
    assert "Rename the algorithm's" in said
    assert not Path("a").exists()
