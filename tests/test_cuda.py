"""The CUDA paths against the CPU's. They are skipped without a GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fewsync
from fewsync.engines.threads import Threads
from tests.distributed.loops import DATA, train
from tests.support import assert_same_model, flat, make_clients, make_mlp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
gpu_engines = pytest.mark.parametrize("engine", ["loop", "batched"])
SIZES = [9, 3, 8, 8, 14]


def run(name="fedadamom", model=None, shape=(4,), sizes=SIZES, **options):
    model = make_mlp(nn.Linear(100, 100), width=100) if model is None else model
    test, *clients = make_clients(sizes, shape, dtype=next(model.parameters()).dtype)
    defaults = {"rounds": 4, "batch_size": 4, "test": test}
    result = fewsync.simulate(model, clients, fewsync.algorithm(name), **defaults | options)
    assert result.engine == options.get("engine", result.engine)
    return result


def make_cnn():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(72, 3),
    ).double()


@gpu_engines
@pytest.mark.parametrize("name", ["fedadamom", "local-adam", "scaffold", "fafed", "fedsam"])
def test_a_gpu_equals_the_cpu(name, engine):
    expected = run(name, engine="loop").model
    assert_same_model(run(name, device="cuda", engine=engine).model, expected, 1e-7)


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


@pytest.mark.parametrize("compression", [None, "bf16", "int8"])
@pytest.mark.parametrize("name", ["local-adam", "diloco", "sparseloco"])
def test_local_optimizer_on_a_gpu_equals_the_cpu(name, compression, two_ranks):
    def work(rank):
        ends = []
        for device in ("cuda:0", "cpu"):
            model = make_mlp(width=100, seed=rank).to(device)
            options = {"sync_every": 2, "compression": compression}
            optimizer = fewsync.LocalOptimizer(model, fewsync.algorithm(name), **options)
            ends.append(train(model, optimizer, [x.to(device) for x in DATA[rank]], 6).cpu())
        return ends

    for ends in two_ranks(work):
        assert_same_model(*ends, tolerance=1e-6)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_share_a_cohort():
    assert_same_model(run("scaffold", device="cuda", workers=2).model, run("scaffold").model, 1e-7)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("compression", [None, "bf16"])
def test_local_optimizer_over_nccl_equals_gloo(compression, two_ranks):
    def work(rank):
        torch.cuda.set_device(rank)
        ends = []
        for device, group in ((f"cuda:{rank}", dist.new_group(backend="nccl")), ("cpu", None)):
            model = make_mlp(width=100, seed=rank).to(device)
            options = {"sync_every": 2, "group": group, "compression": compression}
            optimizer = fewsync.LocalOptimizer(model, fewsync.LocalAdam(), **options)
            ends.append(train(model, optimizer, [x.to(device) for x in DATA[rank]], 6).cpu())
        return ends

    for ends in two_ranks(work):
        assert_same_model(*ends, tolerance=1e-7)
