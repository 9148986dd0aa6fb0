"""What goes wrong in real training, with real processes."""

import copy
import io
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fewsync
from fewsync import LocalOptimizer
from tests.distributed.loops import DATA, train, train_with_closure, training_in
from tests.support import assert_same_model, flat, make_clients, make_mlp

with_and_without_inner = pytest.mark.parametrize("wrapped", [False, True], ids=["rule", "inner"])


def local_adam(model, wrapped, **options):
    inner = torch.optim.AdamW(model.parameters(), lr=1e-2) if wrapped else None
    return LocalOptimizer(model, fewsync.LocalAdam(), inner=inner, **options)


def climb(model, optimizer, slope, steps):
    """Steps on a loss whose gradient is `slope` everywhere."""
    for _ in range(steps):
        optimizer.zero_grad()
        (slope * sum(p.sum() for p in model.parameters())).backward()
        optimizer.step()


def reloaded(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def test_ranks_built_from_different_seeds_start_from_the_first(two_ranks):
    def work(rank, seed):
        model = make_mlp(seed=seed)
        model[0].requires_grad_(False)
        return train(model, local_adam(model, False, sync_every=2), DATA[rank], 4)

    for found in two_ranks(lambda rank: work(rank, seed=rank)):
        assert_same_model(found, two_ranks(lambda rank: work(rank, seed=0))[0], tolerance=0)


@with_and_without_inner
@pytest.mark.parametrize("loaders", [(0,), (0, 1)])
def test_weights_loaded_after_the_optimizer_was_built_survive(loaders, wrapped, two_ranks):
    def work(rank):
        model = make_mlp(seed=rank)
        optimizer = local_adam(model, wrapped, sync_every=2)
        optimizer.param_groups[0]["lr"] = 0
        if rank in loaders:
            model.load_state_dict(make_mlp(seed=7).state_dict())
        return train(model, optimizer, DATA[rank], 2)

    for found in two_ranks(work):
        assert_same_model(found, make_mlp(seed=7), tolerance=0)


@with_and_without_inner
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_gradscaler_that_skips_on_one_rank(unscale_first, wrapped, two_ranks):
    clients = make_clients([6, 7], dtype=torch.float32)

    def work(rank):
        model, scaler = make_mlp().float(), torch.amp.GradScaler("cpu")
        inner = torch.optim.SGD(model.parameters(), lr=0.1) if wrapped else None
        optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=2, inner=inner)
        for step in range(2):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(clients[rank][0]), clients[rank][1])
            scaler.scale(loss * (torch.inf if (rank, step) == (1, 1) else 1)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return flat(model), scaler.get_scale()

    models = [make_mlp().float() for _ in clients]
    for model, data, steps in zip(models, clients, (2, 1), strict=True):
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), data, steps)
    (first, scale), (second, halved) = two_ranks(work)
    assert torch.equal(first, second)
    assert halved == scale / 2
    torch.testing.assert_close(first, (flat(models[0]) + flat(models[1])) / 2)


@pytest.mark.parametrize(
    ("batches", "travel", "syncs"),
    [((7, 10), (4 + 8) / 2 + (3 + 8) / 2 + 4, 3), ((0, 5), 10, 2), ((4, 4), 6, 1), ((0, 0), 0, 0)],
)
def test_uneven_batches_and_a_rank_without_a_step_does_not_count(batches, travel, syncs, two_ranks):
    def work(rank):
        model = make_mlp()
        optimizer = LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every=4)
        climb(model, optimizer, rank + 1, batches[rank])
        optimizer.finish()
        return flat(model), optimizer.stats.syncs

    for found, counted in two_ranks(work):
        torch.testing.assert_close(found, flat(make_mlp()) - travel)
        assert counted == syncs


@pytest.mark.parametrize("name", ["local-adam", "minibatch-adam", "fafed", "scaffold", "des-loc"])
def test_uneven_batches_under_a_schedule_end_with_equal_weights(name, two_ranks):
    def work(rank):
        model = make_mlp(nn.BatchNorm1d(70), width=70)
        optimizer = LocalOptimizer(model, fewsync.algorithm(name), sync_every=4, compression="int8")
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for _ in range((7, 18)[rank]):
            train_with_closure(model, optimizer, DATA[rank], 1)
            scheduler.step()
        optimizer.finish()
        return model

    assert_same_model(*two_ranks(work), tolerance=0)


