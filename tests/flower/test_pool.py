"""SCAFFOLD and FedDyn reach the least-squares weight, whatever befalls the nodes' memory."""

import pytest
import torch
import torch.nn.functional as F
from flwr.app import ConfigRecord, Context, RecordDict
from torch import nn

import fewsync
from fewsync.flower import from_record, to_record, train
from tests.flower.support import Grid, fewsync_grid, strategy_for
from tests.support import make_clients, make_mlp

POINTS = [(1.0, 1.0), (2.0, -6.0), (1.5, 3.0)]
START = to_record({"weight": torch.full((1, 1), 5.0)})


def least_squares(sizes):
    pairs = list(zip(sizes, POINTS, strict=True))
    return sum(n * x * y for n, (x, y) in pairs) / sum(n * x * x for n, (x, _) in pairs)


def node(algorithm, index, examples=1, forgets=False):
    def app(message, context):
        context.state = RecordDict() if forgets else context.state
        batches = [tuple(torch.full((1, 1), value) for value in POINTS[index])]
        options = {"examples": examples, "local_steps": 3, "loss": F.mse_loss}
        return train(message, context, algorithm, nn.Linear(1, 1, bias=False), batches, **options)

    return app


def connect(grid, node_id, app):
    grid.apps[node_id], grid.contexts[node_id] = app, Context(1, node_id, {}, RecordDict(), {})


MISHAPS = {  # The nodes that vanish, those that appear with no memory, and the sizes that count.
    "one restarts": ([], {101: (1,)}, [1, 1, 0]),
    "one restarts under a new id": ([101], {200: (1,)}, [1, 1, 0]),
    "all restart under new ids": ([100, 101], {200: (0,), 201: (1,)}, [1, 1, 0]),
    "one joins late": ([], {102: (2, 2)}, [1, 1, 2]),
    "one leaves": ([101], {}, [1, 0, 0]),
    "one never remembers": ([], {102: (2, 1, True)}, [1, 1, 0]),
    "one grows": ([], {}, [1, 3, 0]),
}


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("algorithm", [fewsync.SCAFFOLD(lr=0.05), fewsync.FedDyn(lr=0.05, alpha=2)])
def test_the_result_is_not_biased(algorithm, mishap, tmp_path):
    first, second = (strategy_for(algorithm, nn.Linear(1, 1, bias=False)) for _ in range(2))
    grid = Grid([node(algorithm, 0), node(algorithm, 1)])
    first.start(grid, START, 2)
    first.save(tmp_path / "server")
    vanishing, appearing, sizes = MISHAPS[mishap]
    for node_id in vanishing:
        del grid.apps[node_id]
    for node_id, arguments in appearing.items():
        connect(grid, node_id, node(algorithm, *arguments))
    if mishap == "one grows":
        grid.apps[101] = node(algorithm, 1, examples=3)
    arrays = second.start(grid, second.load(tmp_path / "server"), 45).arrays
    assert from_record(arrays)["weight"].item() == pytest.approx(least_squares(sizes), abs=5e-3)


def test_a_restart_of_the_pool_spares_personal_weights():
    algorithm, model = fewsync.SCAFFOLD(), make_mlp()
    grid = fewsync_grid(algorithm, model, make_clients([5, 9]))
    strategy = strategy_for(algorithm, model, personal=["2.*"])
    arrays = strategy.start(grid, to_record(model.state_dict()), 2).arrays
    grid.contexts[101].state = RecordDict()
    arrays = strategy.start(grid, arrays, 1).arrays
    # A round at a rate of 0 shows what a node starts from.
    strategy.start(grid, arrays, 1, train_config=ConfigRecord({"lr": 0.0}))
    before, after = (from_record(grid.contexts[100].state[f"fewsync.memory.{n}"]) for n in (3, 4))
    assert before["algorithm/c"].any()
    assert not after["algorithm/c"].any()
    assert after["algorithm/personal/x"].equal(before["algorithm/personal/x"])
