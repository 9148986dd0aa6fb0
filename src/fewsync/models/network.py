"""What lets the built-in models take inputs that are kept in small integer types."""

import torch
from torch import Tensor, fx, nn


class Network(nn.Sequential):
    """Layers in sequence. Inputs of type uint8 are pixels, and are first mapped onto [−1, 1]."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_floats(input))  # type: ignore[no-any-return, no-untyped-call]


# Wrapped, because tracing cannot follow a branch on its input.
@fx.wrap
def _floats(inputs: Tensor) -> Tensor:
    return inputs / 127.5 - 1 if inputs.dtype == torch.uint8 else inputs