@with_and_without_inner
def test_each_rank_leaves_another_parameter_without_a_gradient(wrapped, two_ranks):
    def work(rank):
        branches = nn.ModuleList([make_mlp(), make_mlp()])
        train(branches[rank], local_adam(branches, wrapped, sync_every=2), DATA[rank], 4)
        return branches

    first, second = two_ranks(work)
    assert_same_model(first, second, tolerance=0)
    assert all((flat(branch) - flat(make_mlp())).abs().min() > 1e-4 for branch in first)


def test_accumulation_syncs_after_eight_batches_and_never_between(two_ranks):
    def work(rank):
        model = make_mlp()
        optimizer, seen = LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every=2), []
        for batch in range(1, 17):
            ((rank + 1) * model[0].bias.sum()).backward()
            if batch % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
            seen.append(optimizer.stats.syncs)
        return seen, model[0].bias.detach()

    for seen, bias in two_ranks(work):
        assert seen == [0] * 7 + [1] * 8 + [2]
        torch.testing.assert_close(bias, make_mlp()[0].bias.detach() - 24)


@pytest.mark.parametrize("scheduled", ["rule", "outer", "inner"])
def test_the_applied_rate_follows_a_schedule_through_saving_and_loading(scheduled, two_ranks):
    def build():
        model = make_mlp()
        inner = None if scheduled == "rule" else torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=4, inner=inner)
        target = inner if scheduled == "inner" else optimizer
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(target, 0.5)

    def work(rank):
        parts, rates = build(), []
        for step in range(6):
            if step == 3:
                saved, parts = reloaded([part.state_dict() for part in parts]), build()
                for part, state in zip(parts, saved, strict=True):
                    part.load_state_dict(state)
            before = flat(parts[0])
            climb(*parts[:2], slope=1, steps=1)
            parts[2].step()
            rates.append((before - flat(parts[0])).mean().item())
        return rates

    assert two_ranks(work) == [pytest.approx([0.1 / 2**step for step in range(6)])] * 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["local-adamom", "diloco", "scaffold", "fafed", "des-loc", "inner"]
)
def test_resuming_in_mid_round_equals_an_unbroken_run(name, dtype, two_ranks):
    def build(seed):
        model = make_mlp(nn.BatchNorm1d(70), width=70, seed=seed).to(dtype)
        inner = torch.optim.AdamW(model.parameters()) if name == "inner" else None
        algorithm = fewsync.algorithm("local-adamom" if inner else name)
        return model, LocalOptimizer(
            model, algorithm, sync_every=4, inner=inner, compression="int8"
        )

    def work(rank):
        data = DATA[rank][0].to(dtype), DATA[rank][1]
        whole = build(0)
        train_with_closure(*whole, data, 6)
        saved = reloaded([part.state_dict() for part in whole])
        resumed = build(5)
        for index in (0, 1) if rank else (1, 0):  # in either order
            resumed[index].load_state_dict(saved[index])
        syncs = []
        for _ in range(7):
            for run in (whole, resumed):
                train_with_closure(*run, data, 1)
            syncs.append(resumed[1].stats.syncs)
        return whole[0], resumed[0], syncs

    for whole, resumed, syncs in two_ranks(work):
        assert_same_model(resumed, whole, tolerance=0)
        assert syncs == ([2, 2, 3, 3, 3, 3, 4] if name == "fafed" else [1, 2, 2, 2, 2, 3, 3])


def test_another_ranks_state_is_refused_in_mid_round_only(two_ranks):
    def work(rank):
        model = make_mlp()
        optimizer = local_adam(model, False, sync_every=4)
        train(model, optimizer, DATA[rank], 2)
        states = [None, None]
        dist.all_gather_object(states, optimizer.state_dict())
        with pytest.raises(fewsync.InputError, match="mid-round"):
            optimizer.load_state_dict(states[1 - rank])
        optimizer.sync()
        dist.all_gather_object(states, optimizer.state_dict())
        optimizer.load_state_dict(states[0])
        return train(model, optimizer, DATA[rank], 4)

    assert_same_model(*two_ranks(work), tolerance=0)


