"""The fast engines against the plain one, and the sharing of work among threads."""

import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fewsync
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.engines import choice
from fewsync.engines.threads import balanced, waves
from tests.support import assert_same_history, assert_same_model, flat, make_clients, make_mlp


@pytest.fixture
def choices(monkeypatch):
    """What was chosen, so that a test can tell that it reached the path it is about."""
    chosen, choose = [], choice.Chooser.choose

    def spy(*arguments):
        chosen.append(choose(*arguments))
        return chosen[-1]

    monkeypatch.setattr(choice.Chooser, "choose", spy)
    return chosen


def assert_agrees_with_loop(model, clients, algorithm, engine, workers=1, **options):
    options = {"rounds": 2, "batch_size": 4, "test": clients[-1]} | options
    expected = fewsync.simulate(model, clients, algorithm, engine="loop", **options)
    found = fewsync.simulate(model, clients, algorithm, engine=engine, workers=workers, **options)
    assert_same_model(found.model, expected.model, tolerance=1e-8)
    assert_same_history(found.history, expected.history)
    assert engine in ("auto", found.engine)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    width=st.sampled_from([3, 100]),
    layers=st.lists(st.sampled_from(["linear", "unbiased", "gelu", "norm", "dropout"]), max_size=3),
    name=st.sampled_from(["fedavg"] * 8 + list(ALGORITHMS)),
    extras=st.sampled_from([{}, {}, {"weight_decay": 0.1}, {"clip_norm": 0.5}]),
    work=st.sampled_from([{"local_epochs": 1}, {"local_epochs": 2}, {"local_steps": 5}]),
    batch_size=st.sampled_from([4, 16, None]),
    engine=st.sampled_from(["tuned", "batched", "compiled", "compiled"]),
    workers=st.integers(1, 3),
)
def test_engines_agree(sizes, width, layers, name, extras, work, batch_size, engine, workers):
    kinds = {
        "linear": lambda: nn.Linear(width, width),
        "unbiased": lambda: nn.Linear(width, width, bias=False),
        "gelu": nn.GELU,
        "norm": lambda: nn.LayerNorm(width),
        "dropout": nn.Dropout,
    }
    torch.manual_seed(0)
    model = make_mlp(*(kinds[kind]() for kind in layers), width=width)
    algorithm, clients = fewsync.algorithm(name, **extras), make_clients(sizes)
    assert_agrees_with_loop(
        model, clients, algorithm, engine, workers, batch_size=batch_size, **work
    )


def test_a_step_may_change_the_model_itself():
    class Projected(fewsync.FedAvg):
        def step(self, worker, gradient):
            super().step(worker, gradient)
            worker.y.clamp_(-0.05, 0.05)

    model = make_mlp(nn.Linear(100, 100), width=100)
    assert_agrees_with_loop(model, make_clients([9, 9, 9]), Projected(), "batched")


def test_unequal_clients_keep_their_own_batch_statistics():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(8, 3)).double()
    clients = make_clients([1, 3, 33, 33], shape=(2, 4))
    assert_agrees_with_loop(model, clients, fewsync.FedAvg(), "batched", batch_size=32)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 9.0]).double()),
        lambda output, target: F.cross_entropy(output, target) + output.mean(0).square().sum(),
    ],
    ids=["class weights", "not a mean over examples"],
)
def test_unequal_clients_under_any_loss(loss):
    clients = make_clients([1, 3, 3, 6, 9])
    assert_agrees_with_loop(make_mlp(), clients, fewsync.FedAvg(), "batched", loss=loss)


class ConvNet(nn.Module):
    def __init__(self, branches=False, views=True):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(16, 3)
        self.branches, self.views = branches, views

    def forward(self, x):
        if self.branches and x.sum() > 0:
            x = -x
        x = F.max_pool2d(F.relu(self.norm(self.first(x))), 2)
        x = F.dropout2d(F.max_pool2d(self.second(x).tanh(), 2), 0.3, self.training)
        return self.head(x.view(x.size(0), -1) if self.views else x.flatten(1))


