"""What makes two runs the same run: compared between ranks, and on resuming."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import nn

from fewsync.core.errors import InputError
from fewsync.core.storage import checksum
from fewsync.simulation.examples import Examples, TensorExamples


def settings_of(name: str, value: Any) -> dict[str, Any]:
    """An algorithm or a rule, as flat JSON."""
    if not is_dataclass(value):
        plain = value is None or isinstance(value, bool | int | float | str)
        return {name: value if plain else type(value).__name__}
    described = {name: type(value).__name__}
    for field in fields(value):
        described |= settings_of(f"{name}.{field.name}", getattr(value, field.name))
    return described


def structure_of(model: nn.Module) -> int:
    tensors = (*model.named_parameters(), *model.named_buffers())
    text = str([(name, tuple(t.shape), t.dtype, t.requires_grad) for name, t in tensors])
    return checksum([torch.tensor(list(text.encode()), dtype=torch.uint8)])


def frozen_weights_of(model: nn.Module) -> int:
    return checksum(p for p in model.parameters() if not p.requires_grad)


def fingerprint(data: Iterable[Examples]) -> int:
    """Tensors count by their contents. Of a `Dataset`, only the length is known."""
    total = 0
    for examples in data:
        contents = examples.whole.leaves if isinstance(examples, TensorExamples) else []
        total = checksum([torch.tensor([examples.size]), *contents], total)
    return total


def check_same(saved: Mapping[str, Any], now: Mapping[str, Any], place: object) -> None:
    """Only what was saved is compared, so a setting that a later release adds does no harm."""
    for name, value in saved.items():
        if now.get(name) != value:
            shown = (
                "" if name.startswith("the ") else f" (it was {value}, and is now {now.get(name)})"
            )
            raise InputError(f"Cannot resume {place}: {name} changed since the run began{shown}.")
