"""Buffers, frozen and tied weights, and dtypes."""

import math

import pytest
import torch
from flwr.app import ConfigRecord
from torch import nn

import fewsync
from fewsync.flower import from_record, to_record, train
from tests.flower.support import (
    Grid,
    federate,
    fewsync_grid,
    first_messages,
    reply_with,
    shifted,
    simulate,
    stock_grid,
    strategy_for,
)
from tests.support import assert_same_model, flat, make_clients, make_mlp

CLIENTS = make_clients([6, 11])


def frozen_and_tied():
    model = make_mlp(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[3].weight = model[1].weight
    model[0].requires_grad_(False)
    return model


def test_buffers_take_the_plain_mean_and_every_dtype_stays():
    model = nn.Sequential(nn.Linear(2, 2).half(), nn.BatchNorm1d(2), nn.Linear(2, 2).bfloat16())
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("seen", torch.tensor([False, False]))
    start = model.state_dict()
    strategy = strategy_for(fewsync.FedAdam(), model)
    replies = []
    for message, examples, value in zip(
        first_messages(strategy, model, nodes=2), [3, 1], [4, 8], strict=True
    ):
        buffers = {
            "1.running_mean": torch.full((2,), float(value)),
            "1.num_batches_tracked": torch.tensor(value),
            "seen": torch.tensor([value == 4, value == 8]),
        }
        replies.append(reply_with(message, start | buffers, examples))
    expected = start | {
        "1.running_mean": torch.full((2,), 5.0),
        "1.num_batches_tracked": torch.tensor(5),
        "seen": torch.tensor([True, False]),
    }
    found = from_record(strategy.aggregate_train(1, replies)[0])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert list(found) == list(start)


@pytest.mark.parametrize("stock", [True, False])
def test_frozen_and_tied_weights_equal_the_simulator(stock):
    # FedAdamom's mean over coordinates would show a weight that was counted twice, or at all.
    algorithm, model = fewsync.FedAdamom(), frozen_and_tied()
    grid = stock_grid(model, CLIENTS) if stock else fewsync_grid(algorithm, model, CLIENTS)
    found = federate(algorithm, model, grid, 4)
    assert_same_model(found, simulate(algorithm, model, CLIENTS, 4).model)


def test_a_node_that_trains_a_frozen_weight_is_left_out(caplog):
    model = frozen_and_tied()
    strategy, start = strategy_for(fewsync.FedAvg(), model), model.state_dict()
    unfrozen, rounding = first_messages(strategy, model, nodes=2)
    honest = shifted(start, 1) | {key: start[key].float() for key in ("0.weight", "0.bias")}
    replies = [reply_with(unfrozen, shifted(start, 9)), reply_with(rounding, honest)]
    arrays, _ = strategy.aggregate_train(1, replies)
    assert "left out node 100: it trained 0.weight, which is frozen" in caplog.text
    assert arrays["0.weight"] == to_record(start)["0.weight"]
    for tied in ("1.weight", "3.weight"):
        torch.testing.assert_close(from_record(arrays)[tied], model[1].weight + 1)


@pytest.mark.parametrize(("layer", "change"), [(0, "unfrozen"), (5, "frozen")])
def test_a_change_in_which_parameters_train_is_refused_on_either_side(layer, change):
    algorithm, model = fewsync.FedAvg(), frozen_and_tied()

    def toggle(module):
        module[layer].requires_grad_(change == "unfrozen")

    def app(message, context):
        local = frozen_and_tied()
        local.register_forward_pre_hook(lambda module, _: toggle(module))
        return train(message, context, algorithm, local, [CLIENTS[0]], examples=6)

    message = f"{layer}.weight was {change} during the run"
    with pytest.raises(fewsync.InputError, match=message):
        federate(algorithm, model, Grid([app]), 1)
    strategy, arrays = strategy_for(algorithm, model), to_record(model.state_dict())
    with pytest.raises(fewsync.InputError, match=message):
        strategy.start(stock_grid(model, CLIENTS), arrays, evaluate_fn=lambda *_: toggle(model))


def test_frozen_weights_need_not_travel():
    algorithm, model = fewsync.LocalAdam(), frozen_and_tied()
    shared = {key: value for key, value in model.state_dict().items() if key[0] != "0"}
    grid = fewsync_grid(algorithm, model, CLIENTS)
    arrays = strategy_for(algorithm, model).start(grid, to_record(shared), 3).arrays
    expected = simulate(algorithm, model, CLIENTS, 3).model.state_dict()
    torch.testing.assert_close(from_record(arrays), {key: expected[key] for key in shared})


@pytest.mark.parametrize("shape", [(), (0,), (3, 5)])
def test_bfloat16_records_hold_every_bit(shape):
    tensor = torch.randn(shape).bfloat16().t()
    found = from_record(to_record({"w": tensor}))["w"]
    torch.testing.assert_close(found, tensor, rtol=0, atol=0)


@pytest.mark.parametrize("carried_as", [torch.bfloat16, torch.float32])
def test_steps_too_small_for_bfloat16_add_up(carried_as):
    model = nn.Linear(1, 1, bias=False).bfloat16()

    def client(message, context):
        weight = from_record(message.content["arrays"])["weight"].bfloat16()
        return reply_with(message, {"weight": (weight + 2**-4).to(carried_as)})

    # Each step is 2^-10, and bfloat16's numbers lie 2^-7 apart.
    strategy = strategy_for(fewsync.FedAvg(server_lr=2**-6), model)
    start = torch.ones(1, 1, dtype=carried_as)
    arrays = strategy.start(Grid([client]), to_record({"weight": start}), 32).arrays
    torch.testing.assert_close(from_record(arrays)["weight"], start + 2**-5, rtol=0, atol=0)


def test_train_runs_a_bfloat16_model():
    algorithm, model = fewsync.LocalAdam(), make_mlp().bfloat16()
    clients = make_clients([6, 11], dtype=torch.bfloat16)
    found = flat(federate(algorithm, model, fewsync_grid(algorithm, model, clients), 5)).float()
    expected = flat(simulate(algorithm, model, clients, 5).model).float()
    assert (found - expected).norm() < 0.1 * (flat(model) - expected).norm()


def test_the_callers_arrays_rule_and_the_model_is_not_changed():
    model = make_mlp()
    before, strategy = flat(model), strategy_for(fewsync.FedAvg(server_lr=0.5), model)
    for number in (1, 2):
        given = make_mlp(seed=number).state_dict()
        arrays, grid = to_record(given), Grid([None])
        (message,) = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        stepped, _ = strategy.aggregate_train(number, [reply_with(message, shifted(given, 2))])
        torch.testing.assert_close(from_record(stepped), shifted(given, 1))
    assert flat(model).equal(before)
