"""Random models of awkward parts: every engine, and `LocalOptimizer`, against a plain loop."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fewsync
from tests.awkward import PARTS, WIDTH, Layer
from tests.support import ENGINES, make_clients

ORDINARY = {
    "linear": Layer,
    "gelu": nn.GELU,
    "norm": lambda: nn.LayerNorm(WIDTH, dtype=torch.float64),
    "frozen": lambda: Layer().requires_grad_(False),
}
EVERY = PARTS | ORDINARY
LOSSES = {
    "plain": lambda output, target, model: F.cross_entropy(output, target),
    "weighted": lambda output, target, model: F.cross_entropy(
        output, target, torch.linspace(1, 3, WIDTH).double(), label_smoothing=0.1
    ),
    "penalised": lambda output, target, model: (
        F.cross_entropy(output, target) + 0.01 * model[0].weight.abs().sum()
    ),
}


def build(names):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates weight_norm and TorchScript.
        parts = [EVERY[name]() for name in names]
    return nn.Sequential(nn.Linear(4, WIDTH).double(), *parts, nn.Tanh(), Layer())


def epoch(model, optimizer, loader, loss):
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss(model(inputs), targets, model).backward()
        optimizer.step()
    return model.state_dict()


def plain_fedavg(names, loaders, loss, rounds):
    state, sizes = None, [len(loader.dataset) for loader in loaders]
    for _ in range(rounds):
        ends = []
        for loader in loaders:
            model = build(names)
            for name, tensor in model.state_dict(keep_vars=True).items() if state else ():
                if tensor.shape == state[name].shape:
                    tensor.data.copy_(state[name])
                else:
                    tensor.data = state[name].clone()
            ends.append(epoch(model, torch.optim.SGD(model.parameters(), lr=0.1), loader, loss))
        state = {}
        for name, first in ends[0].items():
            mean = sum(e[name].double() * n for e, n in zip(ends, sizes, strict=True)) / sum(sizes)
            state[name] = mean if first.is_floating_point() else mean.round().long()
    return state


def check(names, sizes, loss, engines):
    # No batch is of one example, which BatchNorm refuses.
    loaders = [DataLoader(TensorDataset(*pair), batch_size=4) for pair in make_clients(sizes)]
    expected, model = plain_fedavg(names, loaders, loss, rounds=2), build(names)
    ran = set()
    for engine in engines:
        try:
            result = fewsync.simulate(
                model, loaders, fewsync.FedAvg(), rounds=2, loss=loss, engine=engine
            )
        except fewsync.InputError as refusal:
            assert (engine, "branch on data" in str(refusal)) == ("batched", True), refusal  # noqa: PT017
            continue
        ran.add(result.engine)
        torch.testing.assert_close(dict(result.model.state_dict()), expected, rtol=1e-8, atol=1e-8)
    torch.testing.assert_close(model.state_dict(), build(names).state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())

    if "Reassigned" in names:  # `LocalOptimizer` refuses a parameter that is replaced.
        return ran
    ours, theirs = build(names), build(names)
    found = epoch(
        ours, fewsync.LocalOptimizer(ours, fewsync.FedAvg(), sync_every=2), loaders[0], loss
    )
    plain = epoch(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1), loaders[0], loss)
    torch.testing.assert_close(found, plain, rtol=1e-8, atol=1e-8)
    return ran


STACKED = {"Unused", "ChannelsLast", "tied", "Padded", "Reversed", "BySize", "Checkpointed"}
STACKED |= {"hooked", "closed_over", *ORDINARY}
COMPILED = STACKED | {"Viewed", "InPlace", "spectral_norm"}


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.falls_back
def test_each_part(name):
    ran = check([name], [6, 11], LOSSES["plain"], ENGINES)
    assert ("batched" in ran, "compiled" in ran) == (name in STACKED, name in COMPILED)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    names=st.lists(st.sampled_from(sorted(EVERY)), min_size=1, max_size=3),
    sizes=st.lists(st.sampled_from([2, 3, 4, 7, 10, 12]), min_size=1, max_size=3),
    loss=st.sampled_from(sorted(LOSSES)),
)
@pytest.mark.falls_back
def test_random_models(names, sizes, loss):
    ran = check(names, sizes, LOSSES[loss], [*ENGINES, "auto"])
    assert {"batched", "compiled"} <= ran or not STACKED.issuperset(names)
