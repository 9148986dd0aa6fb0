"""A sequential container that lets the built-in models take images stored as uint8."""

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
