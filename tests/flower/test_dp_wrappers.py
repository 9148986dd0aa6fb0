"""Under Flower's wrappers for differential privacy."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower

import fewsync
from fewsync import InputError
from fewsync.flower import from_record, to_record
from tests.flower.support import fewsync_grid, stock_grid, strategy_for
from tests.support import make_clients, make_mlp

MODEL, CLIENTS = make_mlp(), make_clients([5, 9])
ARRAYS = to_record(MODEL.state_dict())

FIXED = {"noise_multiplier": 0.5, "clipping_norm": 0.05, "num_sampled_clients": 2}
ADAPTIVE = {"noise_multiplier": 0.1, "clipped_count_stddev": 1.0, "num_sampled_clients": 2}
WRAPPERS = {
    "server, fixed": (flower.DifferentialPrivacyServerSideFixedClipping, FIXED, None),
    "server, adaptive": (flower.DifferentialPrivacyServerSideAdaptiveClipping, ADAPTIVE, None),
    "client, fixed": (flower.DifferentialPrivacyClientSideFixedClipping, FIXED, fixedclipping_mod),
    "client, adaptive": (
        flower.DifferentialPrivacyClientSideAdaptiveClipping,
        ADAPTIVE,
        adaptiveclipping_mod,
    ),
}


def run(name, strategy, grid, **options):
    wrapper, settings, mod = WRAPPERS[name]
    if mod:
        grid.apps = {node: partial(mod, call_next=app) for node, app in grid.apps.items()}
    random.seed(0)
    np.random.seed(0)
    config = ConfigRecord({"lr": 0.1})
    return wrapper(strategy, **settings).start(grid, ARRAYS, 3, train_config=config, **options)


@pytest.mark.parametrize("stock", [True, False])
@pytest.mark.parametrize("name", WRAPPERS)
def test_fedavg_equals_flowers_own_and_saves_the_model_with_its_noise(name, stock, tmp_path):
    algorithm, path = fewsync.FedAvg(), tmp_path / "server.safetensors"
    strategy = strategy_for(algorithm, MODEL)

    def save(number, arrays):
        strategy.save(path)
        assert strategy_for(algorithm, MODEL).load(path) == arrays

    grid = stock_grid(MODEL, CLIENTS) if stock else fewsync_grid(algorithm, MODEL, CLIENTS)
    found = run(name, strategy, grid, evaluate_fn=save).arrays
    expected = run(name, flower.FedAvg(fraction_evaluate=0), stock_grid(MODEL, CLIENTS)).arrays
    torch.testing.assert_close(from_record(found), from_record(expected), rtol=0, atol=1e-9)


def test_a_servers_state_has_no_noise_so_it_is_not_saved(tmp_path, caplog):
    strategy = strategy_for(fewsync.FedAvgM(), MODEL)
    run("server, fixed", strategy, stock_grid(MODEL, CLIENTS))
    assert caplog.text.count("guarantee does not hold") == 1
    with pytest.raises(InputError, match="ServerSideFixedClipping adds no noise to FedAvgM's"):
        strategy.save(tmp_path / "server.safetensors")
    assert not list(tmp_path.iterdir())


def test_saving_is_refused_until_the_noise_has_been_seen(tmp_path):
    strategy, grid = strategy_for(fewsync.FedAvg(), MODEL), stock_grid(MODEL, CLIENTS)
    wrapper = flower.DifferentialPrivacyServerSideFixedClipping(strategy, **FIXED)
    messages = wrapper.configure_train(1, ARRAYS, ConfigRecord(), grid)
    wrapper.aggregate_train(1, grid.send_and_receive(messages))
    with pytest.raises(InputError, match="yet to see the noise"):
        strategy.save(tmp_path / "server.safetensors")


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_upload_that_is_no_state_dict_is_refused_before_training(name):
    algorithm = fewsync.LocalAdam(lr=0.1)
    grid = fewsync_grid(algorithm, MODEL, CLIENTS)
    with pytest.raises(InputError, match=f"{WRAPPERS[name][0].__name__} .* LocalAdam"):
        run(name, strategy_for(algorithm, MODEL), grid)
    assert not grid.sent


def test_an_apps_own_clipping_norm_is_no_obstacle():
    algorithm, results = fewsync.LocalAdam(), []
    for config in ({}, {"clipping_norm": 1.0}):
        grid, strategy = fewsync_grid(algorithm, MODEL, CLIENTS), strategy_for(algorithm, MODEL)
        results.append(strategy.start(grid, ARRAYS, 2, train_config=ConfigRecord(config)).arrays)
    assert results[0] == results[1] != ARRAYS
