from functools import partial

import pytest

from tests.contracts.drivers import ABILITIES, DRIVERS


def pytest_generate_tests(metafunc):
    """Run a contract on every driver that can do what it needs."""
    if "train" not in metafunc.fixturenames:
        return
    needed = {need for mark in metafunc.definition.iter_markers("needs") for need in mark.args}
    assert needed <= ABILITIES.keys()
    able = [name for name, driver in DRIVERS.items() if needed <= driver.can]
    metafunc.parametrize("train", able, indirect=True)


@pytest.fixture
def train(request):
    return partial(DRIVERS[request.param].run, request=request)
