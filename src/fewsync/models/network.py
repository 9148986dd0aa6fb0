"""A sequential container that also takes uint8 images, and the small models that it holds."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn


class Network(nn.Sequential):
    """Runs layers in sequence. It treats uint8 inputs as pixels, and maps them onto [−1, 1]."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_floats(input))  # type: ignore[no-any-return, no-untyped-call]


# `fx.wrap` keeps this call whole, because tracing cannot follow a branch on the input.
@fx.wrap
def _floats(inputs: Tensor) -> Tensor:
    return inputs / 127.5 - 1 if inputs.dtype == torch.uint8 else inputs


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
