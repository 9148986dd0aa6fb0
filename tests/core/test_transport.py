"""What ranks can send one another, and how a process learns that it is one of several."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fewsync
from fewsync.core.transport import Transport, pack, unpack
from tests.support import assert_same_model, make_clients, make_mlp

DTYPES = torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.float64, torch.complex64


def random_value(rng, depth=0):
    kind = rng.choice([torch.Tensor, str, *[list, tuple, dict] * (depth < 3)])
    if kind is torch.Tensor:
        shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
        values = torch.rand(shape, generator=torch.Generator().manual_seed(rng.randrange(99)))
        return (9 * values).to(rng.choice(DTYPES)).transpose(0, -1)
    if kind is str:
        return rng.choice([None, True, 2**70, 0.1, -np.inf, "tensor", "é\n"])
    parts = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    keys = rng.sample([3, "3", "tensor", (1, 2)], len(parts))
    return dict(zip(keys, parts, strict=True)) if kind is dict else kind(parts)


def test_any_nesting_comes_back_with_its_types_and_values():
    for seed in range(200):
        value = random_value(random.Random(seed))
        with torch._tensor_str.printoptions(precision=17):
            assert repr(unpack(pack(value))) == repr(value)
    assert unpack(pack([np.float32(0.5), np.arange(2)])) == [0.5, [0, 1]]


def test_every_rank_gets_the_leaders_error_and_can_carry_on(two_ranks):
    def diverge():
        raise fewsync.DivergedError("NaN")

    def work(rank):
        ranks = Transport.for_simulation(True, torch.device("cpu"))
        with pytest.raises(fewsync.DivergedError, match="NaN"):
            ranks.from_leader(diverge)
        with pytest.raises(fewsync.InputError, match="A set cannot be sent"):
            ranks.from_leader(set)
        return ranks.gather_dicts({rank: {"c": torch.tensor(rank + 0.5)}}, receivers=[0])

    assert two_ranks(work) == [{0: {"c": 0.5}, 1: {"c": 1.5}}, {}]


def test_a_simulation_resumes_on_ranks_that_refuse_pickles(two_ranks, tmp_path):
    def run(rounds, **options):
        job = make_mlp(), make_clients([5, 6, 7]), fewsync.SCAFFOLD()
        return fewsync.simulate(*job, rounds=rounds, engine="loop", **options).model

    def work(rank):
        with mock.patch.object(dist.distributed_c10d, "_unpickler", side_effect=AssertionError):
            run(1, checkpoint=tmp_path / "run")
            return run(3, checkpoint=tmp_path / "run", resume=True)

    for model in two_ranks(work):
        assert_same_model(model, run(3), tolerance=1e-12)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (nn.Linear(33, 2), r"weight as \[2, 28\].* rank 1 has weight as \[2, 33\]"),
        (nn.Linear(28, 2).double(), "float32 .* float64"),
        (nn.Linear(28, 2, bias=False), r"bias as \[2\].* no more tensors"),
    ],
)
def test_models_that_differ_are_refused_by_the_tensors_name(other, named, two_ranks):
    def work(rank):
        model = other if rank else nn.Linear(28, 2)
        with pytest.raises(fewsync.InputError, match=named):
            fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every=2)

    two_ranks(work)


@pytest.mark.parametrize(
    "variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
)
def test_one_of_several_processes_does_not_train_alone(variable, monkeypatch):
    monkeypatch.setenv(variable, "8")
    job = make_mlp(), make_clients([5]), fewsync.FedAvg()
    with pytest.raises(fewsync.InputError, match=f"{variable}=8.*torchrun"):
        fewsync.LocalOptimizer(make_mlp(), fewsync.FedAvg(), sync_every=2)
    with pytest.raises(fewsync.InputError, match="each would train alone"):
        fewsync.simulate(*job, rounds=1, engine="loop")
    assert len(fewsync.simulate(*job, rounds=1, engine="loop", distributed=False).history) == 1


@pytest.mark.parametrize(
    "launch",
    [{"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, {"SLURM_STEP_NUM_TASKS": "8", "WORLD_SIZE": "1"}],
    ids=["sbatch", "separate runs"],
)
def test_a_process_that_was_started_to_be_alone_trains(launch):
    model = nn.Linear(2, 1)
    with mock.patch.dict("os.environ", launch):
        optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every=1)
    model(torch.ones(2)).backward()
    optimizer.step()
    assert optimizer.stats.syncs == 1
