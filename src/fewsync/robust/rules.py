"""Ways to combine a cohort's updates that a few hostile ones cannot steer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.core.settings import Count, Range, Settings

_BLOCK = 1 << 17
"""The values that are worked on at once. They fit a core's cache."""


@dataclass(frozen=True, kw_only=True)
class RobustRule(Settings, ABC):
    """The base of rules that take the place of the mean, as `aggregator=`.

    A rule gets each client's whole upload and floating-point buffers as one vector. Integer and
    boolean buffers, such as BatchNorm's count of batches, take their median apart from the rule.
    For `Krum` and `GeometricMedian`, the other buffers are scaled so that they weigh no more in a
    distance than the upload. Clients count equally, since a size can be a lie. A subclass defines
    `combine`, and calling the rule applies any bucketing first.

    Args:
        bucket: First shuffle the updates, and average groups of this many, so that unlike clients
            look more alike. The last group may be smaller. The rule's n, and any share or count of
            it, then refer to the groups.

    Examples:
        >>> import torch
        >>> from fewsync import robust
        >>> class Midrange(robust.RobustRule):
        ...     def combine(self, updates):
        ...         return (updates.amin(0) + updates.amax(0)) / 2
        >>> Midrange()(torch.tensor([[0.0], [1.0], [4.0]]))
        tensor([2.])

    References:
        Karimireddy et al., arXiv 2006.09365, for bucketing.
    """

    bucket: Count = 1

    @abstractmethod
    def combine(self, updates: Tensor) -> Tensor:
        """Turn `updates`, `[n, D]`, into one vector, `[D]`."""

    @property
    def least_updates(self) -> int:
        """The smallest n that `combine` takes."""
        return 1

    def __call__(self, updates: Tensor, seed: int = 0) -> Tensor:
        """`combine`, after any bucketing. `seed` decides the shuffle."""
        if self.bucket > 1:
            order = np.random.default_rng(seed).permutation(len(updates))
            groups = torch.from_numpy(order).to(updates.device).split(self.bucket)
            updates = torch.stack([updates[group].mean(0) for group in groups])
        result = self.combine(updates)
        if not isinstance(result, Tensor) or result.shape != updates.shape[1:]:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise InputError(
                f"The aggregator must turn updates of shape {list(updates.shape)} into one tensor "
                f"of shape {list(updates.shape[1:])}, not {found}."
            )
        return result


