"""Buffers, such as BatchNorm's statistics. They take the plain mean, and never see a rule.

Workers report how much each buffer changed. A buffer that nobody changes therefore stays exactly
as it was, even one that holds infinities or integers too large for a float. Where there is nothing
to measure from, they report the value itself: a forward pass may make a buffer, resize it, or
replace the infinity that an observer of ranges starts from.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fewsync.core.state import State

_NEARLY_ZERO = 1e-30
"""Stands for an infinity that has become 0, since a change of 0 would keep the infinity."""


def shared_buffers(model: nn.Module) -> State:
    """The buffers that belong to the model's state dict, and so travel with it."""
    saved = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def set_buffers(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copy `values` into the model's tensors of those names, resizing them where need be."""
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        owner = model
        for step in filter(None, path.split(".")):  # TorchScript has no `get_submodule`.
            owner = getattr(owner, step)
        held = getattr(owner, key, None)
        if held is None or held.requires_grad:  # A forward pass makes it, or left a graph on it.
            vars(owner).pop(key, None)
            owner._buffers[key] = value.clone()
        elif held.shape == value.shape and held.is_contiguous():
            held.data.copy_(value)
        else:
            held.data = value.to(held, copy=True)


def buffer_changes(after: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> State:
    """What a worker reports. Both may have a leading axis of workers."""
    return {
        name: _change(new.detach(), before.get(name))
        for name, new in after.items()
        if name in before or new.is_floating_point()  # A change does not tell an integer's dtype.
    }


def changed_buffers(before: Mapping[str, Tensor], mean_changes: Mapping[str, Tensor]) -> State:
    """The buffers after a round: integers take the nearest value and booleans the majority's."""
    return dict(before) | {n: _changed(before.get(n), change) for n, change in mean_changes.items()}


def _change(new: Tensor, old: Tensor | None) -> Tensor:
    if old is None or old.shape != new.shape:
        old = torch.zeros_like(new)
    if new.is_complex():
        return _change(torch.view_as_real(new), torch.view_as_real(old))
    if not old.is_floating_point():
        return (new.long() - old.long()).double()
    wide = torch.promote_types(old.dtype, torch.float32)
    new, old = new.to(wide), old.to(wide)
    from_infinity = torch.where(new == 0, _NEARLY_ZERO, new)
    change = torch.where(old.abs() < torch.inf, new - old, from_infinity)
    return torch.where((new == old) | ((new != new) & (old != old)), 0, change)


def _changed(old: Tensor | None, change: Tensor) -> Tensor:
    if old is None:
        return change
    if old.is_complex():
        return torch.view_as_complex(_changed(torch.view_as_real(old), change))
    if old.shape != change.shape:
        old = old.new_zeros(change.shape)
    if not old.is_floating_point():
        return (old.long() + change.round().long()).to(old.dtype)
    return torch.where(old.isfinite() | (change == 0), old + change, change).to(old.dtype)
