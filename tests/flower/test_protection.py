"""Privacy, aggregators and personal tensors on Flower."""

import copy
import math
import random
import shutil
from fnmatch import fnmatch

import pytest
import torch
from flwr.app import ConfigRecord
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords
from torch import nn

import fewsync
from fewsync import Privacy, robust
from fewsync.core.storage import load_checkpoint
from fewsync.flower import client_model, from_record, to_record
from fewsync.rounds.accounting import Accountant
from tests.flower.support import (
    Grid,
    federate,
    fewsync_grid,
    reply_with,
    shifted,
    simulate,
    stock_grid,
    strategy_for,
)
from tests.support import assert_same_model, flat, make_clients, make_mlp

pytest.importorskip("dp_accounting")

CLIENTS = make_clients([4, 9, 6, 12, 5, 7])


def arrays_of(model):
    return to_record(model.state_dict())


def own_models(strategy, algorithm, model, arrays, grid):
    strategy.fraction_evaluate = 1
    messages = strategy.configure_evaluate(1, arrays, ConfigRecord(), grid)
    nodes = sorted((message.metadata.dst_node_id, message) for message in messages)
    return [client_model(m, grid.contexts[n], algorithm, copy.deepcopy(model)) for n, m in nodes]


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (fewsync.FedAdam(), {"privacy": Privacy(0.05, 0), "personal": ["1.*"]}),
        (fewsync.SCAFFOLD(), {"privacy": Privacy(0.5, 0), "personal": ["1.*", "3.bias"]}),
        (fewsync.FedAvgM(), {"privacy": Privacy(0.05, 1, repeatable=True), "personal": ["1.*"]}),
        (fewsync.LocalAdam(), {"aggregator": robust.Median(bucket=2)}),
        (fewsync.SCAFFOLD(), {"aggregator": robust.Krum(1, 2)}),
        (fewsync.SparseLoCo(), {"personal": ["3.*"]}),
        (fewsync.FedAvg(), {"personal": ["1.running_*"]}),
        (fewsync.Ditto(), {}),
    ],
)
def test_flower_has_the_simulators_numbers(algorithm, options):
    model = make_mlp(nn.BatchNorm1d(8))
    grid = fewsync_grid(algorithm, model, CLIENTS)
    strategy = strategy_for(algorithm, model, **options)
    arrays = strategy.start(grid, arrays_of(model), 3).arrays
    expected = simulate(algorithm, model, CLIENTS, 3, **options)
    for name, value in from_record(arrays).items():  # Flower's server never sees personal tensors.
        if not any(fnmatch(name, pattern) for pattern in options.get("personal", ())):
            torch.testing.assert_close(value, expected.model.state_dict()[name], rtol=0, atol=1e-7)
    for client, own in enumerate(own_models(strategy, algorithm, model, arrays, grid)):
        assert_same_model(own, expected.client_model(client), 1e-7)


def test_dittos_own_model_has_the_statistics_of_its_own_weights_and_data():
    algorithm, model = fewsync.Ditto(), make_mlp(nn.BatchNorm1d(8))
    grid, strategy = fewsync_grid(algorithm, model, CLIENTS[:2]), strategy_for(algorithm, model)
    arrays = strategy.start(grid, arrays_of(model), 2).arrays
    own = own_models(strategy, algorithm, model, arrays, grid)[1]
    features = own[0](CLIENTS[1][0])
    torch.testing.assert_close(own[1].running_mean, features.mean(0))
    torch.testing.assert_close(own[1].running_var, features.var(0))


def test_no_node_is_scored_with_untrained_personal_tensors():
    algorithm, model = fewsync.FedAvg(), make_mlp()
    grid = fewsync_grid(algorithm, model, CLIENTS[:2])
    grid.apps[101] = lambda *_: None
    strategy = strategy_for(algorithm, model, personal=["2.*"])
    arrays = strategy.start(grid, arrays_of(model), 1).arrays
    strategy.fraction_evaluate = 1
    (message,) = strategy.configure_evaluate(1, arrays, ConfigRecord(), grid)
    assert message.metadata.dst_node_id == 100
    assert list(message.content["arrays"]) == ["0.weight", "0.bias"]
    with pytest.raises(fewsync.InputError, match="not trained yet"):  # As if it had restarted.
        client_model(message, grid.contexts[101], algorithm, model)


