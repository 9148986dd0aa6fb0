"""Random draws within a model's `forward`, tied to (seed, round, client, step).

Threads share the global generators, and a stack of clients cannot use them a client at a time.
Dropout is by far the commonest draw, so it is redirected to a private generator, and its masks are
then the same on every engine. A model that draws anything else runs on one thread.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.engines.batch import moved

_SMALL_MASK = 1 << 16

MaskSource = Callable[[int, Sequence[int], float, Tensor], Tensor]
"""``source(number, shape, keep, like)`` gives a pass's mask of that number, counted from 1."""


def forward_seed(task_seed: int, step: int) -> int:
    return derive(task_seed, Purpose.FORWARD, step)


def draw_mask(seed: int, number: int, shape: Sequence[int], keep: float, like: Tensor) -> Tensor:
    if _is_hashed(shape, like):
        return hashed_masks([derive(seed, number)], shape, keep, like)[0]
    generator = torch.Generator(like.device).manual_seed(derive(seed, number))
    mask = torch.empty(shape, dtype=like.dtype, device=like.device)
    return mask.bernoulli_(keep, generator=generator).div_(keep)


def draw_masks(
    seeds: Sequence[int], number: int, shape: Sequence[int], keep: float, like: Tensor
) -> Tensor:
    """Returns the `draw_mask` of each seed, stacked."""
    if _is_hashed(shape, like):
        return hashed_masks([derive(seed, number) for seed in seeds], shape, keep, like)
    return torch.stack([draw_mask(seed, number, shape, keep, like) for seed in seeds])


def _is_hashed(shape: Sequence[int], like: Tensor) -> bool:
    """A GPU spends longer launching a small mask than drawing it, so a stack's are drawn as one."""
    return not like.is_cpu and math.prod(shape) <= _SMALL_MASK


def hashed_masks(seeds: Sequence[int], shape: Sequence[int], keep: float, like: Tensor) -> Tensor:
    """Returns a mask for each seed, from SplitMix64 as a counter-based generator."""
    starts = moved(torch.from_numpy(np.array(seeds, np.uint64).view(np.int64)), like.device)
    counters = torch.arange(math.prod(shape), device=like.device)
    # torch has no unsigned 64-bit arithmetic, so the constants are signed, and shifts are masked.
    bits = torch.add(starts[:, None], counters, alpha=0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    is_kept = bits < min(int(keep * 2**64) - 2**63, 2**63 - 1)
    return is_kept.to(like.dtype).div_(keep).view(len(seeds), *shape)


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
