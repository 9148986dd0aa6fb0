"""A site's schedulers, when the run's step jumps. The reference is a site that missed nothing."""

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import fewsync
from fewsync.core.transport import pack, unpack
from fewsync.distributed.schedule import Place, Schedule


def warm_then_cool(optimizer):
    return [schedulers.LinearLR(optimizer, 0.1, 1, 5), schedulers.LinearLR(optimizer, 1, 0.1, 30)]


KINDS = {
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 40),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3, 2),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "milestones": lambda o: schedulers.MultiStepLR(o, [3, 20, 30]),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 1, total_steps=40),
    "sequential": lambda o: schedulers.SequentialLR(o, warm_then_cool(o), [5]),
    "chained": lambda o: schedulers.ChainedScheduler(warm_then_cool(o)),
}


class Site:
    def __init__(self, make, period=1):
        self.optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5, momentum=0.9)
        self.scheduler, self.period = make(self.optimizer), period
        self.schedule = Schedule(lambda: self.optimizer.param_groups, [self.scheduler])

    def rates(self, start, stop):
        rates = []
        for step in range(start, stop):
            self.schedule.begin_step(step)
            rates.append(self.optimizer.param_groups[0]["lr"])
            self.optimizer.step()
            self.schedule.catch_up(step)
            if (step + 1) % self.period == 0:
                self.scheduler.step()
        return rates

    def join(self, other):
        self.schedule.adopt(Place(*unpack(pack(other.schedule.place))))


@pytest.mark.parametrize("kind", KINDS)
def test_a_site_that_joins_or_misses_steps_has_the_runs_rates(kind):
    first, late, slow = (Site(KINDS[kind]) for _ in range(3))
    first.rates(0, 12)
    late.join(first)
    slow.rates(0, 3)
    expected = first.rates(12, 40)
    assert late.rates(14, 40) == pytest.approx(expected[2:], rel=1e-12)
    assert slow.rates(12, 40) == pytest.approx(expected, rel=1e-12)


def test_a_scheduler_that_counts_epochs_is_not_advanced_by_steps():
    first, late = (Site(lambda o: schedulers.ExponentialLR(o, 0.5), period=10) for _ in range(2))
    first.rates(0, 21)
    late.join(first)
    assert late.rates(28, 32) == [0.125, 0.125, 0.0625, 0.0625]


def test_another_kind_of_scheduler_is_refused():
    first, late = Site(KINDS["cosine"]), Site(KINDS["lambda"])
    first.rates(0, 2)
    late.join(first)
    with pytest.raises(fewsync.InputError, match=r"LambdaLR.*CosineAnnealingLR"):
        late.rates(2, 3)


def test_under_auto_a_rank_with_shorter_rounds_keeps_to_the_runs_schedule(two_ranks):
    def work(rank):
        model, rates = torch.nn.Linear(1, 1), {}
        optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every="auto")
        optimizer._auto.length, optimizer._auto.agree = (6, 3)[rank], lambda *_: None
        scheduler = schedulers.ExponentialLR(optimizer, 0.5)
        optimizer.add_scheduler(scheduler)
        while optimizer.steps < 18:
            rates[optimizer.steps] = optimizer.param_groups[0]["lr"]
            optimizer.step()
            scheduler.step()
        optimizer.finish()
        return rates

    assert two_ranks(work)[1] == {step: 0.5**step for step in range(18) if step % 6 < 3}


@pytest.mark.parametrize("added", [False, True])
def test_a_scheduler_that_could_fall_behind_is_named_once(added, caplog):
    model = torch.nn.Linear(1, 1)
    inner = torch.optim.SGD(model.parameters())
    optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every="auto", inner=inner)
    scheduler = schedulers.ExponentialLR(inner, 0.5)
    if added:
        optimizer.add_scheduler(scheduler)
    for _ in range(3):
        optimizer.step()
    assert caplog.text.count("add_scheduler") == (not added)


def test_another_optimizers_scheduler_is_refused():
    optimizer = fewsync.LocalOptimizer(torch.nn.Linear(1, 1), fewsync.FedAvg(), sync_every=2)
    with pytest.raises(fewsync.InputError, match="CosineAnnealingLR is not one"):
        optimizer.add_scheduler(Site(KINDS["cosine"]).scheduler)
