"""State is always a flat dict of named tensors, so it can be summed, sent and saved as it is."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

State: TypeAlias = dict[str, Tensor]


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> State:
    """Returns `state` with each name changed to ``prefix/name``."""
    return {f"{prefix}/{name}": value for name, value in state.items()}


def under(prefix: str, state: Mapping[str, Tensor]) -> State:
    """Returns the entries of `state` that are named ``prefix/name``, without the prefix."""
    start = f"{prefix}/"
    # Only these entries are read, since a server's state may copy each entry that is read.
    return {name[len(start) :]: state[name] for name in state if name.startswith(start)}


def cloned(state: Mapping[str, Tensor]) -> State:
    return {name: value.clone() for name, value in state.items()}


def size_in_bytes(state: Mapping[str, Tensor]) -> int:
    return sum(value.nbytes for value in state.values())


def is_dense(value: object) -> bool:
    """Returns whether `value` is a dense tensor. A state dict may also hold other things."""
    return isinstance(value, Tensor) and value.layout == torch.strided
