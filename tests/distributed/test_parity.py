"""Real ranks against the simulator, and against torch's own tools."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fewsync
from fewsync import LocalOptimizer, rules
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.algorithms.interface import adds_to_loss
from tests.distributed.loops import DATA, train, train_with_closure
from tests.support import assert_same_model, make_clients, make_mlp

ROUNDS, STEPS = 7, 3
NEED_NO_FORWARD = [cls for cls in dict.fromkeys(ALGORITHMS.values()) if not adds_to_loss(cls())]


def make_model():
    return make_mlp(nn.BatchNorm1d(70), nn.Linear(70, 70), width=70)


def simulated(model, algorithm, clients=DATA[:2], **options):
    full = {"rounds": ROUNDS, "local_steps": STEPS, "batch_size": None, "weighting": "uniform"}
    return fewsync.simulate(model, clients, algorithm, **full | options)


@dataclass(frozen=True, kw_only=True)
class SoftSign(rules.Rule):
    def init(self, x):
        return {"m": torch.zeros_like(x)}

    def update(self, g, state):
        state["m"] = 0.5 * state["m"] + g
        return state["m"] / (state["m"].abs() + 0.1)


@pytest.mark.parametrize(
    "algorithm",
    [
        *(cls(clip_norm=0.5, weight_decay=0.01) for cls in NEED_NO_FORWARD),
        fewsync.LocalAdam(clip_value=0.01, bias_correction=True, weight_decay=0.01),
        fewsync.Composed(worker=SoftSign(), server=SoftSign(), state="keep", server_lr=0.01),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_two_ranks_equal_two_simulated_clients(algorithm, two_ranks):
    def work(rank):
        model = make_model()
        facts = {"full_loss": lambda: F.cross_entropy(model(DATA[rank][0]), DATA[rank][1])}
        options = {"sync_every": STEPS, "bucket_bytes": 30_000, "facts": facts}
        optimizer = LocalOptimizer(model, algorithm, **options)
        while optimizer.stats.syncs < ROUNDS:
            train_with_closure(model, optimizer, DATA[rank], 1)
        optimizer.finish()
        return model, optimizer.stats

    expected = simulated(make_model(), algorithm)
    for model, stats in two_ranks(work):
        assert_same_model(model, expected.model)
        assert stats.syncs == ROUNDS
        assert stats.bytes_sent == sum(record["bytes_up"] for record in expected.history) / 2
        assert stats.seconds_waiting > 0


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("compression", ["bf16", "int8"])
def test_compression_equals_the_simulators(compression, size, two_ranks, four_ranks):
    # In float32, four ranks sum bf16 by shards, and not by gathering it all.
    dtype, tolerance = (torch.float64, 1e-9) if size == 2 else (torch.float32, 2e-4)
    clients, algorithm = make_clients([6, 7, 8, 9], dtype=dtype), fewsync.LocalAdam(lam=1e-3)

    def work(rank):
        model = make_mlp(width=200).to(dtype)
        options = {"sync_every": STEPS, "compression": compression, "bucket_bytes": 1500}
        optimizer = LocalOptimizer(model, algorithm, **options)
        return train(model, optimizer, clients[rank], ROUNDS * STEPS), optimizer.stats.bytes_sent

    model = make_mlp(width=200).to(dtype)
    expected = simulated(model, algorithm, clients[:size], compression=compression)
    for found, sent in (two_ranks if size == 2 else four_ranks)(work):
        assert_same_model(found, expected.model, tolerance)
        assert sent == sum(record["bytes_up"] for record in expected.history) / size


ADAM = {"lr": 0.01, "eps": 1e-4}


@pytest.mark.parametrize(
    ("outer", "make_inner", "options", "equivalent"),
    [
        (
            fewsync.DiLoCo(clip_norm=0.5),
            lambda p: torch.optim.AdamW(p, weight_decay=0.1, **ADAM),
            {},
            fewsync.DiLoCo(clip_norm=0.5, weight_decay=0.1, **ADAM),
        ),
        (
            fewsync.FedAdamom(),
            lambda p: torch.optim.Adam(p, **ADAM),
            {"inner_state": "average"},
            fewsync.Composed(
                worker=rules.Adam(bias_correction=True, eps=1e-4),
                server=rules.Adamom(),
                state="average",
                lr=0.01,
            ),
        ),
        (
            fewsync.LocalSGDM(),
            lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9),
            {},
            fewsync.Composed(worker=rules.HeavyBall(), state="average", lr=0.05),
        ),
        (
            fewsync.FedAdam(),
            lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9),
            {},
            fewsync.Composed(
                worker=rules.HeavyBall(),
                server=rules.Adam(beta2=0.99, eps=1e-3),
                state="keep",
                lr=0.05,
                server_lr=0.01,
            ),
        ),
    ],
    ids=["DiLoCo", "averaged by request", "averaged by default", "kept by default"],
)
def test_an_inner_optimizer_equals_its_rule(outer, make_inner, options, equivalent, two_ranks):
    def work(rank):
        model = make_model()
        inner = make_inner(model.parameters())
        optimizer = LocalOptimizer(model, outer, sync_every=STEPS, inner=inner, **options)
        return train(model, optimizer, DATA[rank], ROUNDS * STEPS)

    expected = simulated(make_model(), equivalent).model
    for model in two_ranks(work):
        assert_same_model(model, expected)


def test_des_loc_averages_an_inner_adams_moments_each_at_its_period(two_ranks):
    def work(rank):
        model = make_mlp()
        inner = torch.optim.Adam(model.parameters())
        optimizer = LocalOptimizer(
            model, fewsync.DESLOC(u_every=2, v_every=3), sync_every=1, inner=inner
        )
        states = []
        for _ in range(3):
            train(model, optimizer, DATA[rank], 1)
            states.append(
                [inner.state[model[0].weight][k].clone() for k in ("exp_avg", "exp_avg_sq")]
            )
        return states

    shared = [list(map(torch.equal, *pair)) for pair in zip(*two_ranks(work), strict=True)]
    assert shared == [[False, False], [True, False], [False, True]]


@pytest.mark.parametrize("wrapped", [False, True], ids=["own groups", "inner groups"])
def test_syncing_every_step_equals_distributed_data_parallel(wrapped, two_ranks):
    def groups(model):
        first = {"params": model[0].parameters(), "lr": 0.3, "weight_decay": 0.1}
        return [first, {"params": model[2].parameters(), "lr": 0.05}]

    def work(rank):
        ours, theirs = make_mlp(), make_mlp()
        options = (
            {"inner": torch.optim.SGD(groups(ours))} if wrapped else {"param_groups": groups(ours)}
        )
        train(ours, LocalOptimizer(ours, fewsync.FedAvg(), sync_every=1, **options), DATA[rank], 8)
        train(DistributedDataParallel(theirs), torch.optim.SGD(groups(theirs)), DATA[rank], 8)
        return ours, theirs

    for ours, theirs in two_ranks(work):
        assert_same_model(ours, theirs)
