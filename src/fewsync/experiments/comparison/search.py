"""The settings to try within a budget of trials: a grid, a random search or a `Walk`.

A `Walk` is used when the user gives no ranges. It starts at the defaults, and follows the scores.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import combinations, product
from typing import Any

import numpy as np

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.settings import NonNegative, checked
from fewsync.experiments.variants import with_settings

Point = dict[str, Any]
"""A trial's settings."""

Move = dict[str, float]
"""For each setting that changes, the number of steps up (positive) or down (negative)."""

_MAX_STEP = 10**0.5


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


class _Scale:
    """The values to try for one setting: even steps from its default, continuing past its range.

    The steps are on a log scale, unless the range starts at 0.
    """

    def __init__(self, span: Span, default: Any) -> None:
        self.span = span
        self._origin = default if self._holds(default) else span.at(0.5)
        self._step = min(_MAX_STEP, (span.high / span.low) ** 0.5) if span.low else span.high / 4

    def _holds(self, value: Any) -> bool:
        """Returns whether `value` lies on the scale.

        None does not, and nor does 0 on a log scale.
        """
        return type(value) in (int, float) and (value > 0 or not self.span.low)

    def place(self, value: Any) -> float | None:
        """Returns how many steps `value` is from the origin, to the nearest half step."""
        if not self._holds(value):
            return None
        if self.span.low:
            return round(2 * math.log(value / self._origin, self._step)) / 2
        return float(round(2 * (value - self._origin) / self._step) / 2)

    def moved(self, value: Any, steps: float) -> float:
        place = self.place(value)
        if place is None or not place + steps:
            return float(self._origin)
        if not self.span.low:
            return float(f"{self._origin + (place + steps) * self._step:.6g}")
        digits = 1 + math.ceil(math.log10(4 / (self._step - 1)))
        return float(f"{self._origin * self._step ** (place + steps):.{digits}g}")


class Walk:
    """A pattern search. Its trials depend only on the scores, and not on which run ends first."""

    def __init__(self, space: Mapping[str, Span], algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._own = {field.name for field in fields(algorithm)}
        self.defaults: Point = {n: getattr(algorithm, n) if n in self._own else None for n in space}
        self._scales = {name: _Scale(span, self.defaults[name]) for name, span in space.items()}
        self._surrounded: set[int] = set()

    def opening(self) -> list[Point]:
        """Returns the first trials: the defaults, and their first neighbours."""
        return [self.defaults, *self.next([self.defaults], [0])]

    def next(self, points: Sequence[Point], losses: Sequence[float]) -> list[Point]:
        """Returns one or two untried neighbours of the best trial that still has any.

        A trial that diverged has an infinite loss.
        """
        tried = set(map(self._places, points))
        # Where all have diverged, lower values are the likelier cure.
        ranks = [
            (loss, (self._places(point)[0] or 0) if loss == math.inf else 0)
            for point, loss in zip(points, losses, strict=True)
        ]
        for index in sorted(
            set(range(len(points))) - self._surrounded, key=lambda i: (ranks[i], i)
        ):
            for moves in self._moves(points[index], points):
                near = filter(None, (self._moved(points[index], move) for move in moves))
                if new := {at: point for point in near if (at := self._places(point)) not in tried}:
                    return list(new.values())
            self._surrounded.add(index)
        return []

    def edges(self, winner: Point, points: Sequence[Point]) -> list[str]:
        """Returns the settings whose winning value is at an edge, and could still move outwards."""
        return [
            name
            for name in edges(winner, points)
            if any(self._moved(winner, move) for move in self._outwards(name, winner, points))
        ]

    def _moves(self, centre: Point, points: Sequence[Point]) -> Iterator[list[Move]]:
        """Yields groups of moves from `centre`, with the most promising first.

        The order is: outwards past an edge, along each setting, diagonally, and then the last two
        again in half steps.
        """
        first, *others = self._scales
        others.sort(key=lambda name: len({point[name] for point in points}) > 1)
        for name in (first, *others):
            yield self._outwards(name, centre, points)
        for size in (1, 0.5):
            for name in self._scales:
                yield [{name: size}, {name: -size}]
            # Two rates trade off, so the good settings tend to lie along a ridge.
            for one, other in combinations(self._scales, 2):
                yield [{one: size, other: -size}, {one: -size, other: size}]

    def _outwards(self, name: str, centre: Point, points: Sequence[Point]) -> list[Move]:
        scale = self._scales[name]
        places = [at for point in points if (at := scale.place(point[name])) is not None]
        if (own := scale.place(centre[name])) is None:
            return [{name: 1}]
        return [{name: way} for way, end in ((1, max(places)), (-1, min(places))) if own == end]

    def _places(self, point: Point) -> tuple[float | None, ...]:
        return tuple(scale.place(point[name]) for name, scale in self._scales.items())

    def _moved(self, point: Point, move: Move) -> Point | None:
        """Returns `point` after `move`, or None if the new values are not allowed."""
        try:
            changes = {n: self._scales[n].moved(point[n], steps) for n, steps in move.items()}
            own = {n: v for n, v in (point | changes).items() if n in self._own}
            with_settings(self._algorithm, own)
        except (InputError, ValueError, OverflowError):
            return None
        for name, value in changes.items():
            span = self._scales[name].span
            if value < 0 or self._scales[name].place(value) is None:
                return None
            if name not in self._own and not span.low <= value <= span.high:  # Nothing checked it.
                return None
        return point | changes
