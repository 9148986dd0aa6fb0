"""A rank that is frozen, slow to arrive, or not where the others are."""

import logging
import os
import signal
import time
from contextlib import closing, contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fewsync
from fewsync import LocalOptimizer
from tests.distributed.loops import DATA, train
from tests.ranks import Ranks
from tests.support import assert_same_model, flat, make_mlp


@contextmanager
def lines_logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("fewsync").addHandler(handler)
    yield lines
    logging.getLogger("fewsync").removeHandler(handler)


@pytest.mark.parametrize("overlap", [0, 1])
def test_a_frozen_rank_is_named_soon_and_is_an_error_at_the_timeout(overlap):
    def work(rank):
        model = make_mlp()
        dist.barrier()
        optimizer = LocalOptimizer(
            model, fewsync.FedAvg(), sync_every=2, timeout=3, overlap=overlap
        )
        train(model, optimizer, DATA[rank], 3)
        with optimizer.shared_model():
            shared = flat(model)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        with lines_logged() as lines, pytest.raises(fewsync.SyncError, match="rank 1") as raised:
            train(model, optimizer, DATA[rank], 2)
        assert lines == [f"fewsync: rank {rank} is waiting for rank 1."]
        assert flat(model).equal(shared)
        return str(raised.value)

    with closing(Ranks(3)) as ranks:
        assert any("Nothing came from rank 1 for 3 s" in text for text in ranks(work, dying=[1]))


def test_with_no_timeout_the_process_groups_own_holds(two_ranks):
    def work(rank):
        dist.barrier()
        group, model = dist.new_group(timeout=timedelta(seconds=2)), make_mlp()
        optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=2, group=group)
        if rank == 0:
            with pytest.raises(fewsync.SyncError, match="rank 1 for the process group's timeout"):
                train(model, optimizer, DATA[rank], 2)
        dist.barrier()

    two_ranks(work)


@pytest.mark.parametrize("midway", [False, True])
def test_a_rank_without_its_checkpoint_is_named(midway, two_ranks):
    def work(rank):
        model = make_mlp()
        optimizer = LocalOptimizer(model, fewsync.LocalAdam(), sync_every=2)
        blank = optimizer.state_dict()
        train(model, optimizer, DATA[rank], 5)
        saved = optimizer.state_dict()
        if not midway:
            optimizer = LocalOptimizer(model, fewsync.LocalAdam(), sync_every=2)
        optimizer.load_state_dict(blank if rank else saved)
        with pytest.raises(
            fewsync.SyncError, match="rank 0 is in round 3; rank 1 has no checkpoint"
        ):
            train(model, optimizer, DATA[rank], 1)

    two_ranks(work)


def test_a_scripts_own_messages_pass_beside_a_sync_that_is_pending(two_ranks):
    def work(rank, chatty):
        model = make_mlp()
        optimizer = LocalOptimizer(model, fewsync.LocalAdam(), sync_every=2, overlap=2)
        for step in range(8):
            train(model, optimizer, DATA[rank], 1)
            if chatty:
                time.sleep(0.02 * ((step + rank) % 2))
                dist.all_reduce(total := torch.tensor(rank + step))
                assert total == 1 + 2 * step
        optimizer.finish()
        return model

    quiet = two_ranks(lambda rank: work(rank, False))[0]
    assert_same_model(two_ranks(lambda rank: work(rank, True))[1], quiet, tolerance=0)


@pytest.mark.parametrize("compression", [None, "bf16", "int8"])
def test_a_large_sum_does_not_depend_on_its_buckets(compression, four_ranks):
    def work(rank, bucket_bytes):
        model = nn.ParameterList([torch.zeros(400_003)])
        options = {"compression": compression, "bucket_bytes": bucket_bytes}
        optimizer = LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every=1, **options)
        for _ in range(2):
            model[0].grad = (rank + 1) * torch.linspace(-1, 2, 400_003)
            optimizer.step()
        return flat(model)

    whole, *others = four_ranks(lambda rank: work(rank, 1 << 30))
    error = {None: 1e-6, "bf16": 0.04, "int8": 0.05}[compression]
    torch.testing.assert_close(whole, -5 * torch.linspace(-1, 2, 400_003), rtol=0, atol=error * 2)
    assert all(whole.equal(x) for x in others + four_ranks(lambda rank: work(rank, 100_000)))
