"""Who gets into a run. The sites are threads, beside a real lighthouse in a network namespace."""

import copy
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from unittest import mock

import pytest
import torch
from torch import nn

import fewsync
from benchmarks.failures.cluster import Cluster
from benchmarks.failures.site import Job, enter
from tests.distributed.loops import training_in
from tests.distributed.test_sites import in_namespaces
from tests.ranks import in_processes
from tests.support import flat

pytestmark = [pytest.mark.slow, in_namespaces]


class Site:
    def __init__(self, address, secret="right", features=2, **options):
        self.model, self.rates = nn.Linear(features, 1), {}
        options |= {"sync_every": 4, "lighthouse": address, "timeout": 4}
        with mock.patch.dict(os.environ, FEWSYNC_SECRET=secret):
            self.optimizer = fewsync.LocalOptimizer(self.model, fewsync.FedAvg(), **options)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10_000)
        self.optimizer.add_scheduler(self.scheduler)

    def train(self, steps):
        for _ in range(steps):
            self.rates[self.optimizer.steps] = self.optimizer.param_groups[0]["lr"]
            self.optimizer.zero_grad()
            self.model(torch.ones(self.model.in_features)).backward()
            self.optimizer.step()
            self.scheduler.step()

    @contextmanager
    def training(self):
        """Train in a thread, and finish on leaving."""

        def run():
            while not stop.wait(0.01):
                self.train(1)
            self.optimizer.finish()

        stop = Event()
        self.train(8)
        with ThreadPoolExecutor() as pool:
            future = pool.submit(run)
            try:
                yield stop
            finally:
                stop.set()
            future.result()


def _inside(scenario, host, address):
    enter(host.namespace)
    try:
        scenario(address)
    except pytest.fail.Exception as failure:  # A pool passes on only an Exception.
        raise AssertionError(str(failure)) from None


def others_are_kept_out(address):
    first = Site(address)
    with first.training():
        for options, message in (
            ({"secret": "wrong"}, "FEWSYNC_SECRET is different"),
            ({"features": 3}, r"weight is \[1, 3\] float32"),
        ):
            other = Site(address, **options)
            before = flat(other.model)
            with pytest.raises(fewsync.InputError, match=message):
                other.train(1)
            assert flat(other.model).equal(before)

        model = nn.Linear(2, 1)
        stale = fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every=4)
        stale.sync()
        state = copy.deepcopy(stale.state_dict())
        training_in(state)["progress"] |= {"round": 9000, "shared_steps": 36_000}
        other = Site(address)
        other.optimizer.load_state_dict(state)
        with pytest.raises(fewsync.InputError, match="from another run"):
            other.train(4)
    assert list(first.rates) == list(range(first.optimizer.steps))
    with pytest.raises(fewsync.InputError, match="Set the environment variable FEWSYNC_SECRET"):
        Site(address, secret="")


def a_site_that_comes_back_goes_on_with_the_run(address):
    first, late = Site(address, overlap=2), Site(address, overlap=2)
    with first.training() as stop:
        late.train(6)
        saved = copy.deepcopy([part.state_dict() for part in (late.model, late.optimizer)])
        late.optimizer._lighthouse.lighthouse.heartbeat.stop()
        back = Site(address, overlap=2)
        for part, state in zip((back.model, back.optimizer), saved, strict=True):
            part.load_state_dict(state)
        while first.optimizer.steps < late.optimizer.steps + 20:
            time.sleep(0.01)
        back.train(16)
        stop.set()
        back.optimizer.finish()
    assert flat(back.model).equal(flat(first.model))
    for site, own_steps in (late, 1), (back, 6):
        shared = [step for step in list(site.rates)[own_steps:] if step in first.rates]
        assert len(shared) > 2
        assert [site.rates[step] for step in shared] == [first.rates[step] for step in shared]


def nobody_finishes_alone_after_the_run(address):
    first, idle = Site(address), Site(address)
    with first.training():
        idle.train(5)
        idle.optimizer._lighthouse.lighthouse.heartbeat.pause()
        while first.optimizer.steps < idle.optimizer.steps + 20:
            time.sleep(0.01)
    for site in (idle, Site(address)):
        with pytest.raises(fewsync.SyncError, match="would end alone"):
            site.optimizer.finish()


def a_wrong_secret_that_comes_first_does_not_stop_the_others(address):
    def run(site):
        while site.optimizer.steps < 24:
            site.train(1)
        site.optimizer.finish()
        return flat(site.model)

    wrong, *right = (Site(address, secret) for secret in ("wrong", "right", "right"))
    wrong.train(4)
    with ThreadPoolExecutor() as pool:
        ends = pool.map(run, right)
        with pytest.raises(fewsync.InputError, match="FEWSYNC_SECRET is different"):
            wrong.train(1000)
        assert torch.equal(*ends)


@pytest.mark.parametrize(
    "scenario",
    [
        others_are_kept_out,
        a_wrong_secret_that_comes_first_does_not_stop_the_others,
        a_site_that_comes_back_goes_on_with_the_run,
        nobody_finishes_alone_after_the_run,
    ],
)
def test_with_a_real_lighthouse(scenario):
    with Cluster(Job(timeout=2)) as cluster:
        cluster.start_lighthouse()
        in_processes(_inside, (scenario, cluster.hub, cluster.address))
