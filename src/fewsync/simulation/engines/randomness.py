"""Random draws within a model's `forward`, tied to (seed, round, client, step).

Threads share the global generators, and a stack of clients cannot use them a client at a time.
Dropout is by far the commonest draw, so it is redirected to a private generator, and its masks are
then the same on every engine. A model that draws anything else runs on one thread.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewsync.core.seeding import derive, seed_globals
from fewsync.simulation.batches import Step

Select = Callable[[Tensor], Tensor]
_ONLY = itemgetter(0)


class DropoutMasks(TorchFunctionMode):
    """Takes over `F.dropout` and `F.dropout2d`. `select` takes the masks of all `seeds`."""

    def __init__(self, seeds: Sequence[int], select: Select = _ONLY) -> None:
        super().__init__()
        self._seeds, self._select = seeds, select
        self.drawn = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout or (func is F.dropout2d and args[0].dim() == 4):
            values, p = args[0], kwargs["p"]
            if kwargs["training"] and 0 < p < 1:
                shape = values.shape if func is F.dropout else (*values.shape[:2], 1, 1)
                mask = self._mask(shape, 1 - p, values)
                return values.mul_(mask) if kwargs["inplace"] else values * mask
        return func(*args, **kwargs)

    def _mask(self, shape: Sequence[int], keep: float, like: Tensor) -> Tensor:
        self.drawn += 1
        generator = torch.Generator(like.device)
        masks = torch.empty(len(self._seeds), *shape, dtype=like.dtype, device=like.device)
        for mask, seed in zip(masks, self._seeds, strict=True):
            mask.bernoulli_(keep, generator=generator.manual_seed(derive(seed, self.drawn)))
        masks.div_(keep)
        return self._select(masks)


class Randomness(Enum):
    """What a model draws."""

    NONE = "none"
    DROPOUT = "dropout"
    GLOBAL = "global"

    def of(
        self, step: Step, device: torch.device, select: Select = _ONLY
    ) -> AbstractContextManager[Any]:
        """The context for one forward pass. Entering it again repeats the draws."""
        if self is Randomness.DROPOUT:
            return DropoutMasks(step.forward_seeds(), select)
        if self is Randomness.GLOBAL:
            seed_globals(step.forward_seeds()[0], device)
        return nullcontext()
