"""What makes two runs the same run: compared between ranks, and on resuming."""

from collections.abc import Iterable

import torch
from torch import nn

from fewsync.core.storage import checksum
from fewsync.simulation.examples import Examples, TensorExamples


def frozen_weights_of(model: nn.Module) -> int:
    return checksum(p for p in model.parameters() if not p.requires_grad)


def fingerprint(data: Iterable[Examples]) -> int:
    """Tensors count by their contents. Of a `Dataset`, only the length is known."""
    total = 0
    for examples in data:
        contents = examples.whole.leaves if isinstance(examples, TensorExamples) else []
        total = checksum([torch.tensor([examples.size]), *contents], total)
    return total
