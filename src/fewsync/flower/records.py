"""Converts tensors to and from Flower's records, whose NumPy arrays cannot hold bfloat16."""

from collections.abc import Collection, Mapping
from io import BytesIO

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.core.state import State

# With its own serialisation type, Flower refuses to decode these bits instead of misreading them.
_BFLOAT16_BITS = "fewsync.bfloat16"


class RecordError(InputError):
    """A record does not hold what it should."""


def to_record(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    """Puts tensors into an `ArrayRecord`, like ``ArrayRecord(state_dict)`` but with bfloat16 too.

    Flower's own conversions reject bfloat16. This function stores it in two bytes a value, which
    only `from_record` can read. If your clients read with Flower's `to_torch_state_dict`, give the
    server its initial arrays as float32.

    Args:
        tensors: This is a state dict, or any mapping from names to tensors.

    Returns:
        A record with the same names, in the same order.

    Examples:
        >>> import torch
        >>> from fewsync.flower import to_record
        >>> arrays = to_record(torch.nn.Linear(4, 2).bfloat16().state_dict())
        >>> list(arrays), arrays["weight"].dtype
        (['weight', 'bias'], 'bfloat16')
    """
    return ArrayRecord({name: to_array(tensor) for name, tensor in tensors.items()})


def from_record(record: Mapping[str, Array]) -> State:
    """Reads an `ArrayRecord`, like ``record.to_torch_state_dict()`` but with bfloat16 too.

    Args:
        record: The record may come from Flower or from `to_record`.

    Returns:
        The record's tensors by name, on the CPU.

    Raises:
        InputError: If an array cannot be read.

    Examples:
        >>> import torch
        >>> from fewsync.flower import from_record, to_record
        >>> from_record(to_record({"w": torch.ones(2, dtype=torch.bfloat16)}))
        {'w': tensor([1., 1.], dtype=torch.bfloat16)}
    """
    return {name: _to_tensor(name, array) for name, array in record.items()}


def to_array(tensor: Tensor) -> Array:
    if tensor.dtype != torch.bfloat16:
        return Array(tensor)
    bits = Array(tensor.detach().view(torch.int16))
    return Array("bfloat16", bits.shape, _BFLOAT16_BITS, bits.data)


def check_names(found: Collection[str], expected: Collection[str]) -> None:
    if missing := set(expected) - set(found):
        raise RecordError(f"{min(missing)} is missing")
    if unknown := set(found) - set(expected):
        raise RecordError(f"{min(unknown)} is not expected")


def check_shapes(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for name, tensor in found.items():
        if tensor.shape != (shape := expected[name].shape):
            raise RecordError(f"{name} has shape {list(tensor.shape)}, not {list(shape)}")


def _to_tensor(name: str, array: Array) -> Tensor:
    try:
        if array.stype != _BFLOAT16_BITS:
            return torch.from_numpy(array.numpy())
        bits = np.load(BytesIO(array.data), allow_pickle=False)
        return torch.from_numpy(bits).view(torch.bfloat16)
    except Exception as error:  # NumPy has many ways to fail on damaged bytes.
        raise RecordError(f"{name} cannot be read: {error}") from error
