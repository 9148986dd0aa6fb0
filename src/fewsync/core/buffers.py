"""Buffers, such as BatchNorm's statistics. They take the plain mean, and never see a rule.

Workers report how much each buffer changed. A buffer that nobody changes therefore stays exactly
as it was, even one that holds infinities or integers too large for a float. Where there is nothing
to measure from, they report the value itself: a forward pass may make a buffer, resize it, or
replace the infinity that an observer of ranges starts from.

A buffer that was made or resized comes with ones, under a name such as "table.torch.int64". That
tells the server its dtype, and their mean is the share of workers that sent a value, not a change.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fewsync.core.state import State, is_dense

_NEARLY_ZERO = 1e-30
"""Stands for an infinity that has become 0, since a change of 0 would keep the infinity."""


def shared_buffers(model: nn.Module) -> State:
    """The dense buffers in the model's state dict, which travel with it."""
    saved = model.state_dict(keep_vars=True)
    return {n: b for n, b in model.named_buffers() if n in saved and is_dense(b)}


def is_placeholder(held: Tensor, value: Tensor) -> bool:
    """Whether `held` only kept a place, as ``torch.empty(0)`` does, and its dtype means nothing."""
    return held.dtype != value.dtype and not held.numel() and value.numel() > 0


def set_buffers(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copy `values` into the model's tensors of those names, resizing them where need be."""
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        owner = model
        for step in filter(None, path.split(".")):  # TorchScript has no `get_submodule`.
            owner = getattr(owner, step)
        held = getattr(owner, key, None)
        # A forward pass makes it, fills a placeholder, or left a graph on it.
        if held is None or is_placeholder(held, value) or held.requires_grad:
            vars(owner).pop(key, None)
            owner._buffers[key] = value.clone()
        elif not is_dense(held):
            held.copy_(value)
        elif held.shape == value.shape and held.is_contiguous():
            held.data.copy_(value)
        else:
            held.data = value.to(held, copy=True)


def buffer_changes(after: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> State:
    """What a worker reports. Both may have a leading axis of workers."""
    changes: State = {}
    for name, new in after.items():
        if name in before and before[name].shape == new.shape:
            changes[name] = _change(new.detach(), before[name])
        else:
            changes[name] = _change(new.detach(), torch.zeros_like(new))
            changes[f"{name}.{new.dtype}"] = torch.ones_like(changes[name])
    return changes


def buffer_of(change: str) -> str:
    """The buffer that an entry of `buffer_changes` belongs to."""
    return change.rpartition(".torch.")[0] or change


def changed_buffers(before: Mapping[str, Tensor], mean_changes: Mapping[str, Tensor]) -> State:
    """The buffers after a round: integers take the nearest value and booleans the majority's."""
    buffers, changes = dict(before), dict(mean_changes)
    for key, share in mean_changes.items():
        name, _, dtype = key.rpartition(".torch.")
        if name in mean_changes:
            del changes[key]
            old, zeros = before.get(name), _zeros(share, getattr(torch, dtype))
            if old is None or old.shape != zeros.shape:
                buffers[name], changes[name] = zeros, changes[name] / share
            else:  # They are stale: the server has had the buffer from others since they began.
                changes[name] = changes[name] - share * _change(old, zeros).nan_to_num(0, 0, 0)
    return buffers | {name: _changed(buffers[name], change) for name, change in changes.items()}


def _zeros(change: Tensor, dtype: torch.dtype) -> Tensor:
    return change.new_zeros(change.shape[:-1] if dtype.is_complex else change.shape, dtype=dtype)


def _change(new: Tensor, old: Tensor) -> Tensor:
    if new.is_complex():
        return _change(torch.view_as_real(new), torch.view_as_real(old))
    if not old.is_floating_point():
        # Apple's GPUs have no float64.
        return (new.long() - old.long()).to(torch.float32 if new.is_mps else torch.float64)
    wide = torch.promote_types(old.dtype, torch.float32)
    new, old = new.to(wide), old.to(wide)
    from_infinity = torch.where(new == 0, _NEARLY_ZERO, new)
    change = torch.where(old.abs() < torch.inf, new - old, from_infinity)
    return torch.where((new == old) | ((new != new) & (old != old)), 0, change)


def _changed(old: Tensor, change: Tensor) -> Tensor:
    if old.is_complex():
        return torch.view_as_complex(_changed(torch.view_as_real(old), change))
    if not old.is_floating_point():
        return (old.long() + change.round().long()).to(old.dtype)
    return torch.where(old.isfinite() | (change == 0), old + change, change).to(old.dtype)
