"""The settings to try within a budget of trials: a grid, or a random search."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from fewsync.core.errors import InputError
from fewsync.core.settings import NonNegative, checked

Point = dict[str, Any]
"""A trial's settings."""


@dataclass(frozen=True)
class Span:
    """A range of numbers, searched on a log scale unless it starts at 0."""

    low: float
    high: float
    open: bool = False
    """Whether the search starts at the algorithm's default, and may leave the range."""

    def as_written(self) -> dict[str, Any]:
        """Returns the range in the form of its table in a TOML file."""
        return {"low": self.low, "high": self.high} | ({"open": True} if self.open else {})

    def at(self, share: float) -> float:
        """Returns the rounded value that lies `share` of the way from `low` to `high`."""
        low, high = self.low, self.high
        value = low * (high / low) ** share if low else high * share
        # Short enough to read and to type, but still fine within a narrow range.
        digits = 2 + int(math.log10(high / (high - low)))
        return min(max(float(f"{value:.{digits}g}"), low), high)


Dimension = Span | list[Any]
Space = Mapping[str, Dimension]


def dimension(name: str, written: Any) -> Dimension:
    """Parses what to search for one setting: a list of values, or a table with `low` and `high`."""
    if isinstance(written, list) and written:
        return [value for at, value in enumerate(written) if value not in written[:at]]
    if isinstance(written, dict) and written.keys() - {"open"} == {"low", "high"}:
        low, high = (checked(f"{name}.{end}", written[end], NonNegative) for end in ("low", "high"))
        if low < high:
            return Span(low, high, checked(f"{name}.open", written.get("open", False), bool))
    raise InputError(
        f"To search {name}, give values such as [0.01, 0.1], or a range such as "
        f"{{low = 0.01, high = 1}}, not {written!r}."
    )


def samples(space: Space) -> list[Point]:
    """Returns a few points that together hold every listed value, and both ends of every range."""
    axes = {n: [d.low, d.high] if isinstance(d, Span) else d for n, d in space.items()}
    count = max(map(len, axes.values()), default=1)
    return [{n: values[at % len(values)] for n, values in axes.items()} for at in range(count)]


def listed_points(space: Space) -> int:
    """Returns the size of the grid that the lists of values make, ignoring the ranges."""
    return math.prod(len(values) for values in space.values() if isinstance(values, list))


def has_spans(space: Space) -> bool:
    return any(isinstance(values, Span) for values in space.values())


def grid(space: Space, trials: int) -> list[Point]:
    """Returns a grid of `trials` points over `space`.

    Every listed value is used, and the ranges share the remaining factor. For example, with 15
    trials and no lists, two ranges get 5 and 3 points.
    """
    spans = {name: span for name, span in space.items() if isinstance(span, Span)}
    counts = _factors(trials // listed_points(space), len(spans))
    axes: dict[str, Any] = dict(space)
    for (name, span), count in zip(spans.items(), counts, strict=True):
        shares = [step / (count - 1) for step in range(count)] if count > 1 else [0.5]
        axes[name] = [span.at(share) for share in shares]
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _factors(number: int, count: int) -> list[int]:
    """Returns `count` similar factors whose product is `number`, with the largest first."""
    if count <= 1:
        return [number] * count
    most = int(number ** (1 / count) + 1e-9)
    least = next(factor for factor in range(most, 0, -1) if number % factor == 0)
    return [*_factors(number // least, count - 1), least]


def random_points(space: Space, trials: int, seed: int) -> list[Point]:
    """Returns `trials` points of a Latin hypercube, so no part of a range is missed by chance."""
    random = np.random.default_rng(seed)
    axes = {}
    for name, values in space.items():
        shares = ((random.permutation(trials) + random.random(trials)) / trials).tolist()
        axes[name] = [
            values.at(share) if isinstance(values, Span) else values[int(share * len(values))]
            for share in shares
        ]
    return [dict(zip(axes, point, strict=True)) for point in zip(*axes.values(), strict=True)]


def edges(winner: Mapping[str, Any], tried: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the settings whose winning value is the lowest or the highest that was tried."""
    flagged = []
    for name, value in winner.items():
        numbers = {point[name] for point in tried if type(point[name]) in (int, float)}
        if len(numbers) > 1 and value in (min(numbers), max(numbers)):
            flagged.append(name)
    return flagged
