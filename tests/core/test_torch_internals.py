import runpy
import sys

import pytest
import torch

from fewsync.core import torch_internals


def imported_without(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    return runpy.run_path(torch_internals.__file__)


def test_a_torch_without_its_table_of_decompositions_still_serves(monkeypatch):
    assert torch_internals.decompositions
    assert imported_without("torch._decomp", monkeypatch)["decompositions"] == {}


def test_a_torch_without_what_every_engine_needs_is_named(monkeypatch):
    with pytest.raises(ImportError) as caught:
        imported_without("torch.utils._python_dispatch", monkeypatch)
    assert f"does not work with torch {torch.__version__}" in str(caught.value)
