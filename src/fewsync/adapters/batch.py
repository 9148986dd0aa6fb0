"""Converts the many forms of users' batches into one `Batch` type."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fewsync.core.errors import InputError
from fewsync.core.torch_internals import pytree

CPU = torch.device("cpu")

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
"""The keys that may hold the targets of a dict. The first one that the dict has is used."""
_ROW_NUMBERS = {"id", "idx", "index"}
_TWO_TENSORS = pytree.tree_structure((0, 0))


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns `tensor` on `device`. The host does not wait for a copy to a GPU to finish."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device != CPU)


@dataclass(frozen=True, slots=True)
class Batch:
    """An ``(inputs, targets)`` pair with any nesting, held as a flat list of leaves."""

    leaves: list[Any]
    """The tensors, and any other objects that a `collate_fn` made."""
    structure: pytree.TreeSpec
    target_key: Hashable | None = None
    """The key that held the targets, if the batch was a dict."""

    @staticmethod
    def of(inputs: Any, targets: Any, target_key: Hashable | None = None) -> "Batch":
        """Flattens `inputs` and `targets` into a batch."""
        if isinstance(inputs, Tensor) and isinstance(targets, Tensor):
            return Batch([inputs, targets], _TWO_TENSORS)
        plain = tuple(dict(x) if isinstance(x, Mapping) else x for x in (inputs, targets))
        return Batch(*pytree.tree_flatten(plain, is_leaf=_is_whole), target_key)

    def pair(self) -> tuple[Any, Any]:
        """Returns the inputs and the targets, with their original nesting."""
        simple = self.structure is _TWO_TENSORS
        inputs, targets = self.leaves if simple else self.structure.unflatten(self.leaves)
        return inputs, targets

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def holding(self, tensors: Iterable[Tensor]) -> "Batch":
        """Returns a batch of the same structure, with `tensors`, in order, in place of its own."""
        others = iter(tensors)
        return self.map(lambda _: next(others))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        leaves = [function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return Batch(leaves, self.structure, self.target_key)

    def to(self, device: torch.device) -> "Batch":
        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return moved(leaf, device)
            return leaf.to(device) if hasattr(leaf, "to") else leaf

        return Batch(list(map(move, self.leaves)), self.structure, self.target_key)

    @property
    def rows(self) -> int:
        """The number of examples, taken to be the length of the last tensor with an axis."""
        return next((len(tensor) for tensor in reversed(self.tensors) if tensor.dim()), 1)

    @property
    def nesting(self) -> Hashable:
        """A hashable form of `structure`, which older releases of torch cannot hash."""
        return None if self.structure is _TWO_TENSORS else str(self.structure)

    @property
    def form(self) -> Hashable:
        """A key that is equal for batches that differ only in the values of their tensors."""
        return self.nesting, *(
            (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else _fixed(leaf)
            for leaf in self.leaves
        )

    def describe(self) -> str:
        return ", ".join(f"{x.dtype} {list(x.shape)}" for x in self.tensors).replace("torch.", "")


def _fixed(leaf: Any) -> Hashable:
    """Returns a key for a leaf that is not a tensor.

    An unknown object may hide tensors, so its key is equal to no other.
    """
    return leaf if leaf is None or isinstance(leaf, int | float | str) else object()


def _is_whole(node: Any) -> bool:
    """Returns whether `node` should stay one leaf, instead of being flattened.

    A packed sequence has its own way of moving to a device, and a list of strings would otherwise
    give each size of batch another structure.
    """
    is_text = isinstance(node, list | tuple) and all(isinstance(item, str) for item in node)
    return is_text or isinstance(node, PackedSequence)


def forward_signature(model: nn.Module) -> inspect.Signature:
    """Returns the signature of the model's `forward`, even for a TorchScript module."""
    try:
        return inspect.signature(model.forward)
    except ValueError:  # TorchScript has a schema instead of a signature.
        arguments = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return inspect.Signature(
            [
                inspect.Parameter(a.name, kind, default=None if a.has_default_value() else empty)
                for a in arguments
            ]
        )


def as_batch(data: Any, name: str, model: nn.Module) -> Batch:
    """Converts an ``(inputs, targets)`` pair or a dict of columns. Errors call the data `name`."""
    key = None
    if isinstance(data, Mapping):
        columns = {key: _as_tensor(value) for key, value in data.items()}
        key = _target_key(columns, model)
        data = columns, None if key is None else columns.pop(key)
    if not isinstance(data, tuple | list) or len(data) != 2:
        found = type(data).__name__ + (f" of {len(data)}" if isinstance(data, tuple | list) else "")
        raise InputError(
            f"Expected a batch of {name} to be (inputs, targets) or a dict, not a {found}. Give "
            "several inputs as ((first, second), targets), from a collate_fn if need be."
        )
    batch = Batch.of(data[0], data[1], key)
    return Batch(list(map(_as_tensor, batch.leaves)), batch.structure, key)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.as_tensor(value.copy() if min(value.strides, default=0) < 0 else value)
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _target_key(columns: Mapping[Any, Any], model: nn.Module) -> Hashable | None:
    """Returns the key that holds the targets, guessing if it is none of `TARGET_KEYS`.

    Returns None if there is no good guess, which is fine for a model that computes its own loss.
    """
    if known := [key for key in TARGET_KEYS if key in columns]:
        return known[0]
    sizes = {k: v.numel() for k, v in columns.items() if isinstance(v, Tensor)}
    sizes = {key: size for key, size in sizes.items() if key not in _ROW_NUMBERS}
    named = forward_signature(model).parameters
    unnamed = [key for key in sizes if key not in named]
    if len(sizes) > 2 and len(unnamed) > 1:
        return None
    # Take a key that `forward` does not name, if its tensor is smaller than the inputs or is the
    # only other tensor.
    smaller = [key for key in unnamed if sizes[key] < max(sizes.values())]
    is_pair = len(sizes) == 2 and len(unnamed) == 1
    return next(iter(unnamed if is_pair else smaller), None)