@pytest.mark.parametrize("model", [ConvNet(), ConvNet(True, views=False), ConvNet(True)])
def test_convolutions_run_channels_last_whatever_the_code_around_them(model, choices):
    clients = make_clients([5, 8, 11], shape=(1, 10, 10))
    assert_agrees_with_loop(model.double(), clients, fewsync.FedAvg(), "tuned", workers=2)
    assert choices[-1].engine.reorders


@pytest.mark.falls_back
def test_a_write_through_a_view_keeps_the_plain_layout(caplog):
    class Writes(ConvNet):
        def forward(self, x):
            x = self.first(x)
            if x.mean() > 0.3:  # in no trial
                x.view(len(x), -1)[:, 0] = 0
            return self.head(x.flatten(1)[:, :16])

    clients = make_clients([5, 8, 11], shape=(1, 10, 10))
    model = Writes().double()
    nn.init.constant_(model.first.weight, 0.1)
    clients[0][0].add_(1)
    found, expected = (
        fewsync.simulate(model, clients, fewsync.FedAvg(), rounds=2, engine=engine)
        for engine in ("tuned", "loop")
    )
    assert_same_model(found.model, expected.model)
    assert "in place" in caplog.text


@pytest.mark.parametrize("engine", ["tuned", "batched", "compiled"])
def test_augmentation_is_the_same_on_every_engine(engine):
    model, clients = ConvNet().double(), make_clients([6, 6, 11], shape=(1, 10, 10))
    augment = fewsync.data.FlipCrop(2)
    assert_agrees_with_loop(model, clients, fewsync.FedAvg(), engine, augment=augment)
    runs = (
        fewsync.simulate(model, clients, fewsync.FedAvg(), rounds=1, augment=a)
        for a in (None, augment)
    )
    assert not torch.equal(*(flat(run.model) for run in runs))


@pytest.mark.parametrize(("name", "shape"), [("mlp", (784,)), ("cnn", (3, 32, 32))])
def test_a_float32_round_is_within_1e_4_of_the_loop(name, shape):
    torch.manual_seed(0)
    model = fewsync.models.build(name, shape, 3)
    clients = make_clients([20, 25, 30, 30], shape, dtype=torch.float32)
    found, expected = (
        fewsync.simulate(model, clients, fewsync.FedAvg(), rounds=1, batch_size=10, engine=engine)
        for engine in ("auto", "loop")
    )
    assert found.engine != "loop"
    assert (flat(found.model) - flat(expected.model)).norm() < 1e-4 * flat(expected.model).norm()


def test_a_memory_budget_limits_the_clients_at_work(choices):
    model, clients = make_mlp(width=1000), make_clients([4] * 30)  # 64 kB of weights
    assert_agrees_with_loop(model, clients, fewsync.FedAvg(), "auto", 2, memory_budget=600_000)
    assert 1 < choices[-1].engine.stack * choices[-1].threads <= 600_000 // 64_000


def test_work_is_balanced_and_leftovers_get_every_core():
    costs = [7, 5, 4, 3, 3, 2]
    assert [sum(costs[i] for i in share) for share in balanced(costs, 2)] == [12, 12]
    assert [list(map(len, wave)) for wave in waves([1] * 5, 2)] == [[2, 2], [1]]
    assert [list(map(len, wave)) for wave in waves([2, 1, 1], 2)] == [[1, 2]]


@pytest.mark.parametrize("failure", [None, ZeroDivisionError, KeyboardInterrupt])
def test_threads_are_used_and_then_left_as_they_were(failure):
    seen, before = set(), (threading.active_count(), torch.get_num_threads())

    def loss(output, target):
        seen.add(threading.current_thread())
        if failure and len(seen) == 3:
            raise failure
        return F.cross_entropy(output, target)

    def run():
        options = {"loss": loss, "workers": 3, "engine": "loop", "rounds": 5, "local_steps": 20}
        fewsync.simulate(make_mlp(), make_clients([5] * 6), fewsync.FedAvg(), **options)

    if failure:
        with pytest.raises(failure):
            run()
    else:
        run()
    assert len(seen) == 3
    assert (threading.active_count(), torch.get_num_threads()) == before
