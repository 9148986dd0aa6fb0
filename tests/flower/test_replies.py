"""Replies made by hand, good and bad."""

import itertools
import math
import re

import pytest
import torch
from flwr.app import Array, ConfigRecord, Error, Message, MetricRecord, RecordDict
from torch import nn

import fewsync
from fewsync.flower import from_record, to_record
from tests.flower.support import (
    Grid,
    fewsync_grid,
    first_messages,
    reply_with,
    shifted,
    strategy_for,
)
from tests.support import make_clients, make_mlp

MODEL = make_mlp(nn.BatchNorm1d(8))
START = MODEL.state_dict()


def holding(name, value):
    return lambda message: reply_with(message, START | {name: value})


def edited(change):
    def reply(message):
        made = reply_with(message, START)
        change(made.content)
        return made

    return reply


FAULTS = {
    "it has no examples": lambda message: reply_with(message, START, examples=0),
    "is -1": lambda message: reply_with(message, START, examples=-1),
    "is nan": lambda message: reply_with(message, START, examples=math.nan),
    "is 1e+300": lambda message: reply_with(message, START, examples=1e300),
    "is [3]": lambda message: reply_with(message, START, examples=[3]),
    "it failed: out of memory": lambda m: Message(Error(2, "out of memory"), reply_to=m),
    "update is NaN": holding("0.bias", torch.full((8,), math.nan)),
    "or infinite": holding("1.running_var", torch.full((8,), math.inf)),
    "1.num_batches_tracked is NaN": holding("1.num_batches_tracked", torch.tensor(math.nan)),
    "0.weight has shape [4, 8], not [8, 4]": holding("0.weight", torch.zeros(4, 8)),
    "1.running_var has shape [2], not [8]": holding("1.running_var", torch.ones(2)),
    "9.bias is not expected": holding("9.bias", torch.zeros(1)),
    "3.bias is missing": edited(lambda content: content["arrays"].pop("3.bias")),
    "3.bias cannot be read": edited(
        lambda content: content["arrays"].update(
            {"3.bias": Array("float64", (3,), "numpy.ndarray", b"cut short")}
        )
    ),
    "one ArrayRecord, not 0": edited(lambda content: content.pop("arrays")),
    "with 'num-examples'": edited(lambda content: content["metrics"].pop("num-examples")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_reply_is_left_out_and_named(fault, caplog):
    strategy = strategy_for(fewsync.FedAvg(), MODEL)
    first, bad, last = first_messages(strategy, MODEL, nodes=3)
    replies = [
        reply_with(first, shifted(START, 4), examples=3, loss=4.0),
        FAULTS[fault](bad),
        reply_with(last, shifted(START, 8), examples=1, loss=8.0),
    ]
    arrays, metrics = strategy.aggregate_train(1, replies)
    torch.testing.assert_close(from_record(arrays), shifted(START, 5))
    assert metrics == {"loss": 5.0}
    (line,) = [line for line in caplog.messages if "left out" in line]
    assert "node 101" in line
    assert fault in line


def test_a_bad_update_from_train_is_left_out(caplog):
    algorithm = fewsync.LocalAdam()
    strategy = strategy_for(algorithm, MODEL)
    grid = fewsync_grid(algorithm, MODEL, make_clients([4]))
    replies = grid.send_and_receive(first_messages(strategy, MODEL, nodes=1))
    del replies[0].content["fewsync.update"]["upload/worker/v"]
    assert strategy.aggregate_train(1, replies) == (None, None)
    assert "left out node 100: upload/worker/v is missing" in caplog.text


@pytest.mark.parametrize("marked", [False, True])
def test_a_buffer_that_only_one_node_has_does_not_join_the_model(marked, caplog):
    algorithm = fewsync.FedAvg()
    strategy = strategy_for(algorithm, MODEL)
    grid = fewsync_grid(algorithm, MODEL, make_clients([4, 4]))
    replies = grid.send_and_receive(first_messages(strategy, MODEL, nodes=2))
    replies[0].content["fewsync.update"]["buffer/stray"] = Array(torch.ones(2))
    if marked:
        replies[0].content["fewsync.update"]["buffer/stray.torch.float32"] = Array(torch.ones(2))
    assert list(strategy.aggregate_train(1, replies)[0]) == list(START)
    assert re.search("left out node 100: .*stray is", caplog.text)


def test_a_round_with_no_usable_reply_leaves_the_momentum_alone(caplog):
    strategy = strategy_for(fewsync.FedAvgM(momentum=0.5), nn.Linear(1, 1, bias=False))
    arrays, seen = to_record({"weight": torch.zeros(1, 1)}), []
    for number, change in enumerate([1.0, math.nan, 1.0], start=1):
        (message,) = strategy.configure_train(number, arrays, ConfigRecord(), Grid([None]))
        reply = reply_with(message, shifted(from_record(arrays), change))
        stepped, _ = strategy.aggregate_train(number, [reply])
        seen.append(stepped and from_record(stepped)["weight"].item())
        arrays = stepped or arrays
    assert seen == [1.0, None, 2.5]
    assert "round 2: no step" in caplog.text


def test_the_order_of_arrival_changes_no_bit():
    results = []
    for order in itertools.permutations(range(3)):
        strategy = strategy_for(fewsync.FedAdamom(), MODEL)
        messages = first_messages(strategy, MODEL, nodes=3)
        changes = [0.1, 1e7 / 3, -1e7 / 3]
        replies = [
            reply_with(messages[i], shifted(START, changes[i]), examples=7, loss=changes[i])
            for i in order
        ]
        results.append(strategy.aggregate_train(1, iter(replies)))
    assert all(result == results[0] for result in results)


def test_replies_can_be_aggregated_without_configuring_the_round():
    reply = reply_with(Message(RecordDict(), 7, "train"), shifted(START, 2))
    arrays, _ = strategy_for(fewsync.FedAvg(), MODEL).aggregate_train(1, [reply])
    torch.testing.assert_close(from_record(arrays), shifted(START, 2))


@pytest.mark.parametrize("phase", ["train", "evaluate"])
@pytest.mark.parametrize("odd", [{"loss": [1.0, 2.0]}, {"loss": math.nan}, {"lost": 1.0}, {}])
def test_one_nodes_odd_metrics_spoil_no_others(odd, phase):
    def own(contents, key):
        return MetricRecord({"loss": max(float(c["metrics"]["loss"]) for c in contents[::-1])})

    for function, expected in ((None, 5.0), (own, 8.0)):
        strategy = strategy_for(fewsync.FedAvg(), MODEL, **{f"{phase}_metrics_aggr_fn": function})
        bad, one, other = first_messages(strategy, MODEL, nodes=3)
        replies = [reply_with(bad, START, **odd), reply_with(one, START, 3, loss=4.0)]
        replies += [reply_with(other, START, loss=8.0)] * 2  # It counts once.
        found = getattr(strategy, f"aggregate_{phase}")(1, replies)
        assert (found[1] if phase == "train" else found)["loss"] == expected


@pytest.mark.parametrize(
    ("fault", "rounds", "stops_in"), [("update is NaN", 9, 5), ("3.bias is missing", 2, 2)]
)
def test_a_run_that_trains_nothing_is_an_error(fault, rounds, stops_in):
    grid = Grid([lambda message, _: FAULTS[fault](message), lambda *_: None])
    with pytest.raises(fewsync.InputError, match=f"Stopped in round {stops_in}.*{fault}"):
        strategy_for(fewsync.FedAvg(), MODEL).start(grid, to_record(START), rounds)


def test_nodes_that_only_send_the_model_back_are_an_error():
    grid = Grid([lambda message, _: reply_with(message, START)] * 2)
    with pytest.raises(fewsync.InputError, match="3 rounds have left the model exactly as it"):
        strategy_for(fewsync.FedAdam(), MODEL).start(grid, to_record(START), 3)


def test_no_rounds_return_the_model():
    strategy, arrays = strategy_for(fewsync.FedAvg(), MODEL), to_record(START)
    assert strategy.start(Grid([None]), arrays, 0).arrays == arrays


def test_a_faulty_node_that_is_sampled_alone_does_not_stop_the_run(monkeypatch):
    picks = iter([100] * 6 + [101])
    monkeypatch.setattr("random.sample", lambda nodes, count: [next(picks)] if count else [])
    grid = Grid([lambda *_: None, lambda message, _: reply_with(message, shifted(START, 1))])
    strategy = strategy_for(fewsync.FedAvg(), MODEL, fraction_train=0.5)
    arrays = strategy.start(grid, to_record(START), 7).arrays
    torch.testing.assert_close(from_record(arrays), shifted(START, 1))


def test_evaluation_leaves_out_a_node_without_examples(caplog):
    strategy = strategy_for(fewsync.FedAvg(), MODEL, fraction_evaluate=1.0)
    messages = strategy.configure_evaluate(1, to_record(START), ConfigRecord(), Grid([None] * 3))
    scores = {100: (3, 1.0), 101: (0, math.nan), 102: (1, 0.0)}
    replies = []
    for message in messages:
        examples, accuracy = scores[message.metadata.dst_node_id]
        metrics = MetricRecord({"num-examples": examples, "accuracy": accuracy})
        replies.append(Message(RecordDict({"metrics": metrics}), reply_to=message))
    assert strategy.aggregate_evaluate(1, replies) == {"accuracy": 0.75}
    assert "left out node 101" in caplog.text
