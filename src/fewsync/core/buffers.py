"""Buffers, such as BatchNorm's statistics. They take the plain mean, and never see a rule.

Workers report how much each buffer changed. A buffer that nobody changes therefore stays exactly
as it was, even one that holds infinities or integers too large for a float.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fewsync.core.state import State


def shared_buffers(model: nn.Module) -> State:
    """The buffers that belong to the model's state dict, and so travel with it."""
    saved = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def buffer_changes(after: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> State:
    """What a worker reports. `after` may have a leading axis of workers."""
    return {name: _change(after[name].detach(), old) for name, old in before.items()}


def changed_buffers(before: Mapping[str, Tensor], mean_changes: Mapping[str, Tensor]) -> State:
    """The buffers after a round: integers take the nearest value and booleans the majority's."""
    return {name: _changed(old, mean_changes[name]) for name, old in before.items()}


def _change(new: Tensor, old: Tensor) -> Tensor:
    if old.is_complex():
        return _change(torch.view_as_real(new), torch.view_as_real(old))
    if not old.is_floating_point():
        return (new.long() - old.long()).double()
    wide = torch.promote_types(old.dtype, torch.float32)
    return torch.where(new == old, 0, new.to(wide) - old.to(wide))


def _changed(old: Tensor, change: Tensor) -> Tensor:
    if old.is_complex():
        return torch.view_as_complex(_changed(torch.view_as_real(old), change))
    if not old.is_floating_point():
        return (old.long() + change.round().long()).to(old.dtype)
    return (old + change).to(old.dtype)
