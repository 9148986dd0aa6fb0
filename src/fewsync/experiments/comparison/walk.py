"""The search used when the user gives no ranges.

It starts at the defaults, and follows the scores.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import combinations
from typing import Any

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.experiments.comparison.search import Point, Span, edges
from fewsync.experiments.variants import with_settings

Move = dict[str, float]
"""For each setting that changes, the number of steps up (positive) or down (negative)."""

_MAX_STEP = 10**0.5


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
