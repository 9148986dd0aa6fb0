"""Makes the random draws in a model's `forward` depend only on the seed, round, client and step.

The global generators cannot do that, because threads share them, and because a stack of clients
draws for all its clients at once. Dropout is by far the commonest draw, so it is redirected to a
counter-based generator, and its masks are then the same on every engine. A model that draws
anything else runs on one thread.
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

from fewsync.adapters.batch import moved
from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.core.torch_internals import without_overrides

_SMALL_MASK = 1 << 16
_ATTENTION_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"

MaskSource = Callable[[int, Sequence[int], float, Tensor], Tensor]
"""``source(number, shape, keep, like)`` returns one of a forward pass's dropout masks.

The masks are numbered from 1, and `keep` is the probability of keeping an element.
"""


def forward_seed(task_seed: int, step: int) -> int:
    """Returns the seed for the forward pass of one step of a client's task."""
    return derive(task_seed, Purpose.FORWARD, step)


def is_kept(counters: Any, low: Any, high: Any, number: int, keep: float) -> Any:
    """Returns which elements a dropout mask keeps.

    It accepts tensors, or the compiler's expressions.

    Each int32 counter is hashed with the two int32 halves of a `forward_seed` and the mask's
    `number`. The shifts and the factors are those of Wellons' lowbias32.
    """
    bits = counters + (low + _int32(number * 0x9E3779B9))
    # torch has no unsigned arithmetic, so the factors are signed, and the shifts are masked.
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x7FEB352D
    bits = bits ^ ((bits >> 15) & 0x1FFFF) ^ (high + _int32(number * 0x85EBCA6B))
    return bits * _int32(0x846CA68B) < min(int(keep * 2**32) - 2**31, 2**31 - 1)


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def draw_mask(seed: int, number: int, shape: Sequence[int], keep: float, like: Tensor) -> Tensor:
    return draw_masks([seed], number, shape, keep, like)[0]


def draw_masks(
    seeds: Sequence[int], number: int, shape: Sequence[int], keep: float, like: Tensor
) -> Tensor:
    """Returns a mask for each seed, stacked. Its values are 0 and 1 / `keep`."""
    size, device = math.prod(shape), like.device
    if like.is_cpu or size <= _SMALL_MASK:
        halves = moved(torch.from_numpy(np.array(seeds, np.uint64).view(np.int32)), device)
        counters = torch.arange(size, dtype=torch.int32, device=device)
        masks: Tensor = is_kept(counters, halves[::2, None], halves[1::2, None], number, keep)
    else:  # A GPU's own generator makes one pass over a large mask, where the hash makes ten.
        masks = like.new_empty(len(seeds), size)
        for seed, mask in zip(seeds, masks, strict=True):
            generator = torch.Generator(device).manual_seed(derive(seed, number))
            mask.bernoulli_(keep, generator=generator)
    return masks.to(like.dtype).mul_(1 / keep).view(len(seeds), *shape)


class Dropout(TorchFunctionMode):
    """Takes dropout's masks from `source`, instead of from the global generators.

    This covers `F.dropout`, `F.dropout2d` and, on a CPU, the dropout within attention. A GPU's
    fused attention is left alone, since it never stores the scores that a mask would apply to.
    """

    def __init__(self, source: MaskSource) -> None:
        super().__init__()
        self._source = source
        self.drawn = 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout or (func is F.dropout2d and args[0].dim() == 4):
            values, p = args[0], kwargs["p"]
            if kwargs["training"] and 0 < p < 1 and not values.is_nested:
                shape = values.shape if func is F.dropout else (*values.shape[:2], 1, 1)
                mask = self._mask(shape, p, values)
                return values.mul_(mask) if kwargs["inplace"] else values * mask
        elif func is F.multi_head_attention_forward and args[0].is_cpu:
            with self:  # torch would run its body with this mode switched off.
                return without_overrides(func)(*args, **kwargs)
        elif func is F.scaled_dot_product_attention:
            given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
            query = given["query"]
            is_plain = query.is_cpu and not query.is_nested and set(types) <= {Tensor}
            if is_plain and 0 < given.get("dropout_p", 0) < 1:
                return self._attention(**given)
        return func(*args, **kwargs)

    def _mask(self, shape: Sequence[int], p: float, like: Tensor) -> Tensor:
        self.drawn += 1
        return self._source(self.drawn, shape, 1 - p, like)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Computes `F.scaled_dot_product_attention` as its documentation defines it."""
        if enable_gqa:
            key, value = (
                x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value)
            )
        scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
        if is_causal:
            scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0, -math.inf).to(scores.dtype)
        scores = scores if attn_mask is None else scores + attn_mask
        # Where a query may see no key, this softmax gives zeros and not NaN.
        weights: Tensor = torch.ops.aten._safe_softmax(scores, -1)
        return (weights * self._mask(weights.shape, dropout_p, weights)).to(value.dtype) @ value


class Randomness(Enum):
    """The kind of random draws that a model makes: none, only dropout, or any from the global
    generators."""

    NONE = "none"
    DROPOUT = "dropout"
    GLOBAL = "global"

    def of(self, task_seed: int, step: int, device: torch.device) -> AbstractContextManager[Any]:
        """Returns the context for one forward pass. The same arguments give the same draws."""
        if self is Randomness.DROPOUT:
            return Dropout(partial(draw_mask, forward_seed(task_seed, step)))
        if self is Randomness.GLOBAL:
            seed_globals(forward_seed(task_seed, step), device)
        return nullcontext()