def test_the_server_clips_a_stock_node_and_a_median_outvotes_one():
    model, algorithm = make_mlp(), fewsync.FedAvg()
    wild = {name: value + 1e9 for name, value in model.state_dict().items()}

    def moved(state, **options):
        grid = Grid(
            [*stock_grid(model, CLIENTS).apps.values(), lambda m, _: reply_with(m, state, 10**9)]
        )
        return flat(federate(algorithm, model, grid, 1, **options)) - flat(model)

    still, hostile = (moved(s, privacy=Privacy(0.1, 0)) for s in (model.state_dict(), wild))
    assert 7 * torch.dist(still, hostile).item() == pytest.approx(0.1)
    assert moved(wild, aggregator=robust.Median()).abs().max() < 1


def test_the_noise_has_its_size_in_an_empty_round_and_follows_no_seed():
    model, ends = nn.Linear(4, 8000).double(), []
    for _ in range(2):
        random.seed(0), torch.manual_seed(0)
        options = {"privacy": Privacy(3, 2), "fraction_train": 0.5}
        ends.append(federate(fewsync.FedAvg(), model, Grid([lambda *_: None] * 8), 1, **options))
    assert (flat(ends[0]) - flat(model)).std().item() == pytest.approx(3 * 2 / 4, rel=0.03)
    assert not flat(ends[0]).equal(flat(ends[1]))


def test_nodes_join_independently():
    model, grid, cohorts = make_mlp(), Grid([None] * 400), []
    strategy = strategy_for(fewsync.FedAvg(), model, privacy=Privacy(1, 1), fraction_train=0.25)
    for _ in range(12):
        random.seed(0)
        cohorts.append(len(strategy.configure_train(1, arrays_of(model), ConfigRecord(), grid)))
    assert len(set(cohorts)) > 1
    assert sum(cohorts) / 12 == pytest.approx(100, abs=18)  # Seven standard errors.


def test_a_replayed_round_is_charged_again_and_no_file_tells_who_trained(tmp_path):
    model, algorithm, path = make_mlp(), fewsync.FedAdam(), tmp_path / "server"
    options = {"privacy": Privacy(epsilon=3), "fraction_train": 0.5}
    grid, first = stock_grid(model, CLIENTS), strategy_for(algorithm, model, **options)

    def save_then_crash(number, arrays):
        if number == 3:
            raise KeyboardInterrupt
        first.save(path)

    with pytest.raises(KeyboardInterrupt):
        first.start(grid, arrays_of(model), 5, evaluate_fn=save_then_crash)
    fields = load_checkpoint(path)[1]
    assert fields["nodes"] == {}
    second = strategy_for(algorithm, model, **options)
    arrays = second.load(path)
    accountant = Accountant(0.5, fields["privacy"]["multiplier"], 1e-5)
    assert (second.rounds_done, second.epsilon) == (2, accountant.epsilon(3))
    with pytest.raises(fewsync.InputError, match="has had 3, and can have 2 more"):
        second.start(grid, arrays, 3)
    metrics = second.start(grid, arrays, 2).train_metrics_clientapp
    assert 2.99 < metrics[2]["epsilon"] == accountant.epsilon(5) <= 3
    with pytest.raises(fewsync.InputError, match="privacy changed"):
        strategy_for(algorithm, model).load(path)


def test_nodes_keep_their_personal_tensors_when_a_private_server_resumes(tmp_path):
    model, algorithm = make_mlp(), fewsync.FedAvg()
    options = {"privacy": Privacy(0.05, 0), "personal": ["2.*"]}
    grid, first = fewsync_grid(algorithm, model, CLIENTS), strategy_for(algorithm, model, **options)
    first.start(grid, arrays_of(model), 2)
    first.save(tmp_path / "server")
    second = strategy_for(algorithm, model, **options)
    arrays = second.start(grid, second.load(tmp_path / "server"), 1).arrays
    expected = simulate(algorithm, model, CLIENTS, 3, **options).client_model(0)
    assert_same_model(own_models(second, algorithm, model, arrays, grid)[0], expected)
    assert from_record(arrays)["2.weight"].equal(model[2].weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"privacy": Privacy(1, 1), "aggregator": robust.Median()}, "do not combine"),
        ({"privacy": Privacy(1, 1)}, "1.running_mean"),
        ({"privacy": Privacy(1, 1, unit="example")}, "Strategy cannot take .*fewsync.flower.train"),
        ({"privacy": Privacy(1, 1, adaptive=True), "personal": "1.*"}, "more than 10 clients"),
        ({"personal": "1.running_*"}, "keeps nothing personal"),
    ],
)
def test_refusals(options, message):
    model = make_mlp(nn.BatchNorm1d(8))
    with pytest.raises(fewsync.InputError, match=message):
        federate(fewsync.FedAvg(), model, stock_grid(model, CLIENTS), 1, **options)


