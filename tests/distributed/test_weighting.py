"""`examples=`, which weights the mean as `simulate` does by default."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from tests.distributed.loops import train, train_with_closure
from tests.support import assert_same_model, make_clients, make_mlp

SIZES = [40, 3, 11, 6]
CLIENTS = make_clients(SIZES)


def make_model():
    return make_mlp(nn.BatchNorm1d(70), width=70)


def simulated(algorithm, clients, **options):
    options |= {"rounds": 3, "local_steps": 2, "batch_size": None, "engine": "loop"}
    return fewsync.simulate(make_model(), clients, algorithm, **options).model


@pytest.mark.parametrize(
    ("name", "compression"),
    [
        *((name, None) for name in ("scaffold", "sparseloco", "fedvarp", "qfedavg")),
        ("local-sgdm", "int8"),
    ],
)
def test_ranks_equal_the_simulators_default(name, compression, four_ranks):
    def work(rank):
        model, (inputs, targets) = make_model(), CLIENTS[rank]
        options = {"compression": compression, "examples": SIZES[rank], "sync_every": 2}
        options["facts"] = {"full_loss": lambda: F.cross_entropy(model(inputs), targets)}
        optimizer = fewsync.LocalOptimizer(model, fewsync.algorithm(name), **options)
        train_with_closure(model, optimizer, CLIENTS[rank], 6)
        return model

    expected = simulated(fewsync.algorithm(name), CLIENTS, compression=compression)
    for model in four_ranks(work):
        assert_same_model(model, expected)


def test_an_inner_optimizers_state_is_weighted_too(two_ranks):
    def work(rank):
        model = make_model()
        inner = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        options = {"examples": SIZES[rank], "sync_every": 2, "inner": inner}
        optimizer = fewsync.LocalOptimizer(model, fewsync.LocalSGDM(), **options)
        return train(model, optimizer, CLIENTS[rank], 6)

    rule = fewsync.Composed(worker=fewsync.rules.HeavyBall(), state="average", lr=0.05)
    assert_same_model(two_ranks(work)[1], simulated(rule, CLIENTS[:2]))


def test_an_overlapped_sync_keeps_its_weights_in_a_checkpoint(two_ranks):
    def work(rank):
        saved = None
        for _ in range(2):
            model = nn.ParameterList([torch.zeros(1)])
            options = {"sync_every": 2, "overlap": 2, "examples": (3, 1)[rank]}
            parts = model, fewsync.LocalOptimizer(model, fewsync.FedAvg(lr=1), **options)
            for part, state in zip(parts, saved or (), strict=False):
                part.load_state_dict(state)
            for _ in range(3):
                model[0].grad = torch.tensor([(1.0, 5.0)[rank]])
                parts[1].step()
            saved = copy.deepcopy([part.state_dict() for part in parts])
        parts[1].finish()
        return model[0].item()

    assert two_ranks(work) == [-6 * (3 * 1 + 1 * 5) / 4] * 2


def test_on_only_some_ranks_it_is_an_error_on_all(two_ranks):
    def work(rank):
        with pytest.raises(fewsync.InputError, match="examples="):
            fewsync.LocalOptimizer(
                make_mlp(), fewsync.FedAvg(), sync_every=2, examples=(5, None)[rank]
            )

    two_ranks(work)
