"""Folders that earlier releases really wrote still open. See tests/stored/make.py."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fewsync as library
from fewsync.reports import Report
from fewsync.reports.runs import read_run
from fewsync.runs.discovery import find_runs
from tests.command import fewsync
from tests.stored import make

STORED = Path(__file__).parents[1] / "stored"
RELEASES = sorted(path.name for path in STORED.glob("release-*"))
LAST_OF_0_1 = "release-1d8b666"


def stored(ending):
    """Each folder that has a file with this ending beside it, as ``release/name``."""
    files = sorted(STORED.glob(f"release-*/*{ending}"))
    return [file.relative_to(STORED).as_posix().removesuffix(ending) for file in files]


@pytest.fixture(autouse=True)
def copies():
    for name in ("data", *RELEASES):
        shutil.copytree(STORED / name, name)


@pytest.fixture
def no_report(monkeypatch):
    """Drawing a comparison's figures takes far longer than its rounds."""
    monkeypatch.setattr("fewsync.reports.write_report", lambda *_, **__: Report(Path("page"), ""))


def assert_reached_round_4(folder):
    # Not bit for bit, since another CPU made the stored files.
    expected = load_file(f"{folder}-round-4.safetensors")
    torch.testing.assert_close(load_file(make.model_in(folder)), expected)


@pytest.mark.parametrize("folder", stored("-round-4.safetensors"))
def test_a_run_resumes_to_what_its_own_release_reached(folder, no_report):
    name = Path(folder).name
    for rounds in (3, 4):  # The second time, the files are of today's format.
        if name in make.PROGRAMS:
            make.PROGRAMS[name](folder, rounds)
        else:
            fewsync(f"{make.COMMANDS[name].split()[0]} --resume {folder} --rounds {rounds}")
    assert_reached_round_4(folder)


@pytest.mark.parametrize("release", RELEASES)
def test_the_command_that_made_a_comparison_carries_it_on(release, no_report):
    folder = f"{release}/comparison"
    fewsync(f"{make.COMMANDS['comparison']} --model linear --set engine=loop --rounds 4 "
            f"--set tuning_rounds=2 --out {folder}")  # fmt: skip
    assert_reached_round_4(folder)


@pytest.mark.parametrize("folder", stored(".csv"))
def test_a_run_predicts_as_it_did(folder):
    examples = Path("data", make.NEW_EXAMPLES[Path(folder).name])
    fewsync(f"predict {folder} {examples} --probabilities --out now.csv")
    found, expected = (pd.read_csv(file, index_col=0) for file in ("now.csv", f"{folder}.csv"))
    pd.testing.assert_frame_equal(*(t.reset_index(drop=True) for t in (found, expected)))


def test_every_run_is_read_whole_and_a_repeat_of_it_has_the_same_settings():
    for folder in find_runs(map(Path, RELEASES)):
        assert read_run(folder).history.rounds == 2
    fewsync("run release-4d1746e/table/config.toml --out again")
    old, new = (read_run(Path(f).resolve()) for f in ("release-4d1746e/table", "again"))
    assert old.settings | {"data": None} == new.settings | {"data": None}
    assert old.identity == new.identity


@pytest.mark.parametrize("name", ["private", "private-comparison"])
def test_a_private_run_of_0_1_is_reported_as_not_private_and_does_not_resume(name):
    folder = f"{LAST_OF_0_1}/{name}"
    before = {path: path.read_bytes() for path in Path(folder).rglob("*.*")}
    said = fewsync(f"{make.COMMANDS[name].split()[0]} --resume {folder}", code=2)
    assert "anyone can subtract it" in said
    assert "Start a new run" in said
    assert before == {path: path.read_bytes() for path in Path(folder).rglob("*.*")}
    summary = fewsync(f"report {folder}")
    assert "not private" in summary
    assert "ε is above" not in summary
    assert "(not private)" in Path(folder, "report/tables/privacy.md").read_text()


@pytest.mark.parametrize("release", ["release-4d1746e", LAST_OF_0_1])
def test_a_run_that_misread_its_table_says_so(release):
    assert "0.1 misread it" in fewsync(f"run --resume {release}/misread --rounds 3", code=2)


def test_a_personal_run_of_0_1_is_cautioned_against_and_predicts_once_resumed():
    folder = f"{LAST_OF_0_1}/personal"
    assert "never trained" in read_run(Path(folder)).caution
    assert "trains no further" in fewsync(f"predict {folder} data/new.csv", code=2)
    fewsync(f"run --resume {folder}")
    assert fewsync(f"predict {folder} data/new.csv").count("\n") >= 3


def test_a_comparison_of_0_1_still_notices_a_change():
    folder = f"{LAST_OF_0_1}/python-comparison"
    model, clients, test = make.job()
    model[1].bias.data += 1
    options = {"test": test, "seeds": 1, "trials": 0, "rounds": 2, "out": folder}
    with pytest.raises(library.InputError, match="the model of seed 0"):
        library.compare(model, clients, ["fedavg"], **options)
    assert all(
        type(value) is int
        for value in json.loads(Path(folder, "fingerprints.json").read_text()).values()
    )
    table = Path("data/table.csv")
    table.write_text(table.read_text().replace("1.75", "1.5"))
    assert "the data changed" in fewsync(f"compare --resume {LAST_OF_0_1}/comparison", code=2)
