"""`LocalOptimizer`, the Trainer and the command, on a GPU and on the CPU."""

from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import fewsync
from tests.command import fewsync as command
from tests.command import history
from tests.cuda.support import needs_a_gpu, needs_two_gpus
from tests.distributed.loops import DATA, train, train_with_closure
from tests.support import assert_same_model, flat, make_mlp

pytestmark = needs_a_gpu


def trained(device, rank, name="local-adam", inner=None, **options):
    model, data = make_mlp(width=100, seed=rank).to(device), [x.to(device) for x in DATA[rank]]
    inner = inner and inner(model.parameters())
    options = {"sync_every": 3, "inner": inner} | options
    optimizer = fewsync.LocalOptimizer(model, fewsync.algorithm(name), **options)
    train_with_closure(model, optimizer, data, 4)
    optimizer.load_state_dict(optimizer.state_dict())
    train_with_closure(model, optimizer, data, 4)
    optimizer.finish()
    return model.cpu()


@pytest.mark.parametrize(
    "options",
    [
        *({"name": name} for name in ("scaffold", "fedsam", "local-muon")),
        *(
            {"name": name, "compression": kind}
            for name in ("local-adam", "diloco", "sparseloco")
            for kind in (None, "bf16", "int8")
        ),
        {"name": "diloco", "inner": torch.optim.AdamW},
        {"name": "diloco", "overlap": 1, "compression": "int8"},
        {"name": "sparseloco", "overlap": 2},
        {"personal": ["0.*"]},
    ],
    ids=str,
)
def test_two_ranks_on_one_gpu_equal_the_cpu(options, two_ranks):
    for ends in two_ranks(lambda rank: [trained(d, rank, **options) for d in ("cuda:0", "cpu")]):
        assert_same_model(*ends, tolerance=1e-6)


@needs_two_gpus
@pytest.mark.parametrize("compression", [None, "bf16"])
def test_nccl_equals_gloo(compression, two_ranks):
    def work(rank):
        torch.cuda.set_device(rank)
        groups = {f"cuda:{rank}": dist.new_group(backend="nccl"), "cpu": None}
        return [trained(d, rank, group=g, compression=compression) for d, g in groups.items()]

    for ends in two_ranks(work):
        assert_same_model(*ends, tolerance=1e-7)


def test_a_sharded_model_equals_the_cpu(two_ranks):
    def work(rank):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        torch.cuda.set_device(0)
        alone, _ = dist.new_subgroups(1, backend="cpu:gloo,cuda:nccl")
        model = make_mlp(width=100, seed=rank).cuda()
        fully_shard(model, mesh=DeviceMesh.from_group(alone, "cuda"))
        optimizer = fewsync.LocalOptimizer(model, fewsync.LocalAdam(), sync_every=3)
        train(model, optimizer, [x.cuda() for x in DATA[rank]], 8)
        optimizer.finish()
        found = torch.cat([p.to_local().detach().flatten() for p in model.parameters()])
        return found.cpu(), flat(trained("cpu", rank))

    for found, expected in two_ranks(work):
        torch.testing.assert_close(found, expected)


def test_the_trainer_equals_the_cpu(tmp_path):
    from tests.huggingface.support import make_trainer

    ends = []
    for on_cpu in True, False:
        arguments = {"use_cpu": on_cpu, "optim": "sgd", "learning_rate": 0.5}
        trainer = make_trainer(tmp_path, arguments, algorithm=fewsync.DiLoCo(), sync_every=3)
        trainer.train()
        assert trainer.model.device.type == ("cpu" if on_cpu else "cuda")
        ends.append(flat(trainer.model).cpu())
    torch.testing.assert_close(*ends, rtol=1e-3, atol=1e-4)


def test_a_model_that_is_saved_from_a_gpu_loads_on_the_cpu(tmp_path):
    table = {"dose": [1.5, 2.5, 7.5, 8.5] * 9, "ill": ["yes", "yes", "no", "no"] * 9}
    data = fewsync.data.read(pd.DataFrame(table), target="ill")
    model = fewsync.models.build("mlp", (1,), 2).cuda()
    result = fewsync.simulate(model, [data.train], fewsync.FedAvg(), rounds=30)
    predictor, new = fewsync.Predictor(result.model, data.encoder), pd.DataFrame({"dose": [9, 2]})
    predictor.save(tmp_path / "saved")
    loaded = fewsync.load(tmp_path / "saved")
    assert torch.equal(flat(loaded.model), flat(result.model).cpu())
    assert loaded.predict(new).equals(predictor.predict(new))


def test_the_command_trains_and_resumes_across_devices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "run --algorithm scaffold --clients 10"
    command(f"{line} --rounds 3 --out cpu")
    command(f"{line} --rounds 1 --out moved --device cuda")
    command("run --resume moved --rounds 2 --device cpu")
    command("run --resume moved --rounds 3 --device cuda")
    found, expected = (load_file(f"{run}/model.safetensors") for run in ("moved", "cpu"))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_a_comparison_and_its_landscape_equal_the_cpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "compare --algorithms fedavg,pooled,alone --model linear --rounds 2 --seeds 1 --trials 0"
    for device in "cpu", "cuda":
        command(f"{line} --clients 4 --jobs 1 --device {device} --out {device}")
        survey = f"--points 3 --probes 2 --device {device} --out {device}-landscape"
        command(f"landscape {device}/runs/fedavg/seed-0 {survey}")
    tables = [*Path("cpu-landscape").glob("*.csv")]
    assert tables
    for table in tables:
        found, expected = (
            pd.read_csv(folder / table.name).select_dtypes("number")
            for folder in (Path("cuda-landscape"), table.parent)
        )
        pd.testing.assert_frame_equal(found, expected, rtol=1e-2, atol=1e-4)
    for name in "fedavg", "pooled", "alone":
        found, expected = (history(f"{d}/runs/{name}/seed-0")[-1] for d in ("cuda", "cpu"))
        assert found["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-4)
