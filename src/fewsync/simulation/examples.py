"""One client's data, or a test set, in any form that users have it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from fewsync.core.errors import InputError
from fewsync.core.seeding import seed_globals

CPU = torch.device("cpu")

_TWO_TENSORS = pytree.tree_structure((0, 0))
# A data set's transforms draw from the global generators, which all threads share.
_GLOBAL_GENERATORS = threading.Lock()


@dataclass(frozen=True)
class Batch:
    """An ``(inputs, targets)`` pair of any nesting, held as a flat list of tensors."""

    leaves: list[Tensor]
    structure: pytree.TreeSpec

    @staticmethod
    def of(inputs: Any, targets: Any) -> "Batch":
        if isinstance(inputs, Tensor) and isinstance(targets, Tensor):
            return Batch([inputs, targets], _TWO_TENSORS)
        plain = tuple(dict(x) if isinstance(x, Mapping) else x for x in (inputs, targets))
        return Batch(*pytree.tree_flatten(plain))

    def pair(self) -> tuple[Any, Any]:
        simple = self.structure is _TWO_TENSORS
        inputs, targets = self.leaves if simple else self.structure.unflatten(self.leaves)
        return inputs, targets

    def holding(self, leaves: list[Tensor]) -> "Batch":
        return Batch(leaves, self.structure)

    def to(self, device: torch.device) -> "Batch":
        return self.holding([moved(leaf, device) for leaf in self.leaves])

    def __len__(self) -> int:
        return self.leaves[0].shape[0]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. The host does not wait for a copy to a GPU."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device != CPU)


class Examples(ABC):
    size: int

    @abstractmethod
    def take(self, indices: Tensor, seed: int) -> Batch:
        """The examples at `indices`. `seed` decides any randomness in loading them."""

    @abstractmethod
    def _sample(self) -> Batch: ...

    @cached_property
    def signature(self) -> Hashable:
        """Equal for clients whose batches can be stacked."""
        batch = self._sample()
        nesting = None if batch.structure is _TWO_TENSORS else str(batch.structure)
        return nesting, *((leaf.shape[1:], leaf.dtype) for leaf in batch.leaves)


class TensorExamples(Examples):
    def __init__(self, whole: Batch) -> None:
        self.whole = whole
        self.size = len(whole)

    def take(self, indices: Tensor, seed: int) -> Batch:
        leaves = self.whole.leaves
        return self.whole.holding([x.index_select(0, moved(indices, x.device)) for x in leaves])

    def _sample(self) -> Batch:
        return self.whole


class DatasetExamples(Examples):
    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self._name = dataset, name
        self.size = len(dataset)

    def take(self, indices: Tensor, seed: int) -> Batch:
        with _GLOBAL_GENERATORS:
            seed_globals(seed, CPU)
            items = [self._dataset[index] for index in indices.tolist()]
        try:
            collated = default_collate(items)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The examples of {self._name} do not batch: {error}") from error
        return _checked_batch(collated, self._name)

    def _sample(self) -> Batch:
        return self.take(torch.zeros(1, dtype=torch.int64), seed=0)


def as_examples(data: Any, name: str, device: torch.device) -> Examples:
    """Read `data`, called `name` in messages. Tensors move to `device`, whole and once."""
    if type(data) is Subset and type(data.dataset) is TensorDataset:
        data = data.dataset[torch.as_tensor(data.indices, dtype=torch.int64)]
    elif type(data) is TensorDataset:
        data = data.tensors
    is_list_of_examples = isinstance(data, list) and (not data or isinstance(data[0], tuple))
    if isinstance(data, tuple | list | Mapping) and not is_list_of_examples:
        return TensorExamples(_checked_batch(data, name).to(device))
    is_map_style = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not is_map_style or isinstance(data, Tensor | np.ndarray | str | IterableDataset):
        raise InputError(
            f"Expected an (inputs, targets) pair or a map-style Dataset for {name}, "
            f"not {type(data).__name__}."
        )
    return DatasetExamples(data, name)


def _checked_batch(data: Any, name: str) -> Batch:
    if isinstance(data, Mapping) and "labels" in data:  # Hugging Face's convention
        data = {key: value for key, value in data.items() if key != "labels"}, data["labels"]
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(f"Expected {name} to hold (inputs, targets), or a dict with 'labels'.")
    batch = Batch.of(*data)
    leaves = [torch.as_tensor(x) if isinstance(x, np.ndarray) else x for x in batch.leaves]
    if not all(isinstance(leaf, Tensor) and leaf.dim() for leaf in leaves):
        raise InputError(f"The inputs and targets of {name} must be tensors, a row an example.")
    sizes = [leaf.shape[0] for leaf in leaves]
    if len(set(sizes)) != 1:
        raise InputError(f"The inputs and targets of {name} differ in length: {sizes}.")
    return batch.holding([leaf.detach() if leaf.requires_grad else leaf for leaf in leaves])
