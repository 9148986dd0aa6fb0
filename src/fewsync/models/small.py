"""The models that are a plain sequence of layers."""

import math
from collections.abc import Sequence

from torch import nn

from fewsync.models.network import Network


def linear(input_shape: Sequence[int], outputs: int) -> nn.Module:
    return Network(nn.Flatten(), nn.Linear(math.prod(input_shape), outputs))


def mlp(input_shape: Sequence[int], outputs: int) -> nn.Module:
    return Network(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, outputs),
    )


def cnn(input_shape: Sequence[int], outputs: int) -> nn.Module:
    channels, *sides = input_shape
    # Each of the two stages trims 4 pixels from a side and then halves it.
    positions = math.prod(((side - 4) // 2 - 4) // 2 for side in sides)
    return Network(
        nn.Conv2d(channels, 64, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(64, 64, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * positions, 384),
        nn.ReLU(),
        nn.Linear(384, 192),
        nn.ReLU(),
        nn.Linear(192, outputs),
    )
