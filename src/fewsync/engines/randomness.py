"""Random draws within a model's `forward`, tied to (seed, round, client, step).

Threads share the global generators, and a stack of clients cannot use them a client at a time.
Dropout is by far the commonest draw, so it is redirected to a private generator, and its masks are
then the same on every engine. A model that draws anything else runs on one thread.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewsync.core.seeding import Purpose, derive, seed_globals

MaskSource = Callable[[int, Sequence[int], float, Tensor], Tensor]
"""``source(number, shape, keep, like)`` gives a pass's mask of that number, counted from 1."""


def forward_seed(task_seed: int, step: int) -> int:
    return derive(task_seed, Purpose.FORWARD, step)


def draw_mask(seed: int, number: int, shape: Sequence[int], keep: float, like: Tensor) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(derive(seed, number))
    mask = torch.empty(shape, dtype=like.dtype, device=like.device)
    return mask.bernoulli_(keep, generator=generator).div_(keep)


class Dropout(TorchFunctionMode):
    """Takes over `F.dropout` and `F.dropout2d`."""

    def __init__(self, source: MaskSource) -> None:
        super().__init__()
        self._source = source
        self.drawn = 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.dropout or (func is F.dropout2d and args[0].dim() == 4):
            values, p = args[0], kwargs["p"]
            if kwargs["training"] and 0 < p < 1:
                self.drawn += 1
                shape = values.shape if func is F.dropout else (*values.shape[:2], 1, 1)
                mask = self._source(self.drawn, shape, 1 - p, values)
                return values.mul_(mask) if kwargs["inplace"] else values * mask
        return func(*args, **kwargs or {})


class Randomness(Enum):
    """What a model draws."""

    NONE = "none"
    DROPOUT = "dropout"
    GLOBAL = "global"

    def of(self, task_seed: int, step: int, device: torch.device) -> AbstractContextManager[Any]:
        """The context for one forward pass. Asking again repeats the draws."""
        if self is Randomness.DROPOUT:
            return Dropout(partial(draw_mask, forward_seed(task_seed, step)))
        if self is Randomness.GLOBAL:
            seed_globals(forward_seed(task_seed, step), device)
        return nullcontext()
