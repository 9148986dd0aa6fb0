"""An algorithm's hooks and the server's step act as in the simulator, with `inner` or without."""

from dataclasses import replace

import pytest
import torch

import fewsync
from fewsync import LocalOptimizer, rules
from tests.distributed.loops import DATA, train, train_with_closure, training_in
from tests.support import assert_same_model, flat, make_clients, make_mlp

FULL_BATCHES = {"local_steps": 2, "batch_size": None, "weighting": "uniform"}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


class ClipsItsUpdate(fewsync.FedAvg):
    def finish(self, worker):
        return {"delta": super().finish(worker)["delta"].clamp(-0.01, 0.01)}


class StepsBySign(fewsync.FedAvg):
    def prepare(self, g, at, round):
        return super().prepare(g, at, round).sign()


class ClipsItsOwnWay(fewsync.FedAvg):
    def clip(self, g, round):
        return g.clamp(max=0.01)


class StartsAhead(fewsync.FedAvgM):
    def broadcast(self, state, round):
        return {"ahead": 0.1 * sum(state.values())}

    def begin(self, worker):
        worker.y = worker.y + worker.received["ahead"]


class Remembers(fewsync.FedAvg):
    def init_memory(self, x):
        return {"owed": torch.zeros_like(x)}

    def finish(self, worker):
        wanted = worker.y - worker.x + worker.memory["owed"]
        worker.memory = {"owed": wanted / 2}
        return {"delta": wanted / 2, "size": wanted.norm(dim=-1, keepdim=True)}

    def apply(self, x, state, mean, round):
        x.add_(mean["delta"] / (1 + mean["size"]))


@pytest.mark.parametrize("wrapped", [False, True], ids=["rule", "inner"])
@pytest.mark.parametrize(
    "cls", [ClipsItsUpdate, StepsBySign, ClipsItsOwnWay, StartsAhead, Remembers]
)
def test_overridden_hooks_act(cls, wrapped, two_ranks):
    def work(rank):
        model = make_mlp()
        optimizer = LocalOptimizer(
            model, cls(), sync_every=2, inner=sgd(model) if wrapped else None
        )
        train_with_closure(model, optimizer, DATA[rank], 6)
        optimizer.finish()
        return model

    expected, unchanged = (
        fewsync.simulate(make_mlp(), DATA[:2], kind(), rounds=3, **FULL_BATCHES).model
        for kind in (cls, cls.__base__)
    )
    assert (flat(expected) - flat(unchanged)).abs().max() > 1e-3
    for model in two_ranks(work):
        assert_same_model(model, expected)


class OwnStep(fewsync.FedAvg):
    def step(self, worker, gradient):
        worker.y.sub_(gradient(worker.y).sign())


class OwnRule(fewsync.FedAvg):
    def worker_rule(self):
        return rules.SGDM()


class ReadsItsMoment(fewsync.LocalAdam):
    def finish(self, worker):
        return {"delta": worker.state["u"]}


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (OwnStep(), "OwnStep overrides step"),
        (OwnRule(), "OwnRule overrides worker_rule"),
        (ReadsItsMoment(), r"worker.state\['u'\]"),
        (fewsync.Composed(state="reset"), "not reset"),
        (fewsync.FedAdamom(lr=0.1), "lr would be ignored"),
        (replace(fewsync.FedAdamom(lr=0.1), beta2=0.5), "lr .* ignored.*dataclasses.replace"),
    ],
)
def test_what_an_inner_optimizer_would_pass_over_is_refused(algorithm, message):
    model = make_mlp()
    with pytest.raises(fewsync.InputError, match=message):
        train(model, LocalOptimizer(model, algorithm, sync_every=1, inner=sgd(model)), DATA[0], 1)


@pytest.mark.parametrize("wrapped", [False, True], ids=["rule", "inner"])
def test_a_server_step_that_overflows_is_not_taken(wrapped):
    model, (data,) = make_mlp().float(), make_clients([6], dtype=torch.float32)
    inner = sgd(model) if wrapped else None
    optimizer = LocalOptimizer(model, fewsync.FedAvg(server_lr=1e38), sync_every=2, inner=inner)
    assert_same_model(train(model, optimizer, data, 8), make_mlp().float(), tolerance=0)
    with pytest.raises(fewsync.SyncError, match="server_lr"):
        train(model, optimizer, data, 2)
    assert_same_model(model, make_mlp().float(), tolerance=0)


@pytest.mark.parametrize("algorithm", [fewsync.DiLoCo(), fewsync.SCAFFOLD()], ids=repr)
def test_a_round_that_does_not_count_leaves_no_trace(algorithm):
    def trained(*batches):
        model = make_mlp(width=70)
        optimizer = LocalOptimizer(model, algorithm, sync_every=2, compression="int8")
        for data in batches:
            train(model, optimizer, data, 2)
        return flat(model)

    spoilt = DATA[0][0] * torch.nan, DATA[0][1]
    assert trained(DATA[0], spoilt, DATA[1]).equal(trained(DATA[0], DATA[1]))


def test_a_rank_that_does_not_count_sends_none_of_its_rounding_errors(two_ranks):
    def work(rank):
        model = make_mlp(width=70)
        optimizer = LocalOptimizer(model, fewsync.FedAvg(), sync_every=1, compression="int8")
        before = flat(train(model, optimizer, DATA[rank], 1))
        if rank == 0:  # a step of nothing, from a rank with no errors of its own
            saved = optimizer.state_dict()
            training_in(saved)["tensors"]["residuals/upload/delta"].zero_()
            optimizer.zero_grad()
            optimizer.step()
        optimizer.finish()
        return flat(model).equal(before)

    assert two_ranks(work) == [True, True]


class OwnGradients(torch.optim.SGD):
    """Like Opacus's optimizer: it steps on gradients of its own making, and must be cleared."""

    used = False

    def zero_grad(self, set_to_none=False):
        self.used = False
        super().zero_grad(set_to_none)

    def step(self):
        assert not self.used
        self.used = True
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = parameter.grad.clamp(-0.01, 0.01)
        super().step()


def test_an_inner_optimizer_that_makes_its_own_gradients():
    def wrapped(model, algorithm):
        inner = OwnGradients(model.parameters(), lr=0.1)
        return model, LocalOptimizer(model, algorithm, sync_every=2, inner=inner)

    theirs = make_mlp()
    train(theirs, OwnGradients(theirs.parameters(), lr=0.1), DATA[0], 5)
    assert_same_model(train(*wrapped(make_mlp(), fewsync.FedAvg()), DATA[0], 5), theirs)
    with pytest.raises(fewsync.InputError, match="Leave the clipping to the inner optimizer"):
        train(*wrapped(make_mlp(), fewsync.FedAvg(clip_norm=1.0)), DATA[0], 1)
