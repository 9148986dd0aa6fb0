"""Simulations on a GPU against those on the CPU."""

import pytest
import torch
from torch import nn

import fewsync
from fewsync import robust
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.engines.threads import Threads
from tests.awkward import PARTS
from tests.cuda.support import (
    SIZES,
    gpu_engines,
    make_cnn,
    make_transformer,
    needs_a_gpu,
    needs_two_gpus,
    run,
)
from tests.simulation.test_awkward import build
from tests.support import assert_same_history, assert_same_model, flat, make_clients, make_mlp

pytestmark = needs_a_gpu
OPTIONS = {
    "int8": {"compression": "int8"},
    "personal": {"personal": ["0.*"], "client_test": make_clients([5] * 4), "finetune_epochs": 1},
    "diagnostics": {"diagnostics": True, "drop_rate": 0.3},
    "median": {"aggregator": robust.Median()},
    "clipped clients": {"privacy": fewsync.Privacy(clip=0.1, noise_multiplier=0, repeatable=True)},
    "DP-SGD": {"privacy": fewsync.Privacy(noise_multiplier=0, repeatable=True, unit="example")},
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_equals_the_cpu(name):
    expected = run(name, engine="loop").model
    assert_same_model(run(name, device="cuda", engine="loop").model, expected, 1e-7)
    found = run(name, device="cuda")
    assert_same_model(found.model, expected, 1e-7)
    assert found.engine == "batched" or name == "moon"


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_equals_the_cpu(name):
    found, expected = run(device="cuda", **OPTIONS[name]), run(engine="loop", **OPTIONS[name])
    assert_same_model(found.model, expected.model, 1e-7)
    assert_same_history(found.history, expected.history)


# `Listed` makes a tensor of its own on the CPU, so it fails on a GPU in any loop.
@pytest.mark.parametrize("name", sorted(PARTS.keys() - {"Listed"}))
def test_each_awkward_part_equals_the_cpu(name):
    job = {"model": build([name]), "sizes": [6, 6, 11, 8], "rounds": 2}
    found, expected = run("fedavg", device="cuda", **job), run("fedavg", engine="loop", **job)
    assert_same_model(found.model, expected.model, 1e-7)


def test_augmentation_equals_the_cpu():
    job = {"model": make_cnn(), "shape": (2, 8, 8), "augment": fewsync.data.FlipCrop(2)}
    assert_same_model(run(device="cuda", **job).model, run(engine="loop", **job).model, 1e-7)


def test_attention_equals_the_cpu():
    job = {"model": make_transformer(6), "shape": (6, 4)}
    assert_same_model(run(device="cuda", **job).model, run(engine="loop", **job).model, 1e-7)


@pytest.mark.parametrize("name", ["scaffold", "fedsam"])
def test_a_stack_of_convolutions_equals_the_cpu(name):
    job = {"model": make_cnn(), "shape": (2, 8, 8), "sizes": SIZES * 3}
    found = run(name, device="cuda", engine="batched", **job)
    assert_same_model(found.model, run(name, engine="loop", **job).model, 1e-7)


@pytest.mark.parametrize("width", [8, 20_000])
def test_the_engines_share_their_dropout_masks(width):
    model = make_mlp(nn.Dropout(0.3), width=width)
    found, expected = (run(model=model, device="cuda", engine=e) for e in ("batched", "loop"))
    assert_same_model(found.model, expected.model, 1e-7)


@gpu_engines
def test_the_host_does_not_wait_while_clients_train(engine, monkeypatch):
    train_stack, calls = Threads.run, []

    def strictly(*arguments, **options):
        torch.cuda.set_sync_debug_mode("error")
        try:
            calls.append(train_stack(*arguments, **options))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Threads, "run", strictly)
    run("scaffold", make_mlp(nn.Dropout()), device="cuda", engine=engine, test=None)
    assert calls


@gpu_engines
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("convolves", [False, True])
def test_resuming_is_exact(convolves, autocast, engine, tmp_path):
    model, shape = (make_cnn(), (2, 8, 8)) if convolves else (make_mlp(nn.Dropout()), (4,))
    job = {"model": model.float(), "shape": shape, "device": "cuda", "engine": engine}
    run("scaffold", rounds=2, checkpoint=tmp_path, autocast=autocast, **job)
    resumed = run("scaffold", checkpoint=tmp_path, resume=True, autocast=autocast, **job)
    whole = flat(run("scaffold", autocast=autocast, **job).model)
    assert torch.equal(flat(resumed.model), whole)
    if autocast:
        assert 0 < (flat(run("scaffold", **job).model) - whole).norm() < 0.1 * whole.norm()


def test_a_run_leaves_torchs_settings_as_they_were(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    run(model=make_cnn().float(), shape=(2, 8, 8), device="cuda")
    assert torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.allow_tf32
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_gpu_holds_one_copy_of_frozen_weights():
    frozen = [nn.Linear(4096, 4096).requires_grad_(False) for _ in range(4)]
    model = make_mlp(*frozen, width=4096)
    torch.cuda.reset_peak_memory_stats()
    before, size = torch.cuda.memory_allocated(), sum(each.weight.nbytes for each in frozen)
    run(model=model, device="cuda", engine="batched")
    assert torch.cuda.max_memory_allocated() - before < 1.6 * size


@gpu_engines
def test_data_that_does_not_fit_stays_on_the_host(engine, monkeypatch):
    expected = run(device="cuda", engine=engine).model
    monkeypatch.setattr("fewsync.adapters.examples.free_bytes", lambda device: 4 * 700)
    assert_same_model(run(device="cuda", engine=engine).model, expected, tolerance=0)


@needs_two_gpus
def test_two_gpus_share_a_cohort():
    assert_same_model(run("scaffold", device="cuda", workers=2).model, run("scaffold").model, 1e-7)
