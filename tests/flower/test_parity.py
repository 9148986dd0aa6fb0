"""Cohorts, absent nodes and mixed clients give what they give in the simulator."""

import random

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from torch import nn

import fewsync
from tests.flower.support import (
    Grid,
    federate,
    fewsync_client,
    fewsync_grid,
    simulate,
    stock_client,
    stock_grid,
    strategy_for,
)
from tests.support import assert_same_model, make_clients, make_mlp

CLIENTS = make_clients([5, 9, 14, 20])


def normalised_mlp():
    # A bias before BatchNorm has a gradient of rounding noise, which Adam would magnify.
    return make_mlp(nn.Tanh(), nn.BatchNorm1d(8))


@pytest.mark.parametrize("name", ["fedavg", "fafed"])
def test_the_training_loss_equals_the_simulators(name):
    algorithm, model = fewsync.algorithm(name), normalised_mlp()
    grid = fewsync_grid(algorithm, model, CLIENTS)
    result = strategy_for(algorithm, model).start(grid, ArrayRecord(model.state_dict()), 3)
    expected = simulate(algorithm, model, CLIENTS, 3).history[-1]["train_loss"]
    assert result.train_metrics_clientapp[3]["train_loss"] == pytest.approx(expected, abs=1e-9)


def test_fedavg_equals_flowers_own():
    model = normalised_mlp()
    ours, theirs = (
        strategy.start(
            stock_grid(model, CLIENTS),
            ArrayRecord(model.state_dict()),
            num_rounds=4,
            train_config=ConfigRecord({"lr": 0.03}),
        )
        for strategy in (strategy_for(fewsync.FedAvg(), model), FlowerFedAvg(fraction_evaluate=0))
    )
    found, expected = ours.arrays.to_torch_state_dict(), theirs.arrays.to_torch_state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9, check_dtype=False)
    assert dict(ours.train_metrics_clientapp[4]) == pytest.approx(
        dict(theirs.train_metrics_clientapp[4])
    )


def test_both_kinds_of_client_share_a_round():
    algorithm, model = fewsync.FedAdamom(), normalised_mlp()
    grid = Grid([stock_client(model, CLIENTS[0]), fewsync_client(algorithm, model, CLIENTS[1])])
    expected = simulate(algorithm, model, CLIENTS[:2], 3).model
    assert_same_model(federate(algorithm, model, grid, 3), expected)


@pytest.mark.parametrize("weighting", ["examples", "uniform"])
@pytest.mark.parametrize(("name", "first_asked"), [("scaffold", 4), ("diloco", 2), ("fafed", 2)])
def test_sampled_cohorts_equal_the_simulator(name, first_asked, weighting):
    random.seed(0)
    algorithm, model = fewsync.algorithm(name), make_mlp()
    grid = fewsync_grid(algorithm, model, CLIENTS)
    found = federate(algorithm, model, grid, 6, fraction_train=0.5, weighting=weighting)

    # SCAFFOLD alone needs the size of every node, and asks for it once.
    assert [len(messages) for messages in grid.sent] == [first_asked, 2, 2, 2, 2, 2]
    cohorts = [
        [m.metadata.dst_node_id - 100 for m in sent if not m.content["fewsync.task"]["count_only"]]
        for sent in grid.sent
    ]
    options = {"sampler": lambda number, _: cohorts[number - 1], "weighting": weighting}
    assert_same_model(found, simulate(algorithm, model, CLIENTS, 6, **options).model)


def losing(app, in_round):
    """The node trains in that round, but its reply never arrives."""

    def lossy(message, context):
        reply = app(message, context)
        return None if message.content["config"]["server-round"] == in_round else reply

    return lossy


@pytest.mark.parametrize("name", ["scaffold", "diloco"])
def test_a_node_whose_reply_was_lost_forgets_that_round(name, caplog):
    algorithm, model = fewsync.algorithm(name), make_mlp()
    grid = fewsync_grid(algorithm, model, CLIENTS)
    grid.apps[103] = losing(grid.apps[103], in_round=2)
    found = federate(algorithm, model, grid, 5)
    expected = simulate(algorithm, model, CLIENTS, 5, sampler=lambda n, _: range(4 - (n == 2)))
    assert_same_model(found, expected.model)
    assert "round 2: node 103 did not reply" in caplog.text
    assert len(grid.contexts[103].state) == 2


def test_the_superlinks_error_for_an_offline_node_is_no_new_client():
    algorithm, model = fewsync.SCAFFOLD(), make_mlp()
    grid = fewsync_grid(algorithm, model, CLIENTS)
    online = grid.apps[103]

    def offline_in_round_2(message, context):
        if message.content["config"]["server-round"] != 2:
            return online(message, context)
        message.metadata.dst_node_id = SUPERLINK_NODE_ID
        return Message(Error(ErrorCode.NODE_UNAVAILABLE), reply_to=message)

    grid.apps[103] = offline_in_round_2
    expected = simulate(algorithm, model, CLIENTS, 4, sampler=lambda n, _: range(4 - (n == 2)))
    assert_same_model(federate(algorithm, model, grid, 4), expected.model)


def test_an_algorithm_that_needs_everyone_repeats_an_incomplete_round(caplog):
    algorithm, model = fewsync.DESLOC(), make_mlp()
    grid = fewsync_grid(algorithm, model, [*CLIENTS, *make_clients([0])])
    grid.apps[103] = losing(grid.apps[103], in_round=3)
    found = federate(algorithm, model, grid, 8)
    assert_same_model(found, simulate(algorithm, model, CLIENTS, 7).model)
    assert "round 3: no step, as the algorithm needs nodes [103] too" in caplog.text


def test_a_node_that_never_gives_its_size_is_taken_to_be_average(caplog):
    algorithm, model, clients = fewsync.SCAFFOLD(), make_mlp(), make_clients([4, 12, 8])
    grid = fewsync_grid(algorithm, model, clients)
    grid.apps[102] = lambda message, context: None
    expected = simulate(algorithm, model, clients, 3, sampler=lambda *_: [0, 1]).model
    assert_same_model(federate(algorithm, model, grid, 3), expected)
    assert "nodes [102] gave no size" in caplog.text
