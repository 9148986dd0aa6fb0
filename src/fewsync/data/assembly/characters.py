"""Text as numbers, for predicting the character that follows a window."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.assembly.inputs import Inputs, MakeInputs
from fewsync.data.assembly.targets import MAX_CLASSES, Targets
from fewsync.data.encoder import Characters
from fewsync.data.files import check_memory
from fewsync.data.partition import Indices, rows_by_owner
from fewsync.data.splits import Owners

Codes = NDArray[np.unsignedinteger]
"""Unicode code points, in the narrowest type that holds them."""

# A shorter passage than this recurs by chance.
_SHORTEST_PASSAGE = 16


def code_points(text: str) -> Codes:
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    return codes.astype(np.min_scalar_type(codes.max(initial=0)))


def window_codes(windows: Sequence[str]) -> Codes:
    """A row for each of some strings of one length."""
    lengths = set(map(len, windows))
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(
            "Predicting the next character needs windows of one length, "
            f"but these have from {min(lengths):,} to {max(lengths):,} characters."
        )
    return code_points("".join(windows)).reshape(len(windows), -1)


def next_codes(targets: NDArray[Any]) -> Codes:
    if targets.ndim != 1 or not all(
        isinstance(y, str) and len(y) == 1 for y in set(targets.tolist())
    ):
        raise InputError(
            "Text is read only for predicting its next character, "
            "so every target must be one character."
        )
    return targets.astype("U1").view(np.uint32)


def symbols_in(*texts: Codes) -> tuple[str, ...]:
    seen = np.zeros(sys.maxunicode + 1, np.bool_)
    for codes in texts:
        seen[codes] = True
    if not 2 <= seen.sum() <= MAX_CLASSES:
        raise InputError(
            f"A text needs from 2 to {MAX_CLASSES:,} different characters, not {seen.sum():,}."
        )
    return tuple(map(chr, np.flatnonzero(seen)))


def tokens(codes: Codes, symbols: Sequence[str]) -> NDArray[np.signedinteger]:
    """Indices into `symbols`, or -1, in the narrowest signed type: uint8 would mean pixels."""
    table = np.full(sys.maxunicode + 1, -1, np.min_scalar_type(-len(symbols)))
    table[list(map(ord, symbols))] = np.arange(len(symbols))
    return table[codes]


def from_tokens(windows: NDArray[np.signedinteger]) -> MakeInputs:
    def make(train: Indices, test: Indices) -> Inputs:
        check_memory((len(train) + len(test), windows.shape[1]), windows.itemsize)
        note = f"windows of {windows.shape[1]:,} characters; the target is the next one."
        training, testing = torch.from_numpy(windows[train]), torch.from_numpy(windows[test])
        return Inputs(training, testing, "lstm", note, Characters(windows.shape[1:]))

    return make


def next_character(windows: Codes, following: NDArray[Any]) -> tuple[MakeInputs, Targets]:
    """Inputs and targets over the characters that occur in either."""
    nexts = next_codes(following)
    symbols = symbols_in(windows, nexts)
    return from_tokens(tokens(windows, symbols)), Targets(tokens(nexts, symbols), symbols)


def overlap_notes(train: NDArray[Any], test: NDArray[Any], owners: Owners | None) -> list[str]:
    """A caution if test windows were cut from the same passages as training windows."""
    if owners is None:
        owners = Owners(("",), np.zeros(len(train), np.int64), np.zeros(len(test), np.int64))
    count = len(owners.names)
    rows = zip(rows_by_owner(owners.train, count), rows_by_owner(owners.test, count), strict=True)
    found = sum(_overlaps(train[training], test[testing]) for training, testing in rows)
    if not found:
        return []
    where = f", in {found:,} of {count:,} clients" if count > 1 else ""
    return [
        f"Test windows overlap training windows{where}, which flatters test scores. "
        "Split by user, or leave a window's length between training and test text."
    ]


def _overlaps(train: NDArray[Any], test: NDArray[Any]) -> bool:
    """Whether half of a test window occurs in training.

    A split at random shows in nearly any test window, and a cut with no gap in the first or last.
    """
    length = max(test.shape[1] // 2, _SHORTEST_PASSAGE)
    if not len(test) or length >= test.shape[1]:
        return False
    text, probes = train.tobytes(), test[[0, len(test) // 2, -1]]
    return any(half.tobytes() in text for half in (*probes[:, :length], *probes[:, -length:]))
