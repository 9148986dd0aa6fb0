"""Options, and the errors that stop a run from silently being another algorithm."""

import importlib
import sys

import pytest
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from torch import nn

import fewsync
from fewsync import InputError
from fewsync.flower import Strategy, to_record
from tests.flower.support import (
    Grid,
    federate,
    fewsync_grid,
    simulate,
    stock_grid,
    strategy_for,
    with_arrays,
)
from tests.support import assert_same_model, make_clients, make_mlp

MODEL, CLIENTS = make_mlp(), make_clients([5, 9])
ARRAYS = to_record(MODEL.state_dict())


@pytest.mark.parametrize(
    "algorithm",
    [
        *map(fewsync.algorithm, ["local-adam", "scaffold", "fafed", "minibatch-sgd", "fedprox"]),
        fewsync.DiLoCo(),
        fewsync.FedAdamom(clip_norm=10),
        fewsync.FedAvg(weight_decay=0.01),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_a_stock_client_is_refused_where_plain_sgd_will_not_do(algorithm):
    with pytest.raises(InputError, match=r"Node 100 .* fewsync\.flower\.train"):
        federate(algorithm, MODEL, stock_grid(MODEL, CLIENTS), 1)


@pytest.mark.parametrize(
    ("algorithm", "model", "message"),
    [
        (fewsync.LocalSGDM(), MODEL, "server runs LocalAdam.*this node LocalSGDM"),
        (fewsync.LocalAdam(beta1=0.5), MODEL, r"beta1=0\.9.*beta1=0\.5"),
        (fewsync.LocalAdam(), make_mlp(width=4), "trainable parameters are not"),
    ],
)
def test_a_client_that_differs_from_the_server_refuses(algorithm, model, message):
    with pytest.raises(InputError, match=message):
        federate(fewsync.LocalAdam(), MODEL, fewsync_grid(algorithm, model, CLIENTS), 1)


def test_a_client_that_lacks_a_buffer_refuses():
    algorithm = fewsync.FedAvg()
    grid = fewsync_grid(algorithm, make_mlp(nn.Identity()), CLIENTS)
    with pytest.raises(InputError, match=r"server sent 1\.running_mean"):
        federate(algorithm, make_mlp(nn.BatchNorm1d(8, affine=False)), grid, 1)


def test_train_refuses_another_strategy():
    with pytest.raises(InputError, match=r"only a fewsync\.flower\.Strategy"):
        FlowerFedAvg().start(fewsync_grid(fewsync.FedAvg(), MODEL, CLIENTS), ARRAYS)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (fewsync.FADAS(concurrency=4), {}, "leave concurrency out"),
        (fewsync.DESLOC(), {"fraction_train": 0.5}, "needs every node"),
        (fewsync.FedAvg(), {"weighting": "example"}, "Did you mean 'examples'"),
        (fewsync.FedAvg(), {"lr_decay": 0}, "lr_decay must be"),
        ("fedavg", {}, "algorithm must be"),
    ],
)
def test_bad_settings_are_refused_at_once(algorithm, options, message):
    with pytest.raises(InputError, match=message):
        Strategy(algorithm, MODEL, **options)


def test_arrays_that_are_not_the_state_dict_are_refused():
    numbered = ArrayRecord(ARRAYS.to_numpy_ndarrays())
    with pytest.raises(InputError, match=r"not the model's state dict: 0\.bias is missing"):
        strategy_for(fewsync.FedAvg(), MODEL).start(Grid([None]), numbered)


def test_a_rate_in_the_config_is_decayed_and_the_config_is_not_changed():
    grid, config = stock_grid(MODEL, CLIENTS), ConfigRecord({"lr": 0.5, "epochs": 2})
    strategy_for(fewsync.FedAvg(), MODEL, lr_decay=0.5).start(grid, ARRAYS, 3, train_config=config)
    assert grid.sent[-1][0].content["config"] == {"lr": 0.125, "epochs": 2, "server-round": 3}
    assert config == {"lr": 0.5, "epochs": 2}


def test_two_different_rates_are_refused():
    strategy = strategy_for(fewsync.FedAvg(lr=0.1), MODEL)
    with pytest.raises(InputError, match="Give it once"):
        strategy.start(Grid([None]), ARRAYS, train_config=ConfigRecord({"lr": 0.5}))


def test_flowers_keys_and_metric_aggregation_are_honoured():
    algorithm = fewsync.LocalAdam()
    strategy = strategy_for(
        algorithm,
        MODEL,
        arrayrecord_key="weights",
        configrecord_key="settings",
        weighted_by_key="rows",
        train_metrics_aggr_fn=lambda contents, key: MetricRecord(
            {key: [content["metrics"][key] for content in contents]}
        ),
    )
    grid = fewsync_grid(algorithm, MODEL, CLIENTS)
    result = strategy.start(grid, ARRAYS, 2)
    assert {"weights", "settings"} < set(grid.sent[0][0].content)
    assert result.train_metrics_clientapp[2] == {"rows": [5, 9]}
    expected = simulate(algorithm, MODEL, CLIENTS, 2).model
    assert_same_model(with_arrays(MODEL, result.arrays), expected)


def test_nodes_that_connect_during_the_wait_take_part():
    grid, connected = Grid([None] * 5), iter([[100, 101]])
    grid.get_node_ids = lambda: next(connected, list(grid.apps))
    strategy = Strategy(fewsync.DESLOC(), MODEL, min_available_nodes=5)
    assert len(strategy.configure_train(1, ARRAYS, ConfigRecord(), grid)) == 5


def test_without_flower_the_import_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "fewsync.flower")
    monkeypatch.setitem(sys.modules, "flwr.serverapp.strategy", None)
    with pytest.raises(ImportError, match=r"pip install 'fewsync\[flower\]'"):
        importlib.import_module("fewsync.flower")
