"""Muon, MuLoCo, FedMuon and FedAdamW, against loops that step with torch's own optimizers."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync import rules
from tests.support import assert_same_model, flat

WITH_PLAIN_LOOPS = ["local-muon", "fedmuon", "fedadamw"]
ROUNDS, STEPS, LR, LR_DECAY, WEIGHT_DECAY = 3, 3, 0.02, 0.9, 0.1
RANDOM = torch.Generator().manual_seed(0)
CLIENTS = [
    (torch.randint(7, (size, 4), generator=RANDOM), torch.randint(3, (size,), generator=RANDOM))
    for size in (9, 14)
]
SHARES = [9 / 23, 14 / 23]

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="This torch has no Muon.")


class Net(nn.Module):
    """It has an embedding, filters, a tall matrix, vectors and an output layer."""

    def __init__(self, flat_filters=False):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(7, 4)
        filters = torch.randn(3, 4, 2) / 3
        # torch's Muon takes only matrices, so its copy of the model stores the filters flattened.
        self.conv = nn.Conv1d(4, 3, 2)
        self.conv.weight = nn.Parameter(filters.flatten(1) if flat_filters else filters)
        self.tall, self.last = nn.Linear(9, 12), nn.Linear(12, 3)
        self.double()

    def forward(self, tokens):
        features = F.conv1d(self.words(tokens), self.conv.weight.view(3, 4, 2), self.conv.bias)
        return self.last(self.tall(features.tanh().flatten(1)).tanh())


def simulated(algorithm):
    job = {"rounds": ROUNDS, "local_steps": STEPS, "batch_size": None, "lr_decay": LR_DECAY}
    return fewsync.simulate(Net(), CLIENTS, algorithm, engine="loop", **job).model


@pytest.fixture
def full_precision(monkeypatch):
    """Stops torch's Muon from rounding to bfloat16."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def optimizers(model, lr, hidden=("conv.weight", "tall.weight"), scale=1, adamw=(), **muon):
    named = dict(model.named_parameters())
    matrices, decay = [named.pop(name) for name in hidden], WEIGHT_DECAY
    return (
        torch.optim.Muon(matrices, lr=lr, weight_decay=decay, **muon),
        torch.optim.AdamW(named.values(), lr * scale, weight_decay=decay / scale, **dict(adamw)),
    )


def train(model, data, steppers, lean=None):
    for _ in range(STEPS):
        model.zero_grad()
        F.cross_entropy(model(data[0]), data[1]).backward()
        for optimizer in steppers:
            optimizer.step()
        if lean is not None:
            nn.utils.vector_to_parameters(flat(model) + lean, model.parameters())
    return flat(model)


def mean(values):
    return sum(share * value for share, value in zip(SHARES, values, strict=True))


def plain_local_muon(**settings):
    model = Net(flat_filters=True)
    for number in range(ROUNDS):
        copies = [copy.deepcopy(model) for _ in CLIENTS]
        lr = LR * LR_DECAY**number
        ends = map(train, copies, CLIENTS, [optimizers(each, lr, **settings) for each in copies])
        nn.utils.vector_to_parameters(mean(ends), model.parameters())
    return flat(model)


@needs_muon
def test_local_muon_is_torchs_muon_and_adamw_up_to_bfloat16():
    found = flat(simulated(fewsync.LocalMuon(lr=LR, weight_decay=WEIGHT_DECAY)))
    expected = plain_local_muon()
    assert (found - expected).norm() < 0.02 * (expected - flat(Net())).norm()


@needs_muon
@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        ({}, {}),
        ({"adjust_lr_fn": "match_rms_adamw"}, {"adjust_lr_fn": "match_rms_adamw"}),
        ({"momentum": 0.5, "adamw_scale": 0.1}, {"momentum": 0.5, "scale": 0.1}),
        ({"output": "tall.*"}, {"hidden": ["conv.weight", "last.weight"]}),
    ],
)
def test_local_muon_is_torchs_muon_and_adamw_exactly(ours, torchs, full_precision):
    found = simulated(fewsync.LocalMuon(lr=LR, weight_decay=WEIGHT_DECAY, **ours))
    torch.testing.assert_close(flat(found), plain_local_muon(**torchs), rtol=0, atol=1e-9)


