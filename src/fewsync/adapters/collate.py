"""Collates examples into a batch, when the user gives no `collate_fn`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from fewsync.adapters.batch import TARGET_KEYS, forward_signature

IGNORED = -100
"""The label that `F.cross_entropy` skips."""


class Collate:
    """Collates like `default_collate`, but accepts lists in dicts, and pads tokens on the right."""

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
