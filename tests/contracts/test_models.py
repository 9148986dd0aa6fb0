"""What trains in a plain loop trains on every driver, to the same weights."""

import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fewsync
from tests.contracts import reference
from tests.contracts.drivers import Federation, needs
from tests.contracts.reference import assert_same
from tests.support import make_clients, make_mlp

pytestmark = [needs("module"), pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")]


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        return super().forward(x)


class ClampsInPlace(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class OddBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("is_warm", torch.tensor(False))
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        self.calls += 1
        self.is_warm.fill_(True)
        self.centre = 0.5 * self.centre + x.detach().mean(0)
        return x - self.centre


class Centres(nn.Module):
    """It learns its width from its first batch."""

    def __init__(self, start):
        super().__init__()
        self.register_buffer("centre", start)

    def forward(self, x):
        if self.centre is None or not self.centre.numel():
            self.centre = x.new_zeros(x.shape[1])
        self.centre.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


class Shuffles(nn.Module):
    """Its first batch makes an integer, a boolean and a complex buffer."""

    def __init__(self, start):
        super().__init__()
        for name in ("order", "kept", "turn"):
            self.register_buffer(name, start)

    def forward(self, x):
        if self.order is None or not self.order.numel():
            self.order = torch.arange(x.shape[1])
            self.kept, self.turn = self.order > 1, self.order * 0.5j
        self.order = self.order.roll(1)
        return x[:, self.order] * self.kept + self.turn.imag


def frozen_and_tied():
    model = make_mlp(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[3].weight = model[1].weight
    model[0].requires_grad_(False)
    return model


def tied_by_memory():
    model = make_mlp(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[3].weight.data = model[1].weight.data.t()
    return model


def unused_parameter():
    model = make_mlp()
    model.spare = nn.Parameter(torch.ones(2, dtype=torch.float64))
    return model


def with_first_layer(change):
    model = make_mlp()
    change(model[0])
    return model


MODELS = {
    "batchnorm": lambda: make_mlp(nn.BatchNorm1d(8)),
    "odd buffers": lambda: make_mlp(OddBuffers()),
    "frozen and tied": frozen_and_tied,
    "tied by memory": tied_by_memory,
    "unused parameter": unused_parameter,
    "assigns weight.data": lambda: make_mlp(MaxNorm(8, 8)),
    "clamps weight.data": lambda: make_mlp(ClampsInPlace(8, 8)),
    "weight_norm hook": partial(with_first_layer, nn.utils.weight_norm),
    "weight_norm parametrisation": partial(with_first_layer, parametrizations.weight_norm),
    "pruned": partial(with_first_layer, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "gradient hook": partial(with_first_layer, lambda layer: layer.bias.register_hook(torch.neg)),
}


TRACEABLE = {"batchnorm", "odd buffers", "frozen and tied", "unused parameter", "gradient hook"}


def cases(names):
    marks = pytest.mark.falls_back
    return [name if name in TRACEABLE else pytest.param(name, marks=marks) for name in names]


@pytest.mark.parametrize("name", cases(MODELS))
def test_an_awkward_model(name, train):
    job = Federation(make_model=MODELS[name])
    assert_same(train(job), reference.fedavg(job))


@dataclass(frozen=True, kw_only=True)
class LooksElsewhere(fewsync.FedAvg):
    def step(self, worker, gradient):
        g = gradient(worker.y).clone()
        gradient(worker.x / 2)
        worker.y.sub_(g, alpha=worker.round.lr)


@needs("own step")
@pytest.mark.parametrize("name", cases(["odd buffers", "assigns weight.data", "tied by memory"]))
def test_a_second_gradient_leaves_no_trace_in_the_model(name, train):
    job = Federation(LooksElsewhere(), MODELS[name])
    assert_same(train(job), reference.fedavg(job))


@needs("new buffers")
@pytest.mark.parametrize("start", [torch.zeros(0), None], ids=["resized", "made"])
@pytest.mark.parametrize("layer", [Centres, Shuffles])
def test_a_buffer_that_a_forward_pass_shapes(layer, start, train):
    job = Federation(make_model=lambda: make_mlp(layer(start)))
    assert_same(train(job), reference.fedavg(job))


def test_a_client_whose_labels_are_all_ignored_counts_as_unmoved(train):
    clients = make_clients([5, 11])
    clients[0][1].fill_(-100)
    job = Federation(clients=clients)
    assert_same(train(job), reference.fedavg(job))
