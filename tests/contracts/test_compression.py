"""Compression acts on each client's upload, before the mean."""

import torch

from tests.contracts import reference
from tests.contracts.drivers import Federation, needs
from tests.contracts.reference import assert_same
from tests.support import make_mlp

pytestmark = needs("compression")


def wide_mlp():
    """Short uploads travel as they are."""
    return make_mlp(width=70)


def distance(one, other):
    return torch.cat([(one[name] - other[name]).flatten() for name in one]).norm()


def test_bf16_rounds_each_upload(train):
    job = Federation(make_model=wide_mlp, compression="bf16")
    expected = reference.fedavg(job, upload=lambda change: change.float().bfloat16().double())
    assert_same(train(job), expected)


def test_int8_carries_what_it_rounds_away_into_the_next_round(train):
    def error_after(rounds):
        job = Federation(make_model=make_model, loss=linear, rounds=rounds, compression="int8")
        return distance(train(job), reference.fedavg(job))

    def make_model():
        torch.manual_seed(0)
        return torch.nn.Linear(4, 70).double()

    def linear(output, target):
        """Every round has the same change, so the same rounding would add up."""
        return (output * torch.linspace(-1, 1, 70)).mean()

    assert 1e-7 < error_after(16) < 2 * error_after(1)