@pytest.mark.parametrize("name", [name for name in flower.__all__ if "DifferentialPrivacy" in name])
def test_flowers_own_wrappers_are_refused_before_training(name):
    model, settings = make_mlp(), {"noise_multiplier": 0.1, "num_sampled_clients": 6}
    settings |= {"clipping_norm": 1.0} if "Fixed" in name else {}
    wrapper = getattr(flower, name)(strategy_for(fewsync.FedAvg(), model), **settings)
    grid = stock_grid(model, CLIENTS)
    with pytest.raises(fewsync.InputError, match=r"wrappers .* privacy=fewsync\.Privacy"):
        wrapper.start(grid, arrays_of(model), 1)
    assert not grid.sent
    wrapper.strategy.start(grid, arrays_of(model), 1)
    assert wrapper.strategy.rounds_done == 1


def stepping(by):
    return lambda m, _: reply_with(m, shifted(from_record(m.content["arrays"]), by), loss=1.0)


def test_the_mean_divides_by_the_declared_population_and_more_nodes_are_refused():
    model, grid = nn.Linear(1, 1, bias=False).double(), Grid([stepping(0.5)] * 2)
    found = federate(fewsync.FedAvg(), model, grid, 1, privacy=Privacy(1, 0), population=10)
    assert (found.weight - model.weight).item() == pytest.approx(2 * 0.5 / 10)
    for population in (2, None):
        strategy = strategy_for(
            fewsync.FedAvg(), model, privacy=Privacy(1, 1), population=population
        )
        arrays = strategy.start(grid, arrays_of(model), 1).arrays
        with pytest.raises(fewsync.InputError, match=r"3 nodes are connected.*population="):
            strategy.start(Grid([stepping(0.5)] * 3), arrays, 1)


def test_a_private_run_reports_nothing_without_noise_unless_it_is_asked_to(caplog):
    def run(repeatable=False, **options):
        model, grid = nn.Linear(1, 1), Grid([stepping(0.5), stepping(math.nan), lambda *_: None])
        options |= {"privacy": Privacy(1, 1, repeatable=repeatable), "fraction_evaluate": 1}
        result = strategy_for(fewsync.FedAvg(), model, **options).start(grid, arrays_of(model), 1)
        return set(result.train_metrics_clientapp[1]), result.evaluate_metrics_clientapp

    assert run() == ({"epsilon"}, {})
    assert "left out a node" in caplog.text
    assert "node 10" not in caplog.text
    assert run(repeatable=True) == ({"epsilon", "not private"}, {})
    assert run(evaluate_metrics_aggr_fn=aggregate_metricrecords)[1] == {1: {"loss": 1.0}}


def test_under_privacy_a_node_that_changes_a_buffer_counts_as_zero():
    model, options = nn.Linear(1, 1, bias=False).double(), {"privacy": Privacy(1, 0)}
    model.register_buffer("scale", torch.ones(1))
    moved = model.state_dict() | {"weight": model.weight + 0.5}
    grid = Grid([stepping(0.1), lambda m, _: reply_with(m, moved)])
    found = federate(fewsync.FedAvg(), model, grid, 1, **options)
    assert ((found.weight - model.weight).item(), found.scale) == (pytest.approx(0.25), 1)
    with pytest.raises(fewsync.InputError, match=r"round 5.*Training changes scale"):
        federate(fewsync.FedAvg(), model, Grid([stepping(0.1)] * 2), 9, **options)


@pytest.mark.parametrize(
    "mishap", ["count lost", "checkpoint lost", "backup restored", "early save"]
)
def test_no_lost_or_moved_file_understates_epsilon(mishap, tmp_path):
    model, grid, path = nn.Linear(1, 1), Grid([stepping(0.1)] * 2), tmp_path / "run" / "server"
    first, second = (
        strategy_for(fewsync.FedAvg(), model, privacy=Privacy(epsilon=3)) for _ in "12"
    )
    path.parent.mkdir()
    first.save(path)

    def save(number, arrays):
        if number == 1 and mishap != "early save":
            first.save(path)
            shutil.copytree(path.parent, tmp_path / "backup")

    first.start(grid, arrays_of(model), 4, evaluate_fn=save)
    with pytest.raises(fewsync.InputError, match=r"has spent 4 private rounds\. Load it"):
        second.save(path)
    if mishap == "checkpoint lost":
        path.unlink()
        with pytest.raises(fewsync.InputError, match="has spent 4 private rounds"):
            second.save(path)
        return
    if mishap == "count lost":
        next(path.parent.glob("*.spent")).unlink()
    arrays = second.load(tmp_path / "backup" / "server" if mishap == "backup restored" else path)
    assert second.epsilon == (math.inf if mishap == "count lost" else first.epsilon)
    with pytest.raises(fewsync.InputError, match=r"\.spent is missing|past its target"):
        second.start(grid, arrays, 1)
