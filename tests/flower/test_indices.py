"""Each node is the same client for as long as the run lasts."""

import pytest
from flwr.app import ConfigRecord, Context, RecordDict

import fewsync
from fewsync.flower import to_record
from tests.flower.support import federate, fewsync_grid, simulate, strategy_for, with_arrays
from tests.support import assert_same_model, make_clients, make_mlp

MODEL, CLIENTS = make_mlp(), make_clients([5, 11, 8])
COHORTS = [[0, 1], [1, 2], [0], [0, 2]]


def grid_of(algorithm, ids, partitions):
    """Node ``ids[i]`` has the data of client i, and ``partitions[i]`` as its partition-id."""
    grid = fewsync_grid(algorithm, MODEL, CLIENTS)
    grid.apps = dict(zip(ids, grid.apps.values(), strict=True))
    configs = [{"partition-id": index} for index in partitions] or [{}] * len(ids)
    pairs = zip(ids, configs, strict=True)
    grid.contexts = {node: Context(1, node, config, RecordDict(), {}) for node, config in pairs}
    return grid


@pytest.mark.parametrize(
    ("before", "after", "partitions"),
    [([30, 10, 20], [7, 9, 8], [0, 1, 2]), ([30, 10, 20], [30, 10, 20], [])],
    ids=["new ids", "no partition-id"],
)
def test_fedvarp_knows_its_nodes_after_a_restart(before, after, partitions, tmp_path, monkeypatch):
    algorithm, path, arrays = fewsync.FedVARP(), tmp_path / "server", to_record(MODEL.state_dict())
    for number, cohort in enumerate(COHORTS, 1):
        ids = before if number < 3 else after
        grid, strategy = grid_of(algorithm, ids, partitions), strategy_for(algorithm, MODEL)
        monkeypatch.setattr("random.sample", lambda *_, s=[ids[i] for i in cohort]: s)
        arrays = strategy.load(path) if path.exists() else arrays
        messages = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        arrays, _ = strategy.aggregate_train(number, grid.send_and_receive(messages))
        strategy.save(path)
    expected = simulate(algorithm, MODEL, CLIENTS, 4, sampler=lambda n, _: COHORTS[n - 1])
    assert_same_model(with_arrays(MODEL, arrays), expected.model)


def test_nodes_that_share_an_index_are_left_out(caplog):
    algorithm = fewsync.FedVARP()
    found = federate(algorithm, MODEL, grid_of(algorithm, [1, 2, 3], [4, 4, 0]), 1)
    assert_same_model(found, simulate(algorithm, MODEL, CLIENTS[2:], 1).model)
    assert "another node is client 4 too" in caplog.text


def test_qfedavg_ignores_the_nodes_sizes_and_follows_their_personal_tensors():
    algorithm, personal = fewsync.QFedAvg(), ["2.*"]
    found = federate(
        algorithm, MODEL, fewsync_grid(algorithm, MODEL, CLIENTS), 3, personal=personal
    )
    assert_same_model(found[0], simulate(algorithm, MODEL, CLIENTS, 3, personal=personal).model[0])


def test_single_uploads_are_refused_under_privacy():
    with pytest.raises(fewsync.InputError, match="FedVARP needs each client's upload"):
        strategy_for(fewsync.FedVARP(), MODEL, privacy=fewsync.Privacy(1, 1))
