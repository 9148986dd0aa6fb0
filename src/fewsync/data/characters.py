"""Converts text to integer tokens, for predicting the character that follows a window of text."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.encoder import MAX_CLASSES
from fewsync.data.raw import Labels, Windows

Codes = NDArray[np.unsignedinteger]
"""Unicode code points, in the narrowest type that holds them."""


def code_points(text: str) -> Codes:
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    return codes.astype(np.min_scalar_type(codes.max(initial=0)))


def window_codes(windows: Sequence[str]) -> Codes:
    """Returns a row of code points for each string. The strings must all have the same length."""
    lengths = set(map(len, windows))
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(
            "Predicting the next character needs windows of one length, "
            f"but these have from {min(lengths):,} to {max(lengths):,} characters."
        )
    return code_points("".join(windows)).reshape(len(windows), -1)


def next_codes(targets: NDArray[Any]) -> Codes:
    """Returns the code point of each target, which must be a single character."""
    if targets.ndim != 1 or not all(
        isinstance(y, str) and len(y) == 1 for y in set(targets.tolist())
    ):
        raise InputError(
            "Text is read only for predicting its next character, "
            "so every target must be one character."
        )
    return targets.astype("U1").view(np.uint32)


def symbols_in(*texts: Codes) -> tuple[str, ...]:
    """Returns the distinct characters of the texts, in the order of their code points."""
    seen = np.zeros(sys.maxunicode + 1, np.bool_)
    for codes in texts:
        seen[codes] = True
    if not 2 <= seen.sum() <= MAX_CLASSES:
        raise InputError(
            f"A text needs from 2 to {MAX_CLASSES:,} different characters, not {seen.sum():,}."
        )
    return tuple(map(chr, np.flatnonzero(seen)))


def tokens(codes: Codes, symbols: Sequence[str]) -> NDArray[np.signedinteger]:
    """Returns each character's index in `symbols`, or -1 for an unknown character.

    The result has the narrowest signed type that fits, because uint8 would be taken for pixels.
    """
    table = np.full(sys.maxunicode + 1, -1, np.min_scalar_type(-len(symbols)))
    table[list(map(ord, symbols))] = np.arange(len(symbols))
    return table[codes]


def next_character(windows: Codes, following: NDArray[Any]) -> tuple[Windows, Labels]:
    """Returns the inputs and targets, with a class for each character that occurs in either."""
    nexts = next_codes(following)
    symbols = symbols_in(windows, nexts)
    return Windows(tokens(windows, symbols)), Labels(symbols, tokens(nexts, symbols))
