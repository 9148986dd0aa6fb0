"""State is always a flat dict of named tensors, so it can be summed, sent and saved as it is."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

State: TypeAlias = dict[str, Tensor]


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> State:
    """`state` with its names moved under `prefix`."""
    return {f"{prefix}/{name}": value for name, value in state.items()}


def under(prefix: str, state: Mapping[str, Tensor]) -> State:
    """The part of `state` that `prefixed` put under `prefix`."""
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in state.items() if name.startswith(start)}


def cloned(state: Mapping[str, Tensor]) -> State:
    return {name: value.clone() for name, value in state.items()}


def size_in_bytes(state: Mapping[str, Tensor]) -> int:
    return sum(value.nbytes for value in state.values())


def is_dense(value: object) -> bool:
    """False for a sparse tensor, and for whatever else a state dict may hold."""
    return isinstance(value, Tensor) and value.layout == torch.strided
