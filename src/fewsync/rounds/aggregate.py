"""A client's update, the check that it is finite, and the running sum of a cohort's updates."""

from collections.abc import Container, Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from fewsync.core.buffers import buffer_of
from fewsync.core.errors import InputError
from fewsync.core.state import State, under

Update: TypeAlias = State
"""What a client reports: the algorithm's tensors under "upload/", and changes under "buffer/"."""

WITHIN = "within"
"""In clipped sums: ½ for each client whose norm was within the bound, and −½ for each other."""

_LONG = 1 << 20
"""From this length, a norm in float32 can come out too small by more than rounding."""


def is_finite(tensors: Iterable[Tensor], stacked: bool = False) -> Tensor:
    """One boolean, or if `stacked`, one for each row. Asking for its value makes a GPU's host wait.

    It goes by norms, which also overflow on values whose squares a server rule could not hold.
    """
    floating = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel())
    norms = [
        torch.linalg.vector_norm(
            tensor.reshape(len(tensor), -1) if stacked else tensor.flatten(), dim=-1
        )
        for tensor in floating
    ]
    return sum(norms[1:], norms[0]) < torch.inf if norms else torch.tensor(True)


def without_buffers(update: Update, names: Container[str]) -> Update:
    return {
        key: value
        for key, value in update.items()
        if not (key.startswith("buffer/") and buffer_of(key.removeprefix("buffer/")) in names)
    }


def check_same_shape(name: str, one: torch.Size, other: torch.Size) -> None:
    """For one entry of two clients' updates."""
    if one != other:
        raise InputError(
            f"Clients end with different shapes for {name.replace('/', ' ', 1)}, {list(one)} and "
            f"{list(other)}, so it has no mean. If it is a cache, register it with "
            "persistent=False."
        )


class Total:
    """A running weighted sum. It keeps memory flat, and adds up across threads and ranks."""

    def __init__(self, sums: State | None = None, weight: float = 0.0) -> None:
        self.sums: State = sums or {}
        self.weight: Tensor | float = weight

    def add(self, update: Update, weight: Tensor | float) -> None:
        """Add one update, or with a vector of weights, a stack of them."""
        self._accumulate(update, weight)
        self.weight = self.weight + (weight.sum() if isinstance(weight, Tensor) else weight)

    def add_clipped(self, update: Update, bound: Tensor | float, weight: Tensor) -> None:
        """Add a finite update, or a stack, with each one's whole upload scaled down to `bound`."""
        norms = [
            torch.linalg.vector_norm(
                value.reshape(*weight.shape, -1),
                dim=-1,
                dtype=torch.float64 if value.numel() > _LONG * weight.numel() else None,
            )
            for value in under("upload", update).values()
        ]
        norms = norms or [torch.zeros_like(weight)]
        norm = norms[0] if len(norms) == 1 else sum(each.square() for each in norms) ** 0.5
        self._accumulate(update, weight * (bound / norm).clamp(max=1))
        dtype = next(iter(update.values()), weight).dtype
        self.add({WITHIN: ((norm <= bound).to(dtype) - 0.5).unsqueeze(-1)}, weight)

    def _accumulate(self, update: Update, factor: Tensor | float) -> None:
        stacked = isinstance(factor, Tensor) and factor.dim() == 1
        for name, value in update.items():
            total = self._sum_like(name, value[0] if stacked else value)
            if not isinstance(factor, Tensor):
                total.add_(value, alpha=factor)
            elif stacked:
                total.view(-1).addmv_(value.reshape(len(value), -1).T, factor.to(value.dtype))
            else:
                total.addcmul_(value, factor.to(value.dtype))

    def merge(self, other: "Total") -> None:
        """Take over `other`, which may be on another device."""
        for name, value in other.sums.items():
            if name in self.sums:
                self._sum_like(name, value).add_(value.to(self.sums[name].device))
            else:
                self.sums[name] = value
        weight = other.weight
        if isinstance(weight, Tensor) and isinstance(self.weight, Tensor):
            weight = weight.to(self.weight.device)
        self.weight = self.weight + weight

    def mean(self) -> Update:
        """It takes the place of the sums."""
        sums, self.sums, weight = self.sums, {}, self.weight
        for value in sums.values():
            value.div_(weight.to(value.device) if isinstance(weight, Tensor) else weight)
        return sums

    def _sum_like(self, name: str, value: Tensor) -> Tensor:
        if name not in self.sums:
            self.sums[name] = value.new_zeros(value.shape)
        check_same_shape(name, self.sums[name].shape, value.shape)
        return self.sums[name]
