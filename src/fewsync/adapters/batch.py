"""Collates examples, and converts the many forms of users' batches into one `Batch` type."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from fewsync.core.errors import InputError
from fewsync.core.torch_internals import pytree

CPU = torch.device("cpu")

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
"""The keys that may hold the targets of a dict. The first one that the dict has is used."""
IGNORED = -100
"""The label that `F.cross_entropy` skips."""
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


class Collate:
    """Collates examples into a batch, when the user gives no `collate_fn`.

    It works like `default_collate`, but accepts lists in dicts, and pads tokens on the right.
    """

    def __init__(self, model: nn.Module) -> None:
        config = getattr(model, "config", None)
        self._padding = getattr(config, "pad_token_id", None) or 0
        self._named = set(forward_signature(model).parameters)
        generates = getattr(model, "can_generate", bool)()
        self._is_causal = generates and not getattr(config, "is_encoder_decoder", False)
        doubles = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        self._floats = torch.float64 if doubles else torch.float32

    def __call__(self, items: Sequence[Any]) -> Any:
        if not isinstance(items[0], Mapping):
            return default_collate(list(items))
        columns = {key: [item[key] for item in items] for key in items[0]}
        is_text = "input_ids" in columns
        lengths = [len(tokens) for tokens in columns.get("input_ids", ())]
        if len(set(lengths)) > 1 and "attention_mask" not in columns:
            columns["attention_mask"] = [[1] * length for length in lengths]
        batch = {key: self._column(key, values, is_text) for key, values in columns.items()}
        return self.completed(batch)

    def completed(self, batch: Mapping[Any, Any]) -> dict[Any, Any]:
        """Returns `batch` without the columns of strings that the model does not take.

        For a causal language model, a batch with no targets gets its own tokens as labels.
        """
        kept = {k: v for k, v in batch.items() if k in self._named or not _is_words(v)}
        if self._is_causal and "input_ids" in kept and not kept.keys() & set(TARGET_KEYS):
            tokens = torch.as_tensor(kept["input_ids"])
            padding = torch.as_tensor(kept.get("attention_mask", 1)) == 0
            kept["labels"] = tokens.masked_fill(padding, IGNORED)
        return kept

    def _column(self, key: Any, values: list[Any], is_text: bool) -> Any:
        if _is_words(values):
            return values
        if isinstance(values[0], Mapping) or _holds_tensors(values[0]):
            return default_collate(values)
        rows = [self._tensor(value) for value in values]
        if not is_text or not rows[0].dim():
            return torch.stack(rows)
        is_target = key in TARGET_KEYS
        fill = IGNORED if is_target else self._padding if key.endswith("input_ids") else 0
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return torch.as_tensor(value)
        tensor = torch.from_numpy(np.array(value))
        if not tensor.numel():  # an empty line
            return tensor.long()
        return tensor.to(self._floats) if tensor.is_floating_point() else tensor


def _is_words(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in value[:1])
