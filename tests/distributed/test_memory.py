import sys
from contextlib import closing

import pytest

from benchmarks.memory import peak_copies
from tests.ranks import Ranks


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("setting", "most"), [("Local Adam", 9), ("Local Adam, int8", 12)])
def test_a_sync_needs_little_more_room_than_a_step(setting, most):
    with closing(Ranks(2)) as ranks:
        for copies in ranks(lambda rank: peak_copies(setting, layers=12)):
            assert most - 1.5 < copies <= most
