"""Robust aggregators, which combine updates so that a few hostile ones cannot steer the result."""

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
"""The number of values that are processed at once, chosen to fit a core's cache."""


@dataclass(frozen=True, kw_only=True)
class RobustRule(Settings, ABC):
    """The base class of robust aggregators, which replace the mean when passed as `aggregator=`.

    A subclass defines `combine`. Calling the aggregator applies any bucketing, and then `combine`.
    Clients count equally, since a hostile client could lie about its number of examples.

    The aggregator gets one vector from each client, which holds its whole upload and the changes to
    its floating-point buffers. Integer and boolean buffers, such as BatchNorm's count of batches,
    are left out of that vector and take the clients' median. For `Krum` and `GeometricMedian`, the
    floating-point buffers are scaled so that they count no more in a distance than the upload does.

    Args:
        bucket: The updates are first shuffled and averaged in groups of this many, which makes
            clients with different data look more alike. The last group may be smaller. The
            aggregator then sees the groups' means as its n updates, so any share or count in its
            settings refers to groups.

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
        """Combines `updates`, of shape `[n, D]`, into one vector of shape `[D]`."""

    @property
    def least_updates(self) -> int:
        """The smallest number of updates that `combine` accepts."""
        return 1

    def __call__(self, updates: Tensor, seed: int = 0) -> Tensor:
        """Buckets the `updates`, shuffled by `seed`, and returns the result of `combine`."""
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
    """Takes the median of each coordinate.

    With an even number of updates, the median is the mean of the middle two values.

    Args:
        bucket: The updates are first shuffled and averaged in groups of this many. See
            `RobustRule`.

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
    """Averages each coordinate after dropping its ⌊share·n⌋ lowest and ⌊share·n⌋ highest values.

    Args:
        share: This fraction of the n updates is dropped at each end. It must be under 0.5.
        bucket: The updates are first shuffled and averaged in groups of this many. See
            `RobustRule`.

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
    """Averages the updates that lie closest to their neighbours.

    Each of the n updates gets a score, and the `keep` updates with the lowest scores are kept:

        score = the sum of the squared distances to its n − faulty − 2 nearest others

    A round with fewer than `faulty` + 3 updates, or fewer than `keep`, takes no step.

    Args:
        faulty: The score allows for this many hostile updates.
        keep: This many updates are averaged.
        bucket: The updates are first shuffled and averaged in groups of this many. See
            `RobustRule`.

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
    """Finds the point whose distances to the updates have the smallest sum.

    The point is found by the smoothed Weiszfeld iteration:

        result = the z that minimises Σ ‖z − update‖

    Args:
        bucket: The updates are first shuffled and averaged in groups of this many. See
            `RobustRule`.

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


def as_aggregator(aggregator: Any) -> RobustRule | None:
    """Returns the user's `aggregator` as a `RobustRule` or None, wrapping a plain function."""
    if aggregator is None or isinstance(aggregator, RobustRule):
        return aggregator
    if isinstance(aggregator, type) or not callable(aggregator):
        raise InputError(
            "aggregator must be such as fewsync.robust.Median(), or a function from updates "
            f"[n, D] to one [D], not {aggregator!r}."
        )
    return _Function(aggregator)


def _mean_of_middle(updates: Tensor, dropped: int) -> Tensor:
    """Returns the mean of each column, without its `dropped` lowest and highest values."""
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
    """Returns the ``[n, n]`` inner products of the updates after subtracting `centre`.

    Distances are differences of these products, so centring and float64 limit the cancellation.
    """
    count = len(updates)
    products = updates.new_zeros(count, count, dtype=torch.float64)
    width = max(256, _BLOCK // count)
    for part, middle in zip(updates.split(width, dim=1), centre.split(width), strict=True):
        centred = part.double() - middle
        products.addmm_(centred, centred.T)
    return products.cpu().numpy()
