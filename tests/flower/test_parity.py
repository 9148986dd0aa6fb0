"""On Flower, an algorithm gives what it gives in the simulator."""

import random
from dataclasses import dataclass

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from torch import nn

import fewsync
from fewsync.algorithms.catalogue import ALGORITHMS
from tests.flower.support import (
    Grid,
    federate,
    fewsync_client,
    fewsync_grid,
    simulate,
    stock_client,
    stock_grid,
    strategy_for,
    with_arrays,
)
from tests.support import assert_same_model, make_clients, make_mlp

CLIENTS = make_clients([5, 9, 14, 20])
SERVER_SIDE = [
    *("fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad", "fedadamom"),
    *("fadas", "fedbuff"),
]


@dataclass(frozen=True, kw_only=True)
class Tanh(fewsync.rules.Rule):
    def update(self, g, state):
        return g.tanh_()


def normalised_mlp():
    # A bias before BatchNorm has a gradient of rounding noise, which Adam would magnify.
    return make_mlp(nn.Tanh(), nn.BatchNorm1d(8))


@pytest.mark.parametrize("weighting", ["examples", "uniform"])
@pytest.mark.parametrize(
    "algorithm",
    [
        *(fewsync.algorithm(name, clip_norm=0.5, weight_decay=0.01) for name in ALGORITHMS),
        fewsync.LocalAdam(bias_correction=True),
        fewsync.Composed(worker=fewsync.rules.SGDM(), server=Tanh(), state="keep"),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_train_equals_the_simulator(algorithm, weighting):
    model, options = normalised_mlp(), {"weighting": weighting, "lr_decay": 0.9}
    grid = fewsync_grid(algorithm, model, CLIENTS)
    result = strategy_for(algorithm, model, **options).start(
        grid, ArrayRecord(model.state_dict()), num_rounds=7
    )
    expected = simulate(algorithm, model, CLIENTS, 7, **options)
    assert_same_model(with_arrays(model, result.arrays), expected.model)
    if weighting == "examples":
        loss = result.train_metrics_clientapp[7]["train_loss"]
        assert loss == pytest.approx(expected.history[-1]["train_loss"], abs=1e-9)


@pytest.mark.parametrize(
    "algorithm",
    [*map(fewsync.algorithm, SERVER_SIDE), fewsync.Composed(server=Tanh())],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_stock_clients_equal_the_simulator(algorithm):
    model = normalised_mlp()
    found = federate(algorithm, model, stock_grid(model, CLIENTS), 5, lr_decay=0.9)
    assert_same_model(found, simulate(algorithm, model, CLIENTS, 5, lr_decay=0.9).model)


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
