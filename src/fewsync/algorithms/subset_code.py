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

_PRECISION = 22
"""Probabilities are multiples of 2^-22, so a gap takes at most as many bits."""
_STATE = 32
"""The coder's state is a leading 1, followed by this many bits."""
_ROUNDING = 0.004
"""A bound on the bits that a gap loses to `_PRECISION` and `_STATE`, for n up to 4,096."""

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
        # Every gap from 0 to n has a count of at least one, and they share out the rest.
        first = (((1 << _PRECISION) - n - 1) * k << 32) // (n + k)
        shares = accumulate(range(n), lambda share, _: share * n // (n + k), initial=first)
        self._counts = np.array([(share >> 32) + 1 for share in shares], np.int64)
        self._ends = self._counts.cumsum()
        self._starts = self._ends - self._counts

    def append(self, rows: Bytes, places: Integers) -> Bytes:
        """Returns `rows` with `nbytes` more bytes each, which encode the indices in `places`.

        Each row must already have at least four bytes.
        """
        steps = np.arange(self._k)
        # Padding is coded as indices at the end of a longer range, of n + k places.
        gaps = np.diff(np.where(places < self._n, places - steps, self._n), prepend=0)
        counts, starts = self._counts[gaps.T], self._starts[gaps.T]
        state = _first_word(rows)
        states, widths = np.empty((2, self._k, len(rows)), np.int64)
        for i in reversed(range(self._k)):
            states[i] = state
            widths[i] = np.frexp(state // counts[i])[1] - (_STATE + 1 - _PRECISION)
            high, low = np.divmod(state >> widths[i], counts[i])
            state = (high << _PRECISION) + low + starts[i]

        offsets = widths.cumsum(0) - widths
        words = np.zeros((len(rows), self.nbytes // 4 + 2), np.int64)
        spilled = (states & ((1 << widths) - 1)) << (offsets & 31)
        np.add.at(words.ravel(), (offsets >> 5) + np.arange(len(rows)) * words.shape[1], spilled)
        words[:, 1:] |= words[:, :-1] >> 32
        stream = words.astype("<u4").view(np.uint8)[:, : self.nbytes]
        return np.hstack([_with_first_word(rows, state), stream])

    def split(self, rows: Bytes) -> tuple[Bytes, Integers]:
        """Returns the rows and indices that `append` was given. Any bytes decode without error."""
        stream = np.zeros((len(rows), self._k * _PRECISION // 8 + self.nbytes + 4), np.uint8)
        stream[:, : self.nbytes] = rows[:, -self.nbytes :]
        word_at = np.ndarray(stream.size - 3, "<u4", stream, strides=1)
        offset = np.arange(len(rows)) * stream.shape[1] * 8
        state, gaps = _first_word(rows), np.empty((self._k, len(rows)), np.int64)
        for i in range(self._k):
            slot = state & ((1 << _PRECISION) - 1)
            gaps[i] = gap = self._ends[:-1].searchsorted(slot, "right")
            state = self._counts[gap] * (state >> _PRECISION) + slot - self._starts[gap]
            width = _STATE + 1 - np.frexp(state)[1].astype(np.int64)
            state = state << width | word_at[offset >> 3] >> (offset & 7) & ((1 << width) - 1)
            offset += width
        places = gaps.T.cumsum(1) + np.arange(self._k)
        return _with_first_word(rows[:, : -self.nbytes], state), places.clip(max=self._n)


def _first_word(rows: Bytes) -> Integers:
    return rows[:, :4].copy().view("<u4")[:, 0].astype(np.int64) + (1 << _STATE)


def _with_first_word(rows: Bytes, state: Integers) -> Bytes:
    return np.hstack([state.astype("<u4")[:, None].view(np.uint8), rows[:, 4:]])
