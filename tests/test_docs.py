"""The manual's examples run. A block marked `python` is whole; one marked `py` is a fragment."""

import ast
import contextlib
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
EXTRAS = {
    "accelerate",
    "datasets",
    "dp_accounting",
    "flwr",
    "peft",
    "tensorboard",
    "torchft",
    "transformers",
}


@contextlib.contextmanager
def skipped_without_extras():
    try:
        yield
    except Exception as error:
        cause = error
        while cause and not isinstance(cause, ModuleNotFoundError):
            cause = cause.__cause__ or cause.__context__
        if cause and (missing := str(cause.name).partition(".")[0]) in EXTRAS:
            pytest.skip(f"{missing} is not installed")
        raise


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", script)
    with skipped_without_extras():
        for example in examples(page):
            exec(compile(example, str(page), "exec"), vars(script))


@pytest.mark.slow
def test_the_tutorial_runs_in_a_kernel(tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = {kind for output in outputs for kind in output.get("data", ())}
    assert {"text/html", "image/png"} <= shown
    assert "Warning" not in "".join(output.get("text", "") for output in outputs)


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


def docstrings(node, name):
    """Read from the source, so that collecting them imports no extra."""
    if text := ast.get_docstring(node):
        yield name, text
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from docstrings(child, f"{name}.{child.name}")


def docstrings_with_examples():
    for path in sorted((ROOT / "src").rglob("*.py")):
        if ">>> " in (source := text_of(path)):
            module = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
            for name, text in docstrings(ast.parse(source), module):
                if ">>> " in text:
                    yield pytest.param(module.removesuffix(".__init__"), text, id=name)


@pytest.mark.parametrize(("module", "text"), list(docstrings_with_examples()))
def test_docstring_example(module, text, tmp_path, monkeypatch):
    """One under `Examples:` is for users to paste, so it gets none of its module's names."""
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", script)
    with skipped_without_extras():
        if "Examples:" not in text:
            vars(script).update(vars(importlib.import_module(module)))
        test = doctest.DocTestParser().get_doctest(text, {}, module, None, 0)
        test.globs = vars(script)
        try:
            doctest.DebugRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
        except doctest.UnexpectedException as failure:
            raise failure from failure.exc_info[1]
        except doctest.DocTestFailure as failure:
            pytest.fail(f">>> {failure.example.source}{failure.got}is not\n{failure.example.want}")
