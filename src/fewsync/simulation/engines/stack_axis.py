"""`torch.vmap` as a context, in which tensors can be moved onto and off the mapped axis.

`torch.vmap` itself maps a function. Its checks of arguments and results take a fifth of a small
model's step, and it gives a layer no way to work on the whole stack. This is the one file that
uses its internals. If a release of torch changes them, the batched engine fails its trial.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._functorch import vmap


@dataclass(frozen=True)
class StackAxis:
    size: int
    _level: int

    def hide(self, stacked: Tensor) -> Tensor:
        """``[size, ...]`` as the ``[...]`` that one client's model expects."""
        return torch._C._functorch._add_batch_dim(stacked, 0, self._level)

    def expose(self, single: Tensor) -> Tensor:
        stacked: Tensor = torch._C._functorch._remove_batch_dim(single, self._level, self.size, 0)
        return stacked


@contextmanager
def stack_axis(size: int, allow_draws: bool) -> Iterator[StackAxis]:
    vmap.lazy_load_decompositions()  # type: ignore[attr-defined]
    with vmap.vmap_increment_nesting(size, "same" if allow_draws else "error") as level:
        yield StackAxis(size, level)
