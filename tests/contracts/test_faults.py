"""What is not finite never reaches the model."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import fewsync
from tests.contracts import reference
from tests.contracts.drivers import Federation, needs
from tests.contracts.reference import assert_same
from tests.support import make_clients, make_mlp

pytestmark = needs("finite check")


def with_batchnorm():
    return make_mlp(nn.Tanh(), nn.BatchNorm1d(8))


def assert_left_out(bad, value, job, train):
    clients = make_clients([5, 11])
    clients[bad][0][2, 1] = value
    alone = replace(job, clients=[clients[1 - bad]])
    assert_same(train(replace(job, clients=clients)), reference.any_algorithm(alone))


@pytest.mark.parametrize(("bad", "value"), [(0, math.nan), (1, math.inf)])
def test_a_client_that_is_not_finite_is_left_out_with_its_buffers(bad, value, train):
    assert_left_out(bad, value, Federation(fewsync.FedAdamom(), with_batchnorm), train)


@needs("own step", "memory")
@pytest.mark.parametrize("name", ["local-adam", "diloco", "fafed", "minibatch-adam"])
def test_the_state_of_a_client_that_is_left_out_reaches_nobody(name, train):
    assert_left_out(0, math.nan, Federation(fewsync.algorithm(name)), train)


class WatchesItsInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.largest.copy_(x.max())
        return x.nan_to_num()


def test_a_buffer_that_is_not_finite_is_enough(train):
    job = Federation(make_model=lambda: nn.Sequential(WatchesItsInputs(), make_mlp()))
    assert_left_out(1, math.nan, job, train)


def kept_model(train, job):
    """A simulation that never stepped raises an error, which holds the model."""
    try:
        return train(job)
    except fewsync.DivergedError as error:
        return error.result.model.state_dict()


def test_with_no_finite_client_the_model_stays(train):
    clients = [(inputs * math.nan, targets) for inputs, targets in make_clients([5, 11])]
    job = Federation(fewsync.FedAdam(), with_batchnorm, clients)
    assert_same(kept_model(train, job), with_batchnorm().state_dict(), tolerance=0)


def test_a_server_step_that_overflows_is_not_taken(train):
    def make_model():
        return with_batchnorm().float()

    clients = [(inputs.float(), targets) for inputs, targets in make_clients([5, 11])]
    job = Federation(fewsync.FedAvg(server_lr=1e38), make_model, clients)
    assert_same(kept_model(train, job), make_model().state_dict(), tolerance=0)


@dataclass(frozen=True, kw_only=True)
class SpoilsItsState(fewsync.FedAvgM):
    """From its third step on, the model is fine and the state is not."""

    def init_server(self, x):
        return super().init_server(x) | {"steps": x.new_zeros(1)}

    def apply(self, x, state, mean, round):
        super().apply(x, state, mean, round)
        state["steps"] += 1
        state["steps"].masked_fill_(state["steps"] > 2, math.nan)


def test_the_last_finite_model_is_kept_when_the_servers_state_fails(train):
    expected = reference.any_algorithm(Federation(fewsync.FedAvgM(), with_batchnorm, rounds=2))
    assert_same(train(Federation(SpoilsItsState(), with_batchnorm, rounds=4)), expected)
