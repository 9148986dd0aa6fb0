"""Takes each client's rows from a data set, and keeps the data set's form."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from fewsync.core.errors import InputError


def split(data: Any, parts: Iterable[Tensor | ArrayLike]) -> list[Any]:
    """Splits a data set into a list of clients, which you can pass to `fewsync.simulate`.

    Each client has the same form as `data`. Tensors and arrays are copied, including those of a
    `TensorDataset`. Any other torch `Dataset` gives a `Subset`, which loads nothing until it is
    used.

    Args:
        data: This may be an `(inputs, targets)` pair or a dict of columns, nested in any way. It
            may also be a list of examples, or a map-style `Dataset` from torch or Hugging Face.
        parts: Each part holds one client's indices, as `iid` and the other partitions return them.

    Examples:
        >>> import torch, fewsync
        >>> fewsync.data.split((torch.arange(3.0), torch.tensor([7, 8, 9])), [[0, 2], [1]])
        [(tensor([0., 2.]), tensor([7, 9])), (tensor([1.]), tensor([8]))]
    """
    is_pair = isinstance(data, list) and len(data) == 2
    if is_pair and not all(isinstance(example, tuple | Mapping) for example in data):
        data = tuple(data)
    size = _size(data)
    clients = []
    for client, part in enumerate(parts):
        index = torch.as_tensor(part, device="cpu")
        if index.numel() and (index.is_floating_point() or index.dtype == torch.bool):
            raise InputError(f"Client {client} needs integer indices, not {index.dtype}.")
        index = index.long()
        if ((index < 0) | (index >= size)).any():
            raise InputError(f"Client {client} has indices outside the {size:,} examples.")
        clients.append(_take(data, index))
    return clients


def _size(data: Any) -> int:
    lengths = list(_lengths(data, "data"))
    if not lengths:
        raise InputError("The data has no columns to split.")
    first, size = lengths[0]
    for name, length in lengths:
        if length != size:
            raise InputError(f"There are {size:,} {first} but {length:,} {name}.")
    return size


def _lengths(data: Any, name: str) -> Iterator[tuple[str, int]]:
    """Yields each column's name, as error messages show it, and its length."""
    if isinstance(data, Mapping):
        for key, column in data.items():
            yield from _lengths(column, f"rows of {key!r}")
    elif isinstance(data, tuple):
        is_pair = name == "data" and len(data) == 2
        for at, column in enumerate(data):
            yield from _lengths(column, ("inputs", "targets")[at] if is_pair else f"rows at [{at}]")
    elif (
        hasattr(data, "__len__")
        and hasattr(data, "__getitem__")
        and not isinstance(data, str | IterableDataset)
        and getattr(data, "ndim", None) != 0
    ):
        yield name, len(data)
    else:
        raise InputError(
            f"Cannot take rows by index from the {name}, of type {type(data).__name__}. "
            "Give tensors, arrays, lists or a map-style Dataset."
        )


def _take(data: Any, index: Tensor) -> Any:
    if isinstance(data, Mapping):
        return {key: _take(column, index) for key, column in data.items()}
    if isinstance(data, tuple):
        return tuple(_take(column, index) for column in data)
    if isinstance(data, Tensor):
        return data[index]
    if isinstance(data, np.ndarray):
        return data[index.numpy()]
    if isinstance(data, list):
        return [data[row] for row in index.tolist()]
    if type(data) is TensorDataset:  # A subclass may transform its examples.
        return TensorDataset(*_take(tuple(data.tensors), index))
    # Match the type by name, to avoid importing pandas and datasets.
    match type(data).__module__.partition(".")[0], type(data).__name__:
        case "pandas", _:
            return data.take(index.numpy())
        case "datasets", "Dataset":
            return data.select(index.tolist())
        case "datasets", "Column":
            return data[index.tolist()]
    return Subset(data, index.tolist())
