"""The manual's examples run. A block marked `python` is whole; one marked `py` is a fragment."""

import doctest
import importlib
import re
import shlex
import sys
import tomllib
import types
from pathlib import Path

import pytest
import typer

from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.cli import app
from fewsync.cli.flags import is_recipe
from fewsync.experiments.comparison.reading import read_plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = {"flower": "flwr", "huggingface": "transformers"}


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.stem in EXTRAS:
        pytest.importorskip(EXTRAS[page.stem])
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", script)
    for example in examples(page):
        exec(compile(example, str(page), "exec"), vars(script))


def commands():
    blocks = (b for p in PAGES for b in re.findall(r"^```sh\n(.*?)^```", text_of(p), re.S | re.M))
    lines = (line for block in blocks for line in block.replace("\\\n", " ").splitlines())
    found = (re.search(r"(?:^|-m )fewsync (.*)", line) for line in lines)
    return sorted({shlex.join(shlex.split(match[1], comments=True)) for match in found if match})


@pytest.mark.parametrize("line", commands())
def test_commands_parse_and_name_what_exists(line, monkeypatch):
    """Most need data or hours. Those that need neither run in the tests of the command."""
    monkeypatch.chdir(ROOT)
    command, words = typer.main.get_command(app), shlex.split(line)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    given = command.make_context("fewsync", words).params
    if (source := given.get("source")) and not is_recipe(source):
        assert Path(source).is_file()
    names = [given.get("algorithm"), *",".join(given.get("algorithms") or ()).split(",")]
    assert {name for name in names if name and ":" not in name} <= set(ALGORITHMS)


@pytest.mark.parametrize("page", ["simulating.md", "comparing.md"])
def test_the_settings_file_is_valid(page):
    (block,) = re.findall(r"^```toml\n(.*?)^```", text_of(ROOT / "docs" / page), re.S | re.M)
    assert read_plan(tomllib.loads(block)).methods


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text_of(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "source",
    [
        p.relative_to(ROOT / "src")
        for p in sorted((ROOT / "src").rglob("*.py"))
        if b">>> " in p.read_bytes()
    ],
    ids=str,
)
def test_docstring_examples(source):
    for part, extra in EXTRAS.items():
        if part in str(source):
            pytest.importorskip(extra)
    outcome = doctest.testmod(importlib.import_module(".".join(source.with_suffix("").parts)))
    assert outcome.attempted
    assert not outcome.failed
