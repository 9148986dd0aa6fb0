"""The CUDA paths against the CPU's. They are skipped without a GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fewsync
from fewsync.engines.threads import Threads
from tests.distributed.loops import DATA, train
from tests.support import ENGINES, assert_same_model, flat, make_clients, make_mlp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run(name="fedadamom", **options):
    test, *clients = make_clients([9, 3, 8, 8, 13])
    model = make_mlp(nn.Linear(100, 100), width=100)
    defaults = {"rounds": 4, "batch_size": 4, "test": test}
    return fewsync.simulate(model, clients, fewsync.algorithm(name), **defaults | options)


@pytest.mark.parametrize("engine", [*ENGINES, "auto"])
@pytest.mark.parametrize("name", ["fedadamom", "local-adam", "scaffold", "fafed"])
def test_a_gpu_equals_the_cpu(name, engine):
    assert_same_model(run(name, device="cuda", engine=engine).model, run(name).model, 1e-7)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_host_does_not_wait_while_clients_train(engine, monkeypatch):
    train_stack, calls = Threads.run, []

    def strictly(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            calls.append(train_stack(*arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Threads, "run", strictly)
    run("scaffold", device="cuda", engine=engine)
    assert calls


def test_autocast_is_close_and_resuming_is_exact(tmp_path):
    model, clients = make_mlp(nn.Dropout()).float(), make_clients([8] * 4, dtype=torch.float32)

    def trained(**options):
        return flat(
            fewsync.simulate(model, clients, fewsync.SCAFFOLD(), device="cuda", **options).model
        )

    trained(rounds=2, checkpoint=tmp_path)
    whole = trained(rounds=4)
    assert torch.equal(trained(rounds=4, checkpoint=tmp_path, resume=True), whole)
    assert 0 < (trained(rounds=4, autocast=True) - whole).norm() < 0.05 * whole.norm()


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