@dataclass(frozen=True)
class Median(RobustRule):
    """The median of each coordinate. Of an even number, the mean of the middle two.

    Args:
        bucket: First shuffle the updates and average groups of this many, as `RobustRule` says.

    Examples:
        >>> import torch
        >>> from fewsync import robust
        >>> robust.Median()(torch.tensor([[0.0], [1.0], [2.0], [6.0], [99.0]]))
        tensor([2.])

    References:
        Yin et al.
    """

    def combine(self, updates: Tensor) -> Tensor:
        return _mean_of_middle(updates, (len(updates) - 1) // 2)


@dataclass(frozen=True)
class TrimmedMean(RobustRule):
    """The mean of each coordinate, less its ⌊share·n⌋ lowest and as many highest of n values.

    Args:
        share: The share to drop at each end. It is under 0.5.
        bucket: First shuffle the updates and average groups of this many, as `RobustRule` says.

    Examples:
        >>> import torch
        >>> from fewsync import robust
        >>> robust.TrimmedMean(share=0.2)(torch.tensor([[0.0], [1.0], [2.0], [6.0], [99.0]]))
        tensor([3.])

    References:
        Yin et al.
    """

    share: Annotated[float, Range(0, 0.5)] = 0.2

    def combine(self, updates: Tensor) -> Tensor:
        dropped = math.floor(round(self.share * len(updates), 9))  # 0.29 · 100 is 28.999…
        return _mean_of_middle(updates, min(dropped, (len(updates) - 1) // 2))


@dataclass(frozen=True)
class Krum(RobustRule):
    """The mean of the updates that lie closest to others.

    Of n updates, each gets a score, and those with the lowest are kept:

        score = the sum of the squared distances to its n − faulty − 2 nearest others

    A round with fewer than `faulty` + 3 updates, or fewer than `keep`, takes no step.

    Args:
        faulty: The hostile updates to allow for.
        keep: The updates to average.
        bucket: First shuffle the updates and average groups of this many, as `RobustRule` says.

    Examples:
        >>> import torch
        >>> from fewsync import robust
        >>> robust.Krum(faulty=1)(torch.tensor([[0.0], [1.0], [2.0], [6.0], [99.0]]))
        tensor([1.])

    References:
        Blanchard et al.
    """

    faulty: Annotated[int, Range(0)]
    keep: Count = 1

    @property
    def least_updates(self) -> int:
        return max(self.faulty + 3, self.keep)

    def combine(self, updates: Tensor) -> Tensor:
        if len(updates) < self.least_updates:
            raise InputError(f"{self} needs {self.least_updates} updates, not {len(updates)}.")
        products = _products(updates, Median().combine(updates))
        squares = products.diagonal()
        distances = squares[:, None] + squares - 2 * products
        np.fill_diagonal(distances, np.inf)
        scores = np.sort(distances)[:, : len(updates) - self.faulty - 2].sum(1)
        return updates[np.argsort(scores, kind="stable")[: self.keep].tolist()].mean(0)


@dataclass(frozen=True)
class GeometricMedian(RobustRule):
    """The point with the least summed distance to the updates.

    Smoothed Weiszfeld steps find it:

        result = the z that minimises Σ ‖z − update‖

    Args:
        bucket: First shuffle the updates and average groups of this many, as `RobustRule` says.

    Examples:
        >>> import torch
        >>> from fewsync import robust
        >>> robust.GeometricMedian()(torch.tensor([[0.0], [1.0], [2.0], [6.0], [99.0]]))
        tensor([2.])

    References:
        Pillutla et al.
    """

    def combine(self, updates: Tensor) -> Tensor:
        # Every step is a weighted mean of the updates, so only its n weights are iterated.
        centre = Median().combine(updates)
        products = _products(updates, centre)
        squares = products.diagonal()
        if not (spread := np.sqrt(np.sort(squares)[len(squares) // 2])) > 0:
            return centre  # Most of the updates are this very point.
        distances = np.maximum(np.sqrt(squares), spread)
        weights = np.zeros_like(distances)
        for _ in range(1000):
            before, weights = weights, 1 / distances / (1 / distances).sum()
            if np.abs(weights - before).max() < 1e-10:
                break
            towards = products @ weights
            squared = squares - 2 * towards + weights @ towards
            distances = np.sqrt(np.maximum(squared, (1e-6 * spread) ** 2))
        return torch.from_numpy(weights).to(updates) @ updates


@dataclass(frozen=True)
class _Function(RobustRule):
    function: Callable[[Tensor], Tensor]

    def combine(self, updates: Tensor) -> Tensor:
        return self.function(updates)


def as_rule(aggregator: Any) -> RobustRule | None:
    """What a user gave as `aggregator`."""
    if aggregator is None or isinstance(aggregator, RobustRule):
        return aggregator
    if isinstance(aggregator, type) or not callable(aggregator):
        raise InputError(
            "aggregator must be such as fewsync.robust.Median(), or a function from updates "
            f"[n, D] to one [D], not {aggregator!r}."
        )
    return _Function(aggregator)


def _mean_of_middle(updates: Tensor, dropped: int) -> Tensor:
    """Of each column, less `dropped` values at each end."""
    count, size = updates.shape
    middle, width = slice(dropped, count - dropped), max(1, _BLOCK // count)
    if not updates.is_cpu or updates.dtype not in (torch.float32, torch.float64):
        parts = updates.split(128 * width, dim=1)
        return torch.cat([part.sort(0).values[middle].mean(0) for part in parts])
    # NumPy sorts a short row in vector registers, many times faster than torch does.
    values, result = updates.detach().numpy(), updates.new_empty(size)

    def fill(starts: range) -> None:
        for start in starts:
            rows = values[:, start : start + width].T.copy()
            rows.sort()
            np.einsum("ij->i", rows[:, middle], out=result.numpy()[start : start + width])

    starts = range(0, size, width)
    threads = max(1, min(torch.get_num_threads(), len(starts)))
    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(fill, (starts[n::threads] for n in range(1, threads)))
        fill(starts[::threads])
        list(others)
    return result.div_(count - 2 * dropped)


def _products(updates: Tensor, centre: Tensor) -> np.ndarray:
    """``[n, n]``. In float64 and about a `centre`, as distances are differences of these."""
    count = len(updates)
    products = updates.new_zeros(count, count, dtype=torch.float64)
    width = max(256, _BLOCK // count)
    for part, middle in zip(updates.split(width, dim=1), centre.split(width), strict=True):
        centred = part.double() - middle
        products.addmm_(centred, centred.T)
    return products.cpu().numpy()
