"""Saving the server, and carrying on."""

from pathlib import Path

import pytest
import torch
from torch import nn

import fewsync
from fewsync import InputError
from fewsync.flower import to_record
from tests.flower.support import fewsync_grid, simulate, strategy_for, with_arrays
from tests.support import assert_same_model, make_clients, make_mlp

MODEL, CLIENTS = make_mlp(), make_clients([5, 9])
ARRAYS = to_record(MODEL.state_dict())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "server.safetensors"


def save_after(rounds, path, algorithm):
    strategy = strategy_for(algorithm, MODEL)
    strategy.start(fewsync_grid(algorithm, MODEL, CLIENTS), ARRAYS, rounds)
    strategy.save(path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["fedadamom", "local-adam", "fafed", "fedcada", "scaffold", "des-loc"]
)
def test_a_resumed_run_is_the_same_to_the_bit(name, dtype, path):
    algorithm, clients = fewsync.algorithm(name), make_clients([5, 9], dtype=dtype)
    model, other = (make_mlp(nn.BatchNorm1d(8), seed=seed).to(dtype) for seed in (0, 1))
    first, whole = (strategy_for(algorithm, model, lr_decay=0.8) for _ in range(2))
    start, grid = to_record(model.state_dict()), fewsync_grid(algorithm, model, clients)
    expected = whole.start(fewsync_grid(algorithm, model, clients), start, 7).arrays

    # The nodes get one round ahead of the checkpoint, as when a server dies before it saves.
    first.start(grid, start, 4, evaluate_fn=lambda n, _: first.save(path) if n == 3 else None)
    second = strategy_for(algorithm, other, lr_decay=0.8)
    found = second.start(grid, second.load(path), 7 - second.rounds_done).arrays
    assert list(found.items()) == list(expected.items())
    assert grid.sent[-1][0].content["config"]["server-round"] == second.rounds_done == 7


def test_a_file_of_the_first_release_resumes():
    """It holds two rounds, and lists the SuperLink among its nodes."""
    algorithm = fewsync.LocalAdamom()
    strategy = strategy_for(algorithm, MODEL)
    arrays = strategy.load(Path(__file__).with_name("format-1.safetensors"))
    found = strategy.start(fewsync_grid(algorithm, MODEL, CLIENTS), arrays, 2).arrays
    assert_same_model(with_arrays(MODEL, found), simulate(algorithm, MODEL, CLIENTS, 4).model)
    assert strategy.rounds_done == 4
    assert set(strategy._registry.nodes) == {100, 101}


class MakesABuffer(nn.Module):
    def forward(self, x):
        if not hasattr(self, "centre"):
            self.register_buffer("centre", torch.zeros_like(x[0]))
        return x - self.centre.lerp_(x.detach().mean(0), 0.5)


def test_a_buffer_that_a_forward_pass_made_is_resumed(path):
    algorithm, model = fewsync.FedAdam(), make_mlp(MakesABuffer())
    first, second = (strategy_for(algorithm, model) for _ in range(2))
    grid, start = fewsync_grid(algorithm, model, CLIENTS), to_record(model.state_dict())
    expected = first.start(
        grid, start, 3, evaluate_fn=lambda n, _: first.save(path) if n == 2 else None
    )
    assert "1.centre" in expected.arrays
    assert second.start(grid, second.load(path), 1).arrays == expected.arrays


@pytest.mark.parametrize(("name", "warned"), [("diloco", 1), ("local-adam", 0)])
def test_the_server_and_each_node_warn_of_lost_memory(name, warned, path, caplog):
    algorithm = fewsync.algorithm(name)
    save_after(2, path, algorithm)
    strategy = strategy_for(algorithm, MODEL)
    strategy.start(fewsync_grid(algorithm, MODEL, CLIENTS), strategy.load(path), 2)
    assert caplog.text.count("keeps memory on the nodes") == warned
    assert caplog.text.count("lost its memory") == warned * len(CLIENTS)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"algorithm": fewsync.FedAdam(beta1=0.5)}, "algorithm.* changed"),
        ({"model": make_mlp(width=4)}, "parameter layout changed"),
        ({"lr_decay": 0.5}, r"lr_decay changed .* was 1\.0, and is now 0\.5"),
        ({"weighting": "uniform"}, "weighting changed"),
    ],
)
def test_another_runs_checkpoint_is_refused(changed, message, path):
    save_after(1, path, fewsync.FedAdam())
    strategy = strategy_for(**{"algorithm": fewsync.FedAdam(), "model": MODEL} | changed)
    with pytest.raises(InputError, match=message):
        strategy.load(path)


def test_saved_state_is_not_joined_to_other_weights(path):
    algorithm = fewsync.FedAdam()
    save_after(1, path, algorithm)
    strategy = strategy_for(algorithm, MODEL)
    strategy.load(path)
    with pytest.raises(InputError, match=r"arrays that load\(\) returned"):
        strategy.start(fewsync_grid(algorithm, MODEL, CLIENTS), ARRAYS)