@with_and_without_inner
def test_bfloat16_weights_have_a_master_copy(wrapped, two_ranks):
    def work(rank):
        model = nn.Linear(1, 1, bias=False).bfloat16()
        nn.init.ones_(model.weight)
        inner = torch.optim.SGD(model.parameters()) if wrapped else None
        optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=1, inner=inner)
        masters = []
        for lr in (1e-4, 0):
            optimizer.param_groups[0]["lr"] = lr
            climb(model, optimizer, 1, 100)
            masters.append(training_in(optimizer.state_dict())["tensors"]["x"].item())
        return model.weight.detach(), masters

    for weight, (moved, after_rate_zero) in two_ranks(work):
        assert torch.equal(weight, torch.tensor([[0.99]]).bfloat16())
        assert moved == after_rate_zero == pytest.approx(0.99, abs=1e-5)


def test_tensors_that_straddle_buckets_are_all_reduced(two_ranks):
    def work(rank):
        model = nn.ParameterList(torch.zeros(6) for _ in range(3))
        optimizer = LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every=1, bucket_bytes=40)
        climb(model, optimizer, rank + 1, 1)
        return flat(model).tolist()

    assert two_ranks(work) == [[-1.5] * 18] * 2


@with_and_without_inner
def test_a_rank_that_turns_nan_is_left_out_and_recovers(wrapped, two_ranks):
    def work(rank, spoilt_steps):
        model = make_mlp()
        optimizer = local_adam(model, wrapped, sync_every=2)
        if rank == 0:
            train(model, optimizer, DATA[0], 2)
        elif spoilt_steps:
            climb(model, optimizer, torch.nan, spoilt_steps)
        else:
            optimizer.sync()
        after_round = flat(model)
        return after_round, flat(train(model, optimizer, DATA[rank], 2))

    found, absent = two_ranks(lambda rank: work(rank, 2)), two_ranks(lambda rank: work(rank, 0))
    for after_round, later in found:
        assert torch.equal(after_round, absent[0][0])
        assert torch.equal(later, found[0][1])


def test_the_shared_model_can_be_read_in_mid_round(two_ranks):
    def work(rank, peek):
        model = make_mlp(nn.BatchNorm1d(8))
        optimizer = local_adam(model, False, sync_every=4)
        synced = copy.deepcopy(train(model, optimizer, DATA[rank], 4))
        train(model, optimizer, DATA[rank], 2)
        if peek:
            with optimizer.shared_model():
                assert_same_model(model, synced, tolerance=0)
        return train(model, optimizer, DATA[rank], 2)

    peeked, plain = two_ranks(lambda r: work(r, r == 0)), two_ranks(lambda r: work(r, False))
    assert_same_model(peeked[0], plain[0], tolerance=0)


def test_wrappers_and_disagreements_are_refused_at_construction(two_ranks):
    def work(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        jobs = [
            (DistributedDataParallel(make_mlp()), 0.1),
            (fully_shard(make_mlp(), mesh=init_device_mesh("cpu", (2,))), 0.1),
            (make_mlp(width=8 + rank), 0.1),
            (make_mlp(), 0.1 + rank),
        ]
        messages = []
        for model, lr in jobs:
            with pytest.raises(fewsync.InputError) as raised:
                LocalOptimizer(model, fewsync.FedAvg(lr=lr), sync_every=2)
            messages.append(str(raised.value))
        return messages

    causes = ["no local steps", "no local steps", "structure", "lr is 0.1 on rank 0 and 1.1"]
    for messages in two_ranks(work):
        assert all(cause in message for cause, message in zip(causes, messages, strict=True))


def test_when_a_rank_dies_the_other_fails_with_the_cause(two_ranks):
    def work(rank):
        model = make_mlp()
        optimizer = local_adam(model, False, sync_every=2)
        train(model, optimizer, DATA[rank], 3)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(fewsync.SyncError) as raised:
            train(model, optimizer, DATA[rank], 1)
        return str(raised.value)

    (message,) = two_ranks(work, dying=[1])
    assert "another rank has died" in message
    assert "Timed out" not in message
