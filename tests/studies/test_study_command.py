import inspect
import json
import math
import sys

import pandas as pd
import pytest
import rich.progress  # noqa: F401  Its first import draws from Python's generator.
import torch
import typer
from PIL import Image
from typer.testing import CliRunner

from fewsync import InputError, studies
from fewsync.cli import app
from fewsync.cli import study as commands
from fewsync.core.seeding import GeneratorStates
from fewsync.reports.figures import save_pdf
from tests.ranks import output_of

SMALL = {
    "escape": "--variance 1.5 --sharpness 2,2.5,3 --runs 10 --pilot-rounds 10 --max-rounds 50",
    "saddle": "--rounds 5 --warmup 0 --runs 10",
    "heavy-tails": "--steps 4,6 --degrees 3 --runs 100",
    "local-vs-minibatch": "--problems weakly-convex --workers 1 --local-steps 1,8 --rounds 4 "
    "--noise 0.01,1 --runs 10",
}


def study(name, flags, *more):
    return CliRunner().invoke(app, ["study", name, *flags.split(), *map(str, more)])


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.draws
def test_a_study_writes_what_it_names_and_leaves_the_process_as_it_was(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fewsync.reports.figures.save_pdf", save_pdf)
    generators, threads = GeneratorStates(), torch.get_num_threads()
    result = study(name, SMALL[name], "--seed", 7)
    assert result.exit_code == 0, result.output
    assert not generators.have_moved()
    assert torch.get_num_threads() == threads
    assert f"{name} 1/" in result.stderr

    (folder,) = (tmp_path / "runs").iterdir()
    assert all(path.name in result.stdout for path in folder.glob("[!.]*"))
    with Image.open(folder / f"{name}.png") as image:
        assert image.width > 900
    assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")

    # The record repeats the study, and another seed does not.
    function = getattr(studies, name.replace("-", "_"))
    settings = json.loads((folder / f"{name}.json").read_text())["settings"]
    saved, again = pd.read_csv(folder / f"{name}.csv"), function(**settings)
    pd.testing.assert_frame_equal(saved, again.tables[name], check_dtype=False, atol=0)
    assert again.summary in result.stdout
    assert not again.tables[name].equals(function(**settings | {"seed": 8}).tables[name])


@pytest.mark.parametrize("name", SMALL)
def test_the_flags_are_the_functions_arguments(name):
    command = typer.main.get_command(commands.app).commands[name]
    context = command.make_context(name, [])
    flags = context.params
    arguments = inspect.signature(getattr(studies, name.replace("-", "_"))).parameters
    defaults = {key: argument.default for key, argument in arguments.items()}
    del flags["out"], defaults["progress"]
    assert {key: tuple(v) if isinstance(v, list) else v for key, v in flags.items()} == defaults
    # The help is the function's docstring, and a flag that is missing there would have none.
    assert all(flag.help and flag.help.endswith(".") for flag in context.command.params)


def test_listing_the_studies_needs_no_torch():
    script = (
        "import sys, fewsync.cli\n"
        "for words in (['--help'], ['study', '--help']):\n"
        "    fewsync.cli.app(words, standalone_mode=False)\n"
        "print('torch' in sys.modules)"
    )
    shown = output_of([sys.executable, "-c", script]).split()
    assert set(SMALL) <= set(shown)
    assert shown[-1] == "False"


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("escape", "--sharpness 1,2,2", "three different values"),
        ("escape", "--variance nan", "variance must be in"),
        ("escape", "--variance four", "variance must be a number, not 'four'"),
        ("escape", "--runs 100000 --max-rounds 100000", "Too large"),
        ("saddle", "--lr 1", "well under 1"),
        ("saddle", "--curvatures ,", "at least one value"),
        ("saddle", "--runs 1000000000", "Too large"),
        ("heavy-tails", "--degrees 2", "degrees must be in (2, 100]"),
        ("heavy-tails", "--lr 1.5", "lr must be in"),
        ("heavy-tails", "--steps 1000000", "Too large"),
        ("heavy-tails", "--seed -1", "seed must be"),
        ("local-vs-minibatch", "--problems convx", "Did you mean 'convex'?"),
        ("local-vs-minibatch", "--workers 2.5", "workers must be a whole number"),
        ("local-vs-minibatch", "--rounds 1000000", "Too large"),
    ],
)
def test_bad_settings_get_one_message(name, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = study(name, flags)
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_an_endless_list_is_refused():
    with pytest.raises(InputError, match="at most 32 values"):
        studies.heavy_tails(steps=range(1, 10**18))


@pytest.mark.parametrize("name", ["saddle.csv", "saddle.png", "saddle.pdf", "saddle.json"])
def test_a_file_in_the_way_is_kept_and_found_before_the_work(name, tmp_path):
    (tmp_path / name).write_text("[1]")
    result = study("saddle", "", "--out", tmp_path)
    assert result.exit_code == 2
    assert result.stderr.startswith(f"Error: {tmp_path / name} was not written by this command")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1]"]
    assert "Cannot write to the folder" in study("saddle", "", "--out", tmp_path / name).stderr


def test_a_study_replaces_its_own_files_until_someone_changes_them(tmp_path):
    def save(name, value):
        table = pd.DataFrame({"value": [value, math.nan]})
        studies.Study(name, {}, "", {f"{name}-table": table}, {}).save(tmp_path)

    for name, value in (("one", 1), ("other", 2), ("one", 3)):
        save(name, value)
    assert pd.read_csv(tmp_path / "one-table.csv")["value"][0] == 3
    assert pd.read_csv(tmp_path / "other-table.csv")["value"][0] == 2

    (tmp_path / "one-table.csv").write_text("my notes")
    with pytest.raises(InputError, match="has been edited since"):
        save("one", 4)
    assert (tmp_path / "one-table.csv").read_text() == "my notes"
