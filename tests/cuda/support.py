"""A small simulation, which the tests of this folder run on a GPU and on the CPU."""

import pytest
import torch
from torch import nn

import fewsync
from tests.support import make_clients, make_mlp

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
gpu_engines = pytest.mark.parametrize("engine", ["loop", "batched"])
SIZES = [9, 3, 8, 8, 14]


def run(name="fedadamom", model=None, shape=(4,), sizes=SIZES, **options):
    model = make_mlp(nn.Linear(100, 100), width=100) if model is None else model
    test, *clients = make_clients(sizes, shape, dtype=next(model.parameters()).dtype)
    defaults = {"rounds": 4, "batch_size": 4, "test": test}
    result = fewsync.simulate(model, clients, fewsync.algorithm(name), **defaults | options)
    assert result.engine == options.get("engine", result.engine)
    return result


def make_cnn():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(72, 3),
    ).double()


def make_transformer(length):
    """Returns a small Transformer whose examples have the shape ``(length, 4)``."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    return nn.Sequential(nn.Linear(4, 16), layer, nn.Flatten(), nn.Linear(16 * length, 3)).double()
