import os

import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    """Two ranks with torchrun's variables. Accelerate leaves global state, so no others share."""

    def as_under_torchrun(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")

    def run(function):
        processes(as_under_torchrun)  # each time, since a failure replaces the processes
        return processes(function)

    processes = Ranks(2)
    yield run
    processes.close()