@needs_muon
def test_muloco_is_diloco_with_muon_on_the_workers(full_precision):
    @dataclass(frozen=True, kw_only=True)
    class MuLoCo(fewsync.DiLoCo):
        def worker_rule(self):
            return rules.Muon(nesterov=False, ns_steps=3)

    x = flat(Net()).requires_grad_()
    outer = torch.optim.SGD([x], lr=0.7, momentum=0.9, nesterov=True)
    models = [Net(flat_filters=True) for _ in CLIENTS]
    inner = [optimizers(model, LR, nesterov=False, ns_steps=3) for model in models]
    for number in range(ROUNDS):
        for model, steppers in zip(models, inner, strict=True):
            nn.utils.vector_to_parameters(x.detach().clone(), model.parameters())
            for optimizer in steppers:
                optimizer.param_groups[0]["lr"] = LR * LR_DECAY**number
        x.grad = x.detach() - mean(map(train, models, CLIENTS, inner))
        outer.step()
    found = simulated(MuLoCo(lr=LR, weight_decay=WEIGHT_DECAY))
    torch.testing.assert_close(flat(found), x.detach(), rtol=0, atol=1e-9)

    rule, server = MuLoCo().worker_rule(), rules.Nesterov()
    composed = fewsync.Composed(worker=rule, state="keep", lr=LR, server=server, server_lr=0.7)
    assert_same_model(simulated(composed), simulated(MuLoCo(lr=LR)))


def plain_leaning(make_optimizers, carried):
    """Each step adds half of the last round's mean step, and the state `carried` is averaged."""
    model, change, shared = Net(flat_filters=True), 0, {}
    for number in range(ROUNDS):
        lr, ends, states = LR * LR_DECAY**number, [], []
        for data in CLIENTS:
            local = copy.deepcopy(model)
            first, *_ = steppers = make_optimizers(local, lr)
            first.load_state_dict(first.state_dict() | {"state": copy.deepcopy(shared)})
            ends.append(train(local, data, steppers, lean=0.5 * lr * change / STEPS))
            states.append(first.state_dict()["state"])
        change = (mean(ends) - flat(model)) / lr
        nn.utils.vector_to_parameters(mean(ends), model.parameters())
        shared = {
            i: {key: mean(s[i][key].double() for s in states) * (key in carried) for key in state}
            for i, state in states[0].items()
        }
    return flat(model)


@needs_muon
def test_fedmuon(full_precision):
    def make(model, lr):
        matrices = [name for name, p in model.named_parameters() if p.dim() > 1]
        adamw = {"betas": (0.9, 0.95)}
        return optimizers(model, 0.5 * lr, matrices, adamw=adamw, momentum=0.98)

    found = flat(simulated(fewsync.FedMuon(lr=LR, weight_decay=WEIGHT_DECAY)))
    torch.testing.assert_close(found, plain_leaning(make, {"momentum_buffer"}), rtol=0, atol=1e-9)


def test_fedadamw():
    def make(model, lr):
        return [torch.optim.AdamW(model.parameters(), lr, weight_decay=WEIGHT_DECAY)]

    found = flat(simulated(fewsync.FedAdamW(lr=LR, weight_decay=WEIGHT_DECAY)))
    expected = plain_leaning(make, {"exp_avg_sq", "step"})
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def test_an_inner_optimizer_may_not_replace_muon():
    inner = torch.optim.AdamW((model := Net()).parameters())
    with pytest.raises(fewsync.InputError, match="LocalMuon is defined by its workers' step"):
        fewsync.LocalOptimizer(model, fewsync.LocalMuon(), sync_every=2, inner=inner)
