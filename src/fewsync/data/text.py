"""Reads text, and turns it into windows of tokens for predicting the character after each window.

This module also detects test windows that overlap training windows.
"""

import io
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.encoder import MAX_CLASSES, Categories, Characters, Encoder
from fewsync.data.files import check_memory, read_plain, reading, wrong_encoding
from fewsync.data.notes import counted
from fewsync.data.options import ReadOptions
from fewsync.data.partition import rows_by_owner
from fewsync.data.raw import Labels, RunningText, Windows
from fewsync.data.splits import Owners, Splits

Codes = NDArray[np.unsignedinteger]
"""Unicode code points, in the narrowest type that holds them."""

WINDOW = 80
# Neighbouring windows are nearly the same, so more would only slow every evaluation.
MAX_TEST_WINDOWS = 10_000
# A shorter passage than this recurs by chance.
_MIN_PASSAGE_LENGTH = 16


def read_text(path: Path, options: ReadOptions) -> RunningText:
    because = f"{path.name} is read as running text (a table's name ends in .csv or .tsv)"
    options.allow_only("encoding", because=because)
    options.check_one_encoding()
    return RunningText(text_in(path, options.encoding))


def text_in(path: Path, encoding: str | None) -> str:
    with reading(path):
        content = io.BytesIO(read_plain(path))
        try:
            return io.TextIOWrapper(content, encoding or "utf-8").read().removeprefix("\ufeff")
        except UnicodeError:
            raise wrong_encoding(encoding, "UTF-8") from None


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


def cut_into_windows(text: RunningText, options: ReadOptions) -> Splits:
    """Cuts running text into training and test windows, each with the next character as target.

    If there is no test text, the end of the text is used for testing. No window spans the cut.
    """
    if options.task == "regression":
        options.refuse("task", because="the targets are characters")
    options.refuse("max_clients", because="running text has no natural clients")
    train, test = text.train, text.test
    if test is None:
        cut = len(train) - round(options.test_share * len(train))
        train, test = train[:cut], train[cut:]
        origin = f"the last {options.test_share * 100:g}% of the text"
    else:
        options.refuse("test_share", because="the data has a test set of its own")
        origin = "the test text"
    warnings = []
    if isinstance(known := options.known_target, Categories) and known.partial:
        unlisted = dict.fromkeys(map(ord, set(train + test).difference(known.labels)))
        length = len(train) + len(test)
        train, test = train.translate(unlisted), test.translate(unlisted)
        if count := length - len(train) - len(test):
            warnings.append(
                f"Left out {counted(count, 'character')} that the schema does not list."
            )
    if min(len(train), len(test)) <= WINDOW:
        raise InputError(
            f"The text is too short: training and testing each need more than {WINDOW} "
            f"characters, and have {len(train):,} and {len(test):,}."
        )
    # The windows are views here, but are copied when they are shared among clients.
    check_memory((len(train), WINDOW), item_bytes=1)
    codes = code_points(train), code_points(test)
    symbols = symbols_in(*codes)
    if isinstance(known, Categories):
        if options.known_inputs != Characters((WINDOW,)):
            raise InputError(f"Running text is always cut into windows of {WINDOW} characters.")
        symbol_indices(symbols, known)  # Raises an error for an unknown character.
        symbols = tuple(map(str, known.labels))
    training, testing = (torch.from_numpy(tokens(part, symbols)) for part in codes)
    stride = -(-(len(test) - WINDOW) // MAX_TEST_WINDOWS)
    train_pair, test_pair = _windows(training, stride=1), _windows(testing, stride)
    notes = (
        *text.notes,
        *warnings,
        f"Running text of {len(symbols):,} different characters.",
        f"Inputs: windows of {WINDOW} characters; the target is the next one.",
        f"Examples: {len(train_pair[1]):,} for training, and {len(test_pair[1]):,} for testing "
        f"spread evenly over {origin}.",
    )
    encoder = Encoder(Characters((WINDOW,)), known or Categories("", symbols))
    splits = Splits(train_pair, test_pair, len(symbols), "lstm", symbols, None, notes, encoder)
    return replace(splits, warnings=tuple(warnings))


def symbol_indices(symbols: Sequence[str], known: Categories) -> NDArray[np.signedinteger]:
    """Returns each character's index among the known ones, or -1 if a partial list lacks it."""
    indices = tokens(code_points("".join(symbols)), list(map(str, known.labels)))
    if indices.min() < 0 and not known.partial:
        raise InputError(
            f"The text has {symbols[int(indices.argmin())]!r}, which is no known character. "
            "Remove it, or use a schema that lists it."
        )
    return indices


def _windows(text: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    return text[:-1].unfold(0, WINDOW, stride), text[WINDOW::stride].long()


def overlap_notes(train: NDArray[Any], test: NDArray[Any], owners: Owners | None) -> list[str]:
    """Returns a warning if test windows were cut from the same passages as training windows."""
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
    """Returns whether half of the first, middle or last test window occurs in a training window.

    A random split shows in nearly any test window. A cut with no gap shows in the first or the
    last.
    """
    length = max(test.shape[1] // 2, _MIN_PASSAGE_LENGTH)
    if not len(test) or length >= test.shape[1]:
        return False
    text, probes = train.tobytes(), test[[0, len(test) // 2, -1]]
    return any(half.tobytes() in text for half in (*probes[:, :length], *probes[:, -length:]))
