"""The manual's examples run. A block marked `python` is whole; one marked `py` is a fragment."""

import doctest
import importlib
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = {"flower": "flwr", "huggingface": "transformers"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.stem in EXTRAS:
        pytest.importorskip(EXTRAS[page.stem])
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", script)
    for example in examples(page):
        exec(compile(example, str(page), "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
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
