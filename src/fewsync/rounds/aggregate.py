"""A client's update, the check that it is finite, and the running sum of a cohort's updates."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from fewsync.core.buffers import buffer_of
from fewsync.core.errors import InputError
from fewsync.core.state import State, under

Update: TypeAlias = State
"""A client's report, with its upload under "upload/" and buffer changes under "buffer/" keys."""

_LONG = 1 << 20
"""Above this length, a float32 norm can come out too small by more than ordinary rounding."""


def is_finite(tensors: Iterable[Tensor], stacked: bool = False) -> Tensor:
    """Returns whether the `tensors` are finite, as one boolean or, if `stacked`, one for each row.

    The test uses norms, so it also rejects values whose squares would overflow in a server rule.
    The result is a tensor, because reading its value makes the host wait for a GPU.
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
    """Returns `update` without the entries of the buffers with these `names`."""
    return {
        key: value
        for key, value in update.items()
        if not (key.startswith("buffer/") and buffer_of(key.removeprefix("buffer/")) in names)
    }


def check_same_shape(name: str, one: torch.Size, other: torch.Size) -> None:
    """Raises an `InputError` if two clients' updates have different shapes for the entry `name`."""
    if one != other:
        raise InputError(
            f"Clients end with different shapes for {name.replace('/', ' ', 1)}, {list(one)} and "
            f"{list(other)}, so it has no mean. If it is a cache, register it with "
            "persistent=False."
        )


@dataclass(eq=False)
class Total:
    """A running weighted sum of updates, whose memory does not grow with the cohort.

    The totals of several threads or ranks can be added together.
    """

    sums: Update = field(default_factory=dict)
    weight: Tensor | float = 0.0
    within: Tensor | None = None
    """The count of `add_clipped`: +½ for each client within the bound, and −½ for each other."""
    delta: Tensor | None = None
    """The weighted sum of the changes to the clients' weights, from which drift is measured."""

    def add(self, update: Update, weight: Tensor | float) -> None:
        """Adds one update, or a stack of updates if `weight` is a vector."""
        self._accumulate(update, weight)
        self.weight = self.weight + (weight.sum() if isinstance(weight, Tensor) else weight)

    def add_delta(self, delta: Tensor, weight: Tensor) -> None:
        self.delta = _added("delta", self.delta, delta, weight)

    def add_clipped(self, update: Update, bound: Tensor | float, weight: Tensor) -> None:
        """Adds a finite update or stack, after scaling each upload to a norm of at most `bound`."""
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
        count = ((norm <= bound).to(dtype) - 0.5).unsqueeze(-1)
        self.within = _added("within", self.within, count, weight)
        self.weight = self.weight + weight.sum()

    def _accumulate(self, update: Update, factor: Tensor | float) -> None:
        for name, value in update.items():
            self.sums[name] = _added(name, self.sums.get(name), value, factor)

    def tensors(self) -> State:
        """Returns every running sum by name, for code that sends or compares them all alike."""
        others = {"within": self.within, "delta": self.delta}
        return self.sums | {name: value for name, value in others.items() if value is not None}

    def set_tensors(self, tensors: State) -> None:
        """Replaces the running sums by `tensors`, which has the form that `tensors()` returns."""
        self.sums = dict(tensors)
        self.within, self.delta = self.sums.pop("within", None), self.sums.pop("delta", None)

    def merge(self, other: "Total") -> None:
        """Adds `other`, which may be on another device, and may reuse its tensors."""
        ours = self.tensors()
        for name, value in other.tensors().items():
            if name in ours:
                check_same_shape(name, ours[name].shape, value.shape)
                ours[name].add_(value.to(ours[name].device))
            else:
                ours[name] = value
        self.set_tensors(ours)
        weight = other.weight
        if isinstance(weight, Tensor) and isinstance(self.weight, Tensor):
            weight = weight.to(self.weight.device)
        self.weight = self.weight + weight

    def mean(self) -> Update:
        """Returns the weighted mean, which is computed in place and empties the sums."""
        sums, self.sums, weight = self.sums, {}, self.weight
        for value in sums.values():
            value.div_(weight.to(value.device) if isinstance(weight, Tensor) else weight)
        return sums


def _added(name: str, total: Tensor | None, value: Tensor, factor: Tensor | float) -> Tensor:
    """Adds factor·value to `total` in place, or to zeros if it is None, and returns the sum.

    If `factor` is a vector, `value` is a stack with one row for each of its entries.
    """
    stacked = isinstance(factor, Tensor) and factor.dim() == 1
    shape = value.shape[1:] if stacked else value.shape
    total = value.new_zeros(shape) if total is None else total
    check_same_shape(name, total.shape, shape)
    if not isinstance(factor, Tensor):
        total.add_(value, alpha=factor)
    elif stacked:
        total.view(-1).addmv_(value.reshape(len(value), -1).T, factor.to(value.dtype))
    else:
        total.addcmul_(value, factor.to(value.dtype))
    return total
