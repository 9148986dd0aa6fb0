"""What NCCL and Apple's GPUs need, as far as a CPU can stand in for them."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fewsync
from fewsync import LocalOptimizer
from fewsync.core import buffers, transport
from fewsync.core.ranks import backends_of
from fewsync.core.transport import Transport
from fewsync.distributed import sync
from tests.distributed.loops import DATA, train
from tests.support import assert_same_model, make_mlp

CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)


def group_with(**by_device):
    return mock.patch.object(transport, "backends_of", return_value=by_device)


def batched_calls(**options):
    """Those that NCCL takes. gloo can carry them too."""
    options = options or {"wraps": dist.batch_isend_irecv}
    return mock.patch.object(dist, "batch_isend_irecv", **options)


def test_the_batched_calls_that_nccl_needs_carry_the_same_bytes(four_ranks):
    def work(rank):
        ranks = Transport(dist.group.WORLD, 60)
        ranks.has_gloo, ranks._gpu = False, CPU
        assert ranks.gather(["x"] * rank) == [["x"] * n for n in range(4)]
        assert ranks.all_to_all(torch.arange(4) + 10 * rank).tolist() == [
            rank + 10 * n for n in range(4)
        ]
        ranks.send(values := torch.full((300_000,), float(rank)), 2, [0])
        return values.unique().tolist()

    assert four_ranks(work) == [[2], [1], [2], [3]]


@pytest.mark.parametrize(
    ("able", "overlap", "batches"), [((0, 1), 0, 2), ((0,), 0, 0), ((0, 1), 1, 0)]
)
def test_nccl_is_chosen_at_the_first_step_and_carries_only_sums(able, overlap, batches, two_ranks):
    def work(rank):
        model = make_mlp()
        optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=2, overlap=overlap)
        with group_with(cpu="nccl" if rank in able else "gloo"), batched_calls() as calls:
            train(model, optimizer, DATA[rank], 4)
            optimizer.finish()
        return model, calls.call_count

    (first, count), (second, _) = two_ranks(work)
    assert count == batches
    assert_same_model(first, second, tolerance=0)


def test_overlap_makes_its_own_gloo_connections_if_the_group_has_only_nccl(two_ranks):
    def work(rank):
        models = make_mlp(), make_mlp()
        options = {"algorithm": fewsync.FedAvg(), "sync_every": 2, "overlap": 1}
        with group_with(cuda="nccl"), mock.patch.object(transport, "_own_gpu", return_value=CPU):
            optimizer = LocalOptimizer(models[0], **options)
        with batched_calls() as calls:
            train(models[0], optimizer, DATA[rank], 5)
        assert not calls.called
        assert_same_model(
            models[0], train(models[1], LocalOptimizer(models[1], **options), DATA[rank], 5)
        )

    two_ranks(work)


@pytest.mark.parametrize(("timeout", "seconds"), [(None, 90), (5, 5), (500, 90)])
def test_an_nccl_wait_raises_before_the_watchdog_strikes(timeout, seconds, two_ranks):
    def work(rank):
        ranks = Transport(dist.new_group(timeout=timedelta(seconds=100)), timeout)
        ranks._gpu, stuck = CPU, mock.Mock()
        stuck.wait.side_effect = dist.DistBackendError("ran for 5000 ms before timing out.")
        with (
            batched_calls(return_value=[stuck]),
            pytest.raises(fewsync.SyncError, match=f"another rank for {seconds} s"),
        ):
            ranks.gather_tensor(torch.ones(1))
        stuck.wait.assert_called_once_with(timedelta(seconds=seconds))
        dist.barrier()

    two_ranks(work)


@pytest.mark.parametrize(("device", "current"), [(GPU, 0), (CPU, 0), (CPU, 1)])
def test_nccl_runs_on_the_ranks_own_gpu_wherever_the_model_starts(device, current, two_ranks):
    def work(rank):
        with (
            group_with(cuda="nccl"),
            mock.patch.object(Transport, "gather", return_value=[0]),
            mock.patch.object(transport, "local_gpu", return_value=0 if current else 1),
            mock.patch.multiple(torch.cuda, current_device=lambda: current, device_count=lambda: 2),
        ):
            ranks = Transport.over(dist.group.WORLD, None, device)
        with mock.patch("torch.cuda.device") as made_current, batched_calls(return_value=[]):
            ranks._start_by_nccl({}, {})
            with mock.patch.object(dist, "all_reduce"):
                ranks.all_reduce(vector := mock.Mock())
        assert made_current.call_args_list == [mock.call(GPU)] * 2
        vector.to.assert_called_once_with(GPU)

    two_ranks(work)


def test_a_group_whose_backend_is_undefined_is_read_by_its_devices(two_ranks):
    def work(rank):
        group = dist.new_group(backend="undefined")
        assert dist.get_backend(group) == "undefined"
        if backends_of(group) == {"cpu": "gloo"}:  # With a GPU, torch chooses its backend.
            model = make_mlp()
            optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=2, group=group)
            train(model, optimizer, DATA[rank], 2)
            assert optimizer.stats.syncs == 1
        with group_with(mps="gloo"), pytest.raises(fewsync.InputError, match="only mps tensors"):
            LocalOptimizer(make_mlp(), fewsync.FedAvg(), sync_every=2)

    two_ranks(work)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_rank_without_float64_sums_counters_with_one_that_has_it(steps, two_ranks):
    def work(rank):
        model, change = make_mlp(nn.BatchNorm1d(3), width=3).float(), buffers._change
        optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=2)
        data = DATA[rank][0].float(), DATA[rank][1]
        with (
            mock.patch.object(sync, "has_float64", return_value=rank == 0),
            mock.patch.object(
                buffers, "_change", (lambda *pair: change(*pair).float()) if rank else change
            ),
        ):
            train(model, optimizer, data, steps if rank else 2)
            optimizer.finish()
        return model

    first, second = two_ranks(work)
    assert_same_model(first, second, tolerance=0)
    assert [int(b) for n, b in first.named_buffers() if "tracked" in n] == [2]


def test_on_another_device_no_storage_is_sliced():
    model = nn.Linear(16, 16, device="meta")
    # Every meta tensor has the same address, and would be kept apart for that alone.
    with mock.patch("fewsync.rounds.weights._overlapping", return_value=set()):
        weights = LocalOptimizer(model, fewsync.FedAvg(), sync_every=2)._new_driver().client.weights
    assert weights.separate == [0, 1]
