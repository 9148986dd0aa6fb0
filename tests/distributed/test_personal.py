"""`personal=` on real ranks, and what `LocalOptimizer` leaves to a server."""

import copy

import pytest
import torch
from torch import nn

import fewsync
from fewsync import LocalOptimizer
from tests.distributed.loops import DATA, train
from tests.support import assert_same_model, make_mlp


def started(algorithm, personal):
    model = make_mlp(nn.BatchNorm1d(8))
    return model, LocalOptimizer(model, algorithm, sync_every=3, personal=personal)


@pytest.mark.parametrize(
    ("algorithm", "personal"),
    [
        (fewsync.FedAdam(), ["1.*"]),
        (fewsync.FedAvg(), ["1.running_*"]),
        (fewsync.SCAFFOLD(), ["0.*", "3.*"]),
        (fewsync.LocalAdam(lam=1e-3), ["3.*"]),
        (fewsync.MinibatchSGD(), ["3.*"]),
        (fewsync.SparseLoCo(eps=1e-3), ["3.*"]),
    ],
)
def test_ranks_have_the_simulators_models_across_a_restart(algorithm, personal, two_ranks):
    def work(rank):
        model, optimizer = started(algorithm, personal)
        train(model, optimizer, DATA[rank], 7)
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        model, optimizer = started(algorithm, personal)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        train(model, optimizer, DATA[rank], 5)
        optimizer.finish()
        return model.state_dict(), optimizer.stats.bytes_sent, saved[1]

    options = {"rounds": 4, "local_steps": 3, "batch_size": None, "weighting": "uniform"}
    model = make_mlp(nn.BatchNorm1d(8))
    expected = fewsync.simulate(model, DATA[:2], algorithm, personal=personal, **options)
    found = two_ranks(work)
    for rank, (state, sent, _) in enumerate(found):
        model.load_state_dict(state)
        assert_same_model(model, expected.client_model(rank), 1e-7)
        assert 2 * sent == sum(record["bytes_up"] for record in expected.history)
    with pytest.raises(fewsync.InputError, match="rank 1's personal tensors"):
        started(algorithm, personal)[1].load_state_dict(found[1][2])


def test_a_round_that_is_not_finite_leaves_personal_tensors_as_they_were():
    model, optimizer = started(fewsync.FedAvg(), ["1.*"])
    before = copy.deepcopy(train(model, optimizer, DATA[0], 3))
    train(model, optimizer, (DATA[0][0] * torch.nan, DATA[0][1]), 3)
    assert_same_model(model, before, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"privacy": fewsync.Privacy(epsilon=1)}, "before its noise"),
        ({"aggregator": fewsync.robust.Median()}, "trust one another"),
        ({"attack": fewsync.robust.Mimic([0])}, "for simulate"),
        ({"personal": "2.*", "overlap": 1}, "combine with overlap"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(fewsync.InputError, match=message):
        LocalOptimizer(make_mlp(), fewsync.FedAvg(), sync_every=3, **options)
