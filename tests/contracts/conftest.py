from functools import partial

import pytest

from tests.contracts.drivers import ABILITIES, DRIVERS

NOT_YET = {
    "test_a_server_step_that_overflows_is_not_taken": ("simulate",),
    "test_a_second_gradient_leaves_no_trace_in_the_model": ("simulate",),
    "test_an_awkward_model": ("simulate",),
    "test_a_buffer_that_a_forward_pass_shapes": ("simulate",),
    "test_a_client_whose_labels_are_all_ignored_counts_as_unmoved": ("simulate",),
}


def pytest_generate_tests(metafunc):
    """Run a contract on every driver that can do what it needs."""
    needed = {need for mark in metafunc.definition.iter_markers("needs") for need in mark.args}
    assert needed <= ABILITIES.keys()
    able = [name for name, driver in DRIVERS.items() if needed <= driver.can]
    able = [n for n in able if not n.startswith(NOT_YET.get(metafunc.function.__name__, ()))]
    metafunc.parametrize("train", able, indirect=True)


@pytest.fixture
def train(request):
    return partial(DRIVERS[request.param].run, request=request)
