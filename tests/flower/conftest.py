import pytest


def pytest_pycollect_makemodule():
    """Without Flower, skip this folder before any of its modules is imported."""
    pytest.importorskip("flwr")
