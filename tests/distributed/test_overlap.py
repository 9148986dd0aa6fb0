"""A sync that travels while training goes on."""

import copy
import time
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import vector_to_parameters

import fewsync
from fewsync import LocalOptimizer, rules
from fewsync.algorithms.catalogue import ALGORITHMS
from tests.distributed.loops import DATA, train, train_with_closure
from tests.distributed.test_faults import climb, reloaded
from tests.support import assert_same_model, flat, make_mlp

WINDOW, STEPS, LR, B1, B2 = 4, 14, 0.01, 0.9, 0.95


def gradient(y, rank):
    model = make_mlp()
    vector_to_parameters(y, model.parameters())
    loss = F.cross_entropy(model(DATA[rank][0]), DATA[rank][1])
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])


def by_hand(method, overlap):
    """Two workers with Adam. Averaged moments are replayed from the mean, gradient by gradient."""
    x = flat(make_mlp())
    y, u, v, error = torch.stack([x, x]), *torch.zeros(3, 2, len(x), dtype=x.dtype)
    origin, momentum, flight = y.clone(), torch.zeros_like(x), None

    def send():
        nonlocal error
        upload = y - origin
        if method == "sparseloco":
            error = 0.9 * error + upload
            smallest = error.abs().topk(-(-len(x) // 4)).values[:, -1:]
            upload = error * (error.abs() >= smallest)
            error = error - upload
        return {"upload": upload, "y": y, "u": u.mean(0), "v": v.mean(0), "gradients": []}

    def land():
        nonlocal x, y, u, v, momentum, origin
        change = flight["upload"].mean(0)
        if method == "diloco":
            momentum = 0.9 * momentum + change
            change = 0.7 * (change + 0.9 * momentum)
        x = x + change
        origin = x + 0.5 * error
        y = origin + (y - flight["y"])
        if method == "local-adam":
            u, v = flight["u"].expand(2, -1), flight["v"].expand(2, -1)
            for g in flight["gradients"]:
                u, v = B1 * u + (1 - B1) * g, B2 * v + (1 - B2) * g**2

    for step in range(1, STEPS + 1):
        g = torch.stack([gradient(y[rank], rank) for rank in range(2)])
        u, v = B1 * u + (1 - B1) * g, B2 * v + (1 - B2) * g**2
        y = y - LR * u / (1 - B1**step) / (v / (1 - B2**step)).sqrt()
        if flight:
            flight["gradients"].append(g)
            if len(flight["gradients"]) == overlap or step == STEPS:
                flight = land()
        if step % WINDOW == 0 or step == STEPS:
            flight = send()
            if overlap == 0 or step == STEPS:
                flight = land()
    return x


@pytest.mark.parametrize("wrapped", [False, True], ids=["rule", "inner"])
@pytest.mark.parametrize("overlap", [0, 1, 3, 4])
@pytest.mark.parametrize("method", ["local-adam", "diloco", "sparseloco"])
def test_it_equals_an_independent_loop_whatever_the_timing(method, overlap, wrapped, two_ranks):
    def work(rank, laggard):
        model, inner = make_mlp(), None
        settings = {"density": 0.25, "bits": None, "retain": 0.5, "error_decay": 0.9}
        settings = settings if method == "sparseloco" else {}
        if wrapped:
            inner = torch.optim.Adam(model.parameters(), LR, (B1, B2), eps=1e-30)
        elif method == "local-adam":
            settings |= {"lr": LR, "beta2": B2, "lam": 1e-30, "bias_correction": True}
        else:
            settings |= {"lr": LR, "beta2": B2, "eps": 1e-30}
        algorithm = fewsync.algorithm(method, **settings)
        optimizer = LocalOptimizer(
            model, algorithm, sync_every=WINDOW, overlap=overlap, inner=inner
        )
        for _ in range(STEPS):
            time.sleep(0.003 * (rank == laggard))
            train(model, optimizer, DATA[rank], 1)
        optimizer.finish()
        return flat(model)

    first, *others = two_ranks(lambda r: work(r, 0)) + two_ranks(lambda r: work(r, 1))
    assert all(first.equal(other) for other in others)
    torch.testing.assert_close(first, by_hand(method, overlap), rtol=0, atol=1e-9)


def test_staggered_fragments_equal_a_loop_over_their_slices(two_ranks):
    """The manual's way to do Streaming DiLoCo. The two fragments' syncs are in flight together."""
    lag = 3

    def work(rank):
        model = make_mlp()
        options = {"sync_every": WINDOW, "overlap": lag}
        parts = [LocalOptimizer(model[i], fewsync.FedAvg(lr=LR), **options) for i in (0, -1)]
        for step in range(1, STEPS + 1):
            model.zero_grad()
            F.cross_entropy(model(DATA[rank][0]), DATA[rank][1]).backward()
            for number, part in enumerate(parts):
                part.step()
                if step == 2 * number:
                    part.sync()
        for part in parts:
            part.finish()
        return flat(model)

    y, shifts = flat(make_mlp()).repeat(2, 1), {}
    cut = len(flat(make_mlp()[0]))
    for step in range(1, STEPS + 1):
        y -= LR * torch.stack([gradient(y[rank], rank) for rank in range(2)])
        for offset, own in (0, y[:, :cut]), (2, y[:, cut:]):
            own += shifts.pop((offset, step), 0)
            if step == offset:
                own[:] = own.mean(0)
            elif step % WINDOW == offset:
                shifts[offset, step + lag] = own.mean(0) - own
    for found in two_ranks(work):
        torch.testing.assert_close(found, y.mean(0), rtol=0, atol=1e-9)


REFUSED = {"scaffold", "feddyn", "fedcm", "fafed", "moon"} | {n for n in ALGORITHMS if "mini" in n}
REFUSED |= {"qfedavg", "fedmuon", "fedadamw"}


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_an_algorithm_that_needs_the_servers_answer_is_refused_by_name(name):
    with pytest.raises(fewsync.InputError, match=f"(?i){ALGORITHMS[name].__name__}"):
        LocalOptimizer(make_mlp(), fewsync.algorithm(name), sync_every=4, overlap=1)


@dataclass(frozen=True, kw_only=True)
class Anchored(fewsync.FedAvg):
    def begin(self, worker):
        worker.state = {"anchor": worker.x.clone()}


@pytest.mark.parametrize(
    ("algorithm", "options", "cause"),
    [
        (Anchored(), {}, "can_overlap"),
        (fewsync.Composed(worker=rules.AMSGrad(), state="average"), {}, "vmax"),
        (fewsync.FedAvg(), {"overlap": 5}, "at most sync_every"),
        (fewsync.FedAvg(), {"overlap": -1}, "at least 0"),
        (fewsync.FedAvg(), {"timeout": 0}, "above 0"),
        (fewsync.FedAvg(), {"sync_every": "often"}, "whole number"),
    ],
)
def test_what_cannot_be_made_right_is_refused(algorithm, options, cause):
    with pytest.raises(fewsync.InputError, match=cause):
        LocalOptimizer(make_mlp(), algorithm, **{"sync_every": 4, "overlap": 1} | options)


def test_an_inner_state_of_unknown_decay_is_not_averaged():
    model = make_mlp()
    inner = torch.optim.Adam(model.parameters(), amsgrad=True)
    optimizer = LocalOptimizer(model, fewsync.LocalAdam(), sync_every=2, overlap=1, inner=inner)
    with pytest.raises(fewsync.InputError, match="max_exp_avg_sq"):
        train(model, optimizer, DATA[0], 2)


# These differ from another algorithm only in a formula, and keep the same kinds of state.
ALIKE = {"fedadagrad", "fedyogi", "fedavgm", "fedavg", "fedprox", "fedadam", "local-sgdm"}


@pytest.mark.parametrize("name", [*sorted(set(ALGORITHMS) - REFUSED - ALIKE), "inner", "bf16"])
def test_resuming_with_a_sync_in_flight_equals_an_unbroken_run(name, two_ranks):
    dtype = torch.bfloat16 if name == "bf16" else torch.float64

    def build(seed):
        model = make_mlp(nn.BatchNorm1d(70), width=70, seed=seed).to(dtype)
        inner = None if name in ALGORITHMS else torch.optim.AdamW(model.parameters())
        algorithm = fewsync.algorithm("local-adamom" if inner else name)
        options = {"inner": inner, "compression": "int8", "overlap": 2}
        return model, LocalOptimizer(model, algorithm, sync_every=3, **options)

    def work(rank):
        data = DATA[rank][0].to(dtype), DATA[rank][1]
        whole, run = build(0), build(0)
        train_with_closure(*whole, data, 11)
        for steps in (3, 4, 2, 2):  # as it is sent, in mid-flight, and so on
            train_with_closure(*run, data, steps)
            saved, run = reloaded([part.state_dict() for part in run]), build(5)
            for part, state in zip(run, saved, strict=True):
                part.load_state_dict(state)
        for _, optimizer in (whole, run):
            optimizer.finish()
        assert_same_model(run[0], whole[0], tolerance=0)
        assert run[1].stats.bytes_sent == whole[1].stats.bytes_sent
        assert run[1].steps == 11
        return run[0]

    assert_same_model(*two_ranks(work), tolerance=0)


@pytest.mark.parametrize("overlap", [1, 4])
@pytest.mark.parametrize(("batches", "travel"), [((9, 9), 13.5), ((4, 10), 18), ((0, 5), 10)])
def test_no_step_is_lost_or_counted_twice(batches, travel, overlap, two_ranks):
    def work(rank):
        model = make_mlp()
        optimizer = LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every=4, overlap=overlap)
        climb(model, optimizer, rank + 1, batches[rank])
        optimizer.finish()
        return flat(model)

    for found in two_ranks(work):
        torch.testing.assert_close(found, flat(make_mlp()) - travel)


def test_batchnorm_counts_every_batch_and_keeps_a_positive_variance(two_ranks):
    def work(rank):
        norm = nn.BatchNorm1d(DATA[0][0].shape[1], momentum=0.9).double()
        model = nn.Sequential(norm, make_mlp())
        optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=3, overlap=2)
        for step in range(10):
            scale = 100 if (rank, step) == (1, 2) else 1
            train(model, optimizer, (scale * DATA[rank][0], DATA[rank][1]), 1)
            assert (model[0].running_var > 0).all()
        optimizer.finish()
        return model[0].num_batches_tracked.item()

    assert two_ranks(work) == [10, 10]


@pytest.mark.parametrize("overlap", [1, 2])
@pytest.mark.parametrize("spoilt", [(1,), (0, 1)])
def test_ranks_that_turn_nan_are_left_out_and_recover(spoilt, overlap, two_ranks):
    def work(rank):
        model = make_mlp()
        optimizer = LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every=2, overlap=overlap)
        climb(model, optimizer, torch.nan if rank in spoilt else 1, 2)
        climb(model, optimizer, rank + 1, 4)
        optimizer.finish()
        return flat(model)

    for found in two_ranks(work):
        torch.testing.assert_close(found, flat(make_mlp()) - (6 if 0 in spoilt else 8))


def test_divergence_ends_with_the_last_finite_model():
    model = make_mlp().float()
    before = copy.deepcopy(model)
    optimizer = LocalOptimizer(model, fewsync.FedAvg(server_lr=1e38), sync_every=2, overlap=2)
    with pytest.raises(fewsync.SyncError, match="5 rounds in a row"):
        climb(model, optimizer, 100, 40)
    assert_same_model(model, before, tolerance=0)
