"""What goes wrong, and what it costs the first site, which stays.

The last site takes the blow. If it has several ranks, only one of them is killed, frozen or slowed.
"""

import os
import signal
import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from benchmarks.failures.cluster import Cluster
from benchmarks.failures.site import STEP


def _carry_on_and_restart(cluster: Cluster, *numbers: int) -> None:
    cluster.until(lambda: cluster.sites[0].company == 3 - len(numbers))
    cluster.advance(10)
    for number in numbers:
        cluster.start(number)


def killed_in_mid_round(cluster: Cluster) -> None:
    cluster.until(lambda: 3 <= cluster.sites[2].step % 10 <= 6)
    cluster.sites[2].victim.kill()
    _carry_on_and_restart(cluster, 2)


def killed_in_mid_sum(cluster: Cluster) -> None:
    cluster.sites[2].order("die in a sum")
    _carry_on_and_restart(cluster, 2)


def two_killed(cluster: Cluster) -> None:
    for number in (1, 2):
        cluster.sites[number].victim.kill()
    _carry_on_and_restart(cluster, 1, 2)


def frozen(cluster: Cluster) -> None:
    os.kill(cluster.sites[2].victim.pid, signal.SIGSTOP)
    cluster.until(lambda: cluster.sites[0].company == 2)
    cluster.advance(20)
    os.kill(cluster.sites[2].victim.pid, signal.SIGCONT)


def stuck_between_steps(cluster: Cluster) -> None:
    cluster.sites[2].order("hang", 2 * cluster.job.timeout)
    cluster.until(lambda: cluster.sites[0].company == 2)


def cut_off_for_20_s(cluster: Cluster) -> None:
    cluster.connect(2, False)
    cluster.run_for(20)
    assert cluster.sites[0].company == 2
    cluster.connect(2, True)


def three_times_slower(cluster: Cluster) -> None:
    cluster.sites[2].order("pause", 3 * STEP)
    cluster.advance(50)


def joins_late(cluster: Cluster) -> None:
    cluster.advance(30)
    cluster.start(2)


def lighthouse_restarts(cluster: Cluster) -> None:
    cluster.lighthouse.kill()
    cluster.run_for(2)
    cluster.start_lighthouse()
    cluster.advance(20)


SCENARIOS = [
    *(joins_late, killed_in_mid_round, killed_in_mid_sum, two_killed, frozen),
    *(stuck_between_steps, cut_off_for_20_s, three_times_slower, lighthouse_restarts),
]


class Cost(NamedTuple):
    pause: float
    """The first site's longest, in seconds, while there was a lighthouse."""
    rounds_lost: int
    """By the first site."""


def begin(cluster: Cluster) -> None:
    """With two sites, so `joins_late` comes next."""
    cluster.start_lighthouse()
    cluster.start(0)
    cluster.start(1)
    cluster.gather()


def cost_of(scenario: Callable[[Cluster], None], cluster: Cluster) -> Cost:
    """Until all three sites are together again."""
    began = time.monotonic()
    scenario(cluster)
    cluster.gather()
    cluster.advance(10)
    reports = [report for report in cluster.sites[0].reports if report["time"] > began]
    times = [began, *(report["time"] for report in reports)]
    lost = sum("missed a sync" in line for report in reports for line in report["lines"])
    pauses = [after - max(before, cluster.lighthouse_since) for before, after in pairwise(times)]
    return Cost(max(pauses), lost)
