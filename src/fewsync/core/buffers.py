"""Averages buffers, such as BatchNorm's statistics. No update rule is ever applied to them.

Workers report how much each buffer changed. A buffer that nobody changes therefore stays exactly as
it was, even if it holds infinities, or integers too large for a float. If there is no old value to
subtract, workers report the new value itself. That happens when a forward pass creates a buffer,
resizes it, or replaces the infinity that a quantisation observer starts from.

A worker that created or resized a buffer also sends a tensor of ones, under a name such as
"table.torch.int64". The name tells the server the buffer's dtype. The mean of those tensors is the
share of workers that sent a value instead of a change.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fewsync.core.state import State, is_dense

_NEARLY_ZERO = 1e-30
"""Reported when an infinity has become 0, since a change of 0 would keep the infinity."""


def shared_buffers(model: nn.Module) -> State:
    """Returns the dense buffers in the model's state dict, which are sent with the model."""
    saved = model.state_dict(keep_vars=True)
    return {n: b for n, b in model.named_buffers() if n in saved and is_dense(b)}


def is_placeholder(held: Tensor, value: Tensor) -> bool:
    """Returns whether `held` is a placeholder of arbitrary dtype, like ``torch.empty(0)``."""
    return held.dtype != value.dtype and not held.numel() and value.numel() > 0


def set_buffers(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copies `values` into the model's tensors of those names, resizing them if needed."""
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        owner = model
        for step in filter(None, path.split(".")):  # TorchScript has no `get_submodule`.
            owner = getattr(owner, step)
        held = getattr(owner, key, None)
        # A forward pass creates this buffer, fills its placeholder, or left an autograd graph on
        # it.
        if held is None or is_placeholder(held, value) or held.requires_grad:
            vars(owner).pop(key, None)
            owner._buffers[key] = value.clone()
        elif not is_dense(held):
            held.copy_(value)
        elif held.shape == value.shape and (held.is_contiguous() or isinstance(held, nn.Parameter)):
            held.data.copy_(value)
        else:
            held.data = value.to(held, copy=True)


def buffer_changes(after: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> State:
    """Returns the changes that a worker reports. Both arguments may have a leading worker axis."""
    changes: State = {}
    for name, new in after.items():
        if name in before and before[name].shape == new.shape:
            changes[name] = _change(new.detach(), before[name])
        else:
            changes[name] = _change(new.detach(), torch.zeros_like(new))
            changes[f"{name}.{new.dtype}"] = torch.ones_like(changes[name])
    return changes


def buffer_of(change: str) -> str:
    """Returns the name of the buffer that an entry of `buffer_changes` belongs to."""
    return change.rpartition(".torch.")[0] or change


def changed_buffers(before: Mapping[str, Tensor], mean_changes: Mapping[str, Tensor]) -> State:
    """Returns the buffers after the mean changes are applied.

    Integers are rounded to the nearest value, and booleans follow the majority.
    """
    buffers, changes = dict(before), dict(mean_changes)
    for key, share in mean_changes.items():
        name, _, dtype = key.rpartition(".torch.")
        if name in mean_changes:
            del changes[key]
            old, zeros = before.get(name), _zeros(share, getattr(torch, dtype))
            if old is None or old.shape != zeros.shape:
                buffers[name], changes[name] = zeros, changes[name] / share
            else:  # Stale workers sent values for a buffer that the server has since received.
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
