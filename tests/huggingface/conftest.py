import os

import pytest

from tests.ranks import Ranks


def _launched(size):
    """Ranks with torchrun's variables. Accelerate leaves global state, so no others share them."""

    def as_under_torchrun(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")

    def run(function):
        processes(as_under_torchrun)  # each time, since a failure replaces the processes
        return processes(function)

    processes = Ranks(size)
    yield run
    processes.close()


@pytest.fixture(scope="package")
def ranks():
    yield from _launched(2)


@pytest.fixture
def two_sites_of_two():
    yield from _launched(4)
