"""Small problems, and a federated loop that shares no code with the package."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync

ENGINES = ["loop", "tuned", "batched", "compiled"]
VECTORS = json.loads((Path(__file__).parent / "vectors.json").read_text())


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def vectors_problem():
    model = nn.Linear(3, 1).double()
    nn.utils.vector_to_parameters(double(VECTORS["start"]), model.parameters())
    clients = [(double(c["x"]), double(c["y"])[:, None]) for c in VECTORS["clients"]]
    return model, clients


def trajectory(model, clients, algorithm, **options):
    """The flat model after each round."""
    seen = []
    callbacks = [lambda record, trained: seen.append(flat(trained))]
    fewsync.simulate(model, clients, algorithm, callbacks=callbacks, **options)
    return torch.stack(seen)


def make_clients(sizes, shape=(4,), classes=3, dtype=torch.float64, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(size, *shape, generator=random, dtype=dtype),
            torch.randint(classes, (size,), generator=random),
        )
        for size in sizes
    ]


def make_mlp(*middle, width=8, seed=0):
    torch.manual_seed(seed)
    for layer in middle:
        getattr(layer, "reset_parameters", lambda: None)()
    return nn.Sequential(nn.Linear(4, width), *middle, nn.Tanh(), nn.Linear(width, 3)).double()


class Tables(nn.Module):
    """Its first batch fills two buffers, which then stay as they are."""

    def __init__(self, start):
        super().__init__()
        self.register_buffer("order", start)
        self.register_buffer("scale", start)

    def forward(self, x):
        if self.order is None or not self.order.numel():
            self.order = torch.arange(x.shape[1])
            self.scale = self.order / 2
        return x[:, self.order] * self.scale


def plain_fedavg(model, clients, rounds, steps, loss=F.cross_entropy, **sgd):
    """Full-batch FedAvg, weighted by examples, with `torch.optim.SGD` and state dicts."""
    model = copy.deepcopy(model)
    sizes = [len(targets) for _, targets in clients]
    for _ in range(rounds):
        states = []
        for inputs, targets in clients:
            local = copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), **sgd)
            for _ in range(steps):
                optimizer.zero_grad()
                loss(local(inputs), targets).backward()
                optimizer.step()
            states.append(local.state_dict())
        model.load_state_dict(
            {
                name: sum(s[name] * n for s, n in zip(states, sizes, strict=True)) / sum(sizes)
                for name in states[0]
            }
        )
    return model


def assert_same_model(found, expected, tolerance=1e-9):
    torch.testing.assert_close(
        found.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance
    )


def assert_same_history(found, expected):
    for one, other in zip(without_seconds(found), without_seconds(expected), strict=True):
        assert one.keys() == other.keys()
        for name, value in one.items():
            assert value == pytest.approx(other[name], nan_ok=True), name


def without_seconds(history):
    return [{name: v for name, v in record.items() if name != "seconds"} for record in history]
