"""A hook that a subclass overrides acts, or the subclass is refused. It is never skipped."""

from dataclasses import dataclass

import pytest

import fewsync
from tests.contracts import reference
from tests.contracts.drivers import Federation, needs
from tests.contracts.reference import assert_same

algorithm = dataclass(frozen=True, kw_only=True)


@algorithm
class ClampsInFinish(fewsync.FedAvg):
    def finish(self, worker):
        upload = super().finish(worker)
        upload["delta"].clamp_(-0.01, 0.01)
        return upload


@algorithm
class HalvesInApply(fewsync.FedAvg):
    def apply(self, x, state, mean, round):
        x.add_(mean["delta"] / 2)


@algorithm
class HalvesTheServersRate(fewsync.FedAvg):
    def server_rate(self, round):
        return 0.5


@algorithm
class DoublesInStep(fewsync.FedAvg):
    def step(self, worker, gradient):
        worker.y.sub_(2 * worker.round.lr * gradient(worker.y))


@algorithm
class AssignsInStep(fewsync.FedAvg):
    def step(self, worker, gradient):
        worker.y = worker.y - 2 * worker.round.lr * gradient(worker.y)


@algorithm
class DoublesInPrepare(fewsync.FedAvg):
    def prepare(self, g, at, round):
        return g.mul_(2)


@algorithm
class DoublesInClip(fewsync.FedAvg):
    def clip(self, g, round):
        return g.mul_(2)


@algorithm
class ShrinksInBegin(fewsync.FedAvg):
    def begin(self, worker):
        super().begin(worker)
        worker.y.mul_(0.5)


@algorithm
class LimitsSteps(fewsync.FedAvg):
    def step_limit(self, round):
        return 1


@pytest.mark.parametrize(
    ("cls", "upload"),
    [
        (ClampsInFinish, lambda change: change.clamp(-0.01, 0.01)),
        (HalvesInApply, lambda change: change / 2),
        (HalvesTheServersRate, lambda change: change / 2),
    ],
    ids=["finish", "apply", "server_rate"],
)
def test_hooks_after_the_steps_act(cls, upload, train):
    job = Federation(cls())
    assert_same(train(job), reference.fedavg(job, upload=upload))


@needs("own step")
@pytest.mark.parametrize("cls", [DoublesInStep, AssignsInStep, DoublesInPrepare, DoublesInClip])
def test_hooks_of_the_step_act(cls, train):
    job = Federation(cls())
    assert_same(train(job), reference.fedavg(job, lr=0.2))


@needs("own step")
def test_begin_may_move_the_local_model(train):
    job = Federation(ShrinksInBegin())
    assert_same(train(job), reference.any_algorithm(job))


@needs("memory")
def test_a_limit_on_steps_holds(train):
    assert_same(train(Federation(LimitsSteps())), reference.fedavg(Federation(steps=1)))


@needs("foreign step")
@pytest.mark.parametrize("cls", [DoublesInStep, DoublesInPrepare, DoublesInClip, ShrinksInBegin])
def test_with_another_optimizer_a_hook_acts_or_is_refused(cls, train):
    job = Federation(cls())
    try:
        found = train(job)
    except fewsync.InputError as error:
        found = str(error)
    if isinstance(found, str):
        assert cls.__name__ in found
    else:
        assert_same(found, reference.any_algorithm(job))
