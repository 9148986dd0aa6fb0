"""Computes ε for Gaussian noise on Poisson samples, with the PLD accountant of `dp-accounting`."""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import Any

from fewsync.core.errors import InputError

_KNOTS = sorted({base << power for base in (1, 3) for power in range(32)})
"""The round counts between which `estimate` interpolates: 1, 2, 3, 4, 6, 8, 12 and so on."""
_MULTIPLIERS = 1e-2, 1e6


class Accountant:
    """Computes the ε that rounds have spent, for adding or removing one user.

    Each user joins a round with probability `rate`, and `multiplier` is the noise multiplier. Under
    DP-SGD, a user is an example, and a round is one gradient.
    """

    def __init__(self, rate: float, multiplier: float, delta: float) -> None:
        self._delta, self._known = delta, {0: 0.0}
        self._round: Any = None
        self._knots: dict[int, float] = {}
        self._composed: dict[int, Any] = {}
        """The distributions at the knots that larger knots still need."""
        if multiplier < _MULTIPLIERS[0]:  # Its ε would be in the thousands.
            return
        try:
            from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
        except ImportError as error:
            raise InputError(
                "Privacy needs dp-accounting. Run: pip install 'fewsync[privacy]'"
            ) from error
        # Scale the grid to the spread of one round's privacy loss. Rounding to the grid can only
        # raise ε.
        inverse = 1 / multiplier
        spread = min(
            rate * math.sqrt(math.expm1(min(inverse**2, 50))),
            math.sqrt(rate) * (inverse + inverse**2 / 2),
        )
        interval = min(spread / 5, max(spread / 50, 1e-4))
        self._round = from_gaussian_mechanism(
            multiplier, sampling_prob=rate, value_discretization_interval=max(interval, 1e-6)
        )

    def epsilon(self, rounds: int) -> float:
        """Returns ε after this many `rounds`, or infinity if the noise is too small to account."""
        if rounds not in self._known:
            if self._round is None:
                return math.inf
            composed = self._round.self_compose(rounds)
            self._known[rounds] = float(composed.get_epsilon_for_delta(self._delta))
        return self._known[rounds]

    def estimate(self, rounds: int) -> float:
        """Returns an estimate of `epsilon`, interpolated on a log-log scale between `_KNOTS`.

        Computing the exact value takes far longer than training a small round.
        """
        above = bisect_left(_KNOTS, rounds)
        knots = _KNOTS[max(0, above - 2) : above + 2]
        values = [self._at_knot(knot) for knot in knots] if self._round else [math.inf]
        if not all(0 < value < math.inf for value in values):
            return self.epsilon(rounds)
        shares = (
            math.prod(math.log(rounds / k) / math.log(knot / k) for k in knots if k != knot)
            for knot in knots
        )
        return math.prod(map(math.pow, values, shares))

    def _at_knot(self, knot: int) -> float:
        if knot not in self._knots:
            composed = self._round
            if knot > 1:  # Composing two halves is several times faster than starting afresh.
                halves = knot // 2, knot - knot // 2
                for half in halves:
                    self._at_knot(half)
                composed = self._composed[halves[0]].compose(self._composed[halves[1]])
                if halves[0] > 2:  # Under DP-SGD, there is an accountant for each size of client.
                    del self._composed[halves[0]]
            self._composed[knot] = composed
            self._knots[knot] = float(composed.get_epsilon_for_delta(self._delta))
        return self._knots[knot]


accountant = lru_cache(maxsize=1024)(Accountant)


@lru_cache(maxsize=4096)
def multiplier_for(epsilon: float, rate: float, rounds: int, delta: float) -> float:
    """Returns the smallest noise multiplier, to four digits, that spends at most `epsilon`."""
    from scipy.optimize import brentq

    @lru_cache
    def excess(multiplier: float) -> float:
        return min(Accountant(rate, multiplier, delta).epsilon(rounds) / epsilon, 1e6) - 1

    # Search from above, since accounting is slow for a small multiplier.
    low, high = 2.0, 4.0
    while excess(high) > 0 and high < _MULTIPLIERS[1]:
        low, high = high, 2 * high
    if excess(high) > 0:
        raise InputError(f"No noise reaches epsilon={epsilon} at delta={delta}. Raise either.")
    while excess(low) <= 0:
        low, high = low / 1.5, low
    root = brentq(excess, low, high, rtol=1e-4)
    unit = 10.0 ** (math.floor(math.log10(root)) - 3)
    units = math.ceil(root / unit)
    while excess(multiplier := float(f"{units * unit:.4g}")) > 0:
        units += 1
    return multiplier
