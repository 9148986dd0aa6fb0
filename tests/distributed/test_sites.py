"""Sites that come and go, in network namespaces. `benchmarks.failures` has every scenario."""

import time
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fewsync
from benchmarks.failures import scenarios
from benchmarks.failures.cluster import Cluster
from benchmarks.failures.site import Job, enter
from fewsync.core.errors import FewsyncError
from tests.ranks import can_make_namespaces, in_processes
from tests.support import make_mlp

in_namespaces = pytest.mark.skipif(
    not (can_make_namespaces() and find_spec("torchft")), reason="needs root, iproute2 and torchft"
)


@pytest.mark.slow
@in_namespaces
def test_every_step_of_the_site_that_stays_reaches_the_model_once():
    with Cluster(Job("fedavg", timeout=6, width=64, ranks=2, sharded=True)) as cluster:
        scenarios.begin(cluster)
        for scenario in (scenarios.joins_late, scenarios.killed_in_mid_sum):
            assert scenarios.cost_of(scenario, cluster).rounds_lost == 0
        ends = cluster.finish()
    assert len(ends) == 6
    assert len({end["weights"] for end in ends}) == 1
    assert set(ends[0]["sites"]) <= {"site0", "site1", "site2"}
    # Each of three joiners skips one stale step, in a round that it shares with others.
    assert ends[0]["step"] - 1.4 < ends[0]["odometer"] < ends[0]["step"] + 0.01


@pytest.mark.slow
@in_namespaces
def test_sparse_overlapped_syncs_outlive_the_lighthouse_and_a_stranger():
    job = Job("sparseloco", {"retain": 0.5}, {"overlap": 4}, timeout=6, width=64)
    with Cluster(job) as cluster:
        scenarios.begin(cluster)
        (refusal,) = in_processes(_error_for, (cluster.hosts[2], cluster.address))
        assert scenarios.cost_of(scenarios.lighthouse_restarts, cluster).rounds_lost == 0
        first, second = cluster.finish()
    assert "algorithm is FedAvg here, and something else in the run" in refusal
    assert first["weights"] == second["weights"]


def _sum_over_a_slow_link(host, first, rank):
    enter(host.namespace)
    dist.init_process_group("gloo", f"tcp://{first.address}:29500", rank=rank, world_size=2)
    model = nn.ParameterList([torch.zeros(250_000), torch.zeros(900_000)])
    optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every=1, timeout=2)
    for parameter in model:
        parameter.grad = torch.full_like(parameter, rank)
    optimizer.step()
    time.sleep(0.5)
    return optimizer.stats.seconds_waiting, model[1].unique().tolist()


@pytest.mark.slow
@in_namespaces
def test_a_transfer_that_is_moving_may_outlast_the_timeout():
    with Cluster(Job()) as cluster:
        hosts = cluster.hosts
        ends = in_processes(_sum_over_a_slow_link, *((hosts[r], hosts[0], r) for r in range(2)))
    for seconds, values in ends:
        assert seconds > 3  # 4.6 MB at 10 Mbit/s can take no less.
        assert values == [-0.5]


@pytest.mark.parametrize("name", ["scaffold", "feddyn", "des-loc"])
def test_an_algorithm_for_a_fixed_set_of_workers_is_refused(name):
    with pytest.raises(fewsync.InputError, match="fixed set of workers"):
        fewsync.LocalOptimizer(make_mlp(), fewsync.algorithm(name), sync_every=2, lighthouse="")


def _error_for(host, address):
    enter(host.namespace)
    options = {"sync_every": 2, "lighthouse": address, "timeout": 2}
    with pytest.raises(FewsyncError) as raised:
        fewsync.LocalOptimizer(make_mlp(), fewsync.FedAvg(), **options).step()
    return str(raised.value)


@in_namespaces
def test_a_wrong_address_is_named():
    with Cluster(Job()) as cluster:
        host = cluster.hosts[0]
        absent, malformed = in_processes(_error_for, (host, cluster.address), (host, "10.78.0.4"))
    assert f"No lighthouse answers at {cluster.address}" in absent
    assert "lighthouse must be such as" in malformed
