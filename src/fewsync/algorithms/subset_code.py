"""Encodes k of n indices in a fixed number of bytes, within a few bits of log2 C(n + k, k).

The gaps between the indices are coded by rANS (Duda, arXiv 1311.2540) as if they had a geometric
distribution. A subset's cost then depends only on its last index, so one length fits every subset.
The coder's state starts as the first four bytes of the row that the code is appended to, and its
final state replaces those bytes, so sending the state costs nothing.

Many rows are coded at once, one index at a time. The tables use only integer arithmetic, so every
machine builds the same tables.
"""

import math
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

MIN_ROW_BYTES = 4
_PRECISION = 22
"""Probabilities are multiples of 2^-22, so a gap takes at most as many bits."""
_STATE = 32
"""The coder's state is a leading 1, followed by this many bits."""
_ROUNDING = 0.004
"""A bound on the bits that a gap loses to `_PRECISION` and `_STATE`, for n up to 4,096."""
_QUOTIENT = _STATE - _PRECISION
"""A state that is ready to take a gap, divided by the gap's count, is a 1 and this many bits."""
_COARSE = 8
"""A table gives the first gap of each 2^8 slots. Only the few slots that it misses are searched."""
_MANTISSA, _BIAS = 52, 1023
"""The bits of a float64's mantissa, and the bias of its exponent."""

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]


class SubsetCode:
    """A code for rows of `k` increasing indices below `n`.

    An index of `n` or more is padding, so a row may hold fewer than `k` real indices.

    >>> code = SubsetCode(4096, 128)
    >>> code.nbytes * 8 / 128
    6.5
    """

    def __init__(self, n: int, k: int) -> None:
        self._n, self._k = n, k
        entropy = k * math.log2((n + k) / k) + n * math.log2((n + k) / n)
        self.nbytes = math.ceil((entropy + _ROUNDING * k + 1) / 8)
        self._words = self.nbytes // 4 + 1
        # Every gap from 0 to n has a count of at least one, and they share out the rest.
        first = (((1 << _PRECISION) - n - 1) * k << 32) // (n + k)
        shares = accumulate(range(n), lambda share, _: share * n // (n + k), initial=first)
        self._counts = np.array([(share >> 32) + 1 for share in shares], np.int64)
        self._ends = self._counts.cumsum()
        self._starts = self._ends - self._counts
        self._first_gaps = self._gaps_at(np.arange(0, 1 << _PRECISION, 1 << _COARSE))

    def append(self, rows: Bytes, places: Integers) -> Bytes:
        """Returns `rows` with `nbytes` more bytes each, which encode the indices in `places`.

        Each row must already have at least `MIN_ROW_BYTES`.
        """
        # Padding is coded as indices at the end of a longer range, of n + k places.
        skipped = np.where(places < self._n, places - np.arange(self._k), self._n).T.copy()
        state, lengths = _first_word(rows), np.zeros(len(rows), np.int64)
        spills = []
        for i in reversed(range(self._k)):
            gap = skipped[i] - skipped[i - 1] if i else skipped[0]
            count = self._counts.take(gap)
            # A float division is several times faster than an integer one. Its leading bits are
            # exact, and give both the bits to spill and the quotient of the state that remains.
            leading = (state / count).view(np.int64) >> (_MANTISSA - _QUOTIENT)
            width = (leading >> _QUOTIENT) - (_BIAS + _QUOTIENT)
            quotient = leading & ((1 << _QUOTIENT) - 1) | (1 << _QUOTIENT)
            rest = state >> width
            spills.append((state - (rest << width), width))
            state = quotient * ((1 << _PRECISION) - count) + rest + self._starts.take(gap)

        words = np.zeros((self._words + 1, len(rows)), np.int64)
        columns = np.arange(len(rows))
        for bits, width in reversed(spills):
            np.add.at(words.ravel(), (lengths >> 5) * len(rows) + columns, bits << (lengths & 31))
            lengths += width
        words[1:] |= words[:-1] >> 32
        stream = words.T.astype("<u4", order="C").view(np.uint8)[:, : self.nbytes]
        return np.hstack([_with_first_word(rows, state), stream])

    def split(self, rows: Bytes) -> tuple[Bytes, Integers]:
        """Returns the rows and indices that `append` was given. Any bytes decode without error."""
        stream = np.zeros((len(rows), 4 * self._words), np.uint8)
        stream[:, : self.nbytes] = rows[:, -self.nbytes :]
        # Each word is extended by the next, so that a gap's bits never straddle two words.
        words = stream.view("<u4").astype(np.int64)
        words[:, :-1] |= words[:, 1:] << 32
        offset = np.arange(len(rows)) * self._words * 32
        state, place = _first_word(rows), np.full(len(rows), -1)
        places = np.empty((self._k, len(rows)), np.int64)
        for i in range(self._k):
            slot = state & ((1 << _PRECISION) - 1)
            gap = self._first_gaps.take(slot >> _COARSE)
            (missed,) = (slot >= self._ends.take(gap)).nonzero()
            gap[missed] = self._gaps_at(slot[missed])
            place = np.add(place + 1, gap, out=places[i])
            state = self._counts.take(gap) * (state >> _PRECISION) + slot - self._starts.take(gap)
            width = _BIAS + _STATE - (state.astype(np.float64).view(np.int64) >> _MANTISSA)
            bits = words.take(offset >> 5, mode="clip") >> (offset & 31)
            state = state << width | bits & ((1 << width) - 1)
            offset += width
        np.minimum(places, self._n, out=places)
        return _with_first_word(rows[:, : -self.nbytes], state), places.T.copy()

    def _gaps_at(self, slots: Integers) -> Integers:
        return self._ends[:-1].searchsorted(slots, "right")


def _first_word(rows: Bytes) -> Integers:
    return rows[:, :4].copy().view("<u4")[:, 0].astype(np.int64) + (1 << _STATE)


def _with_first_word(rows: Bytes, state: Integers) -> Bytes:
    return np.hstack([state.astype("<u4")[:, None].view(np.uint8), rows[:, 4:]])
