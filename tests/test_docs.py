"""The manual's examples are the promise of what keeps working, and `tests/manual.py` checks them.

A block marked `python` is whole, and runs. One marked `py` is a fragment.
"""

import contextlib
import logging
import re
import sys
from pathlib import Path

import pytest

from tests.manual import Manual, run_docstring, text_of

ROOT = Path(__file__).parents[1]
MANUAL = Manual(ROOT)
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


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """Examples write files, import from their folder, and turn on the compiler's log."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    logging.getLogger("fewsync.compiler").setLevel(logging.NOTSET)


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


@pytest.mark.parametrize("check", [pytest.param(check, id=name) for name, check in MANUAL.checks()])
@pytest.mark.draws
def test_the_examples_of_a_page(check):
    with skipped_without_extras():
        check()


@pytest.mark.parametrize(
    ("module", "text"),
    [pytest.param(module, text, id=name) for module, name, text in MANUAL.docstrings()],
)
def test_docstring_example(module, text):
    with skipped_without_extras():
        run_docstring(module, text)


@pytest.mark.slow
def test_the_tutorial_runs_in_a_kernel(tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = {kind for output in outputs for kind in output.get("data", ())}
    assert {"text/html", "image/png"} <= shown
    assert "Warning" not in "".join(output.get("text", "") for output in outputs)


@pytest.mark.parametrize("page", MANUAL.pages, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text_of(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def block(language, *lines):
    return "\n".join([f"```{language}", *lines, "```"])


@pytest.mark.parametrize(
    "page",
    [
        block("python", "import fewsync", "fewsync.FedAvg(gone=1)"),
        block("py", "from fewsync.data import gone"),
        block("py", "fewsync.simulate(model, clients, fewsync.FedAvg(gone=1))"),
        block("py", "fewsync.LocalOptimizer(model, algorithm, sync_every=2, gone=1)"),
        block("py", "predictor = fewsync.load(run)", "predictor.gone"),
        block("py", "predictor = fewsync.load(run)", "predictor.predict(frame, gone=1)"),
        block("toml", "gone = 1"),
        block("toml", "[methods.fedavg]", "gone = [1, 2]"),
        block("sh", "fewsync study saddle --gone 1"),
        block("sh", "fewsync run --set gone=1"),
        block("sh", "fewsync run gone"),
        block("sh", "fewsync run --dataset gone"),
        block("sh", "fewsync compare --algorithms fedavg,gone"),
        block("sh", "fewsync compare demo --vary gone=1,2"),
        block("sh", "torchrun examples/gone.py"),
        "Call `fewsync.data.gone`.",
        "Run `fewsync gone`.",
        "Run `fewsync report --gone`.",
    ],
)
def test_an_example_that_no_longer_works_is_found(page, tmp_path):
    (tmp_path / "old" / "examples").mkdir(parents=True)
    (tmp_path / "old" / "README.md").write_text(page)
    ((_, check),) = Manual(tmp_path / "old").checks()
    with pytest.raises(Exception, match="gone"):
        check()
