"""Reads text, and turns it into windows of tokens for predicting the character after each window.

This module also detects test windows that overlap training windows.
"""

import io
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.encoder import MAX_CLASSES, Categories, Characters, Encoder
from fewsync.data.files import check_memory, read_plain, reading, wrong_encoding
from fewsync.data.holdout import in_client_order
from fewsync.data.notes import counted
from fewsync.data.options import ReadOptions
from fewsync.data.partition import rows_by_owner
from fewsync.data.raw import Labels, RunningText, Windows
from fewsync.data.splits import Indices, Owners, Splits

Codes = NDArray[np.unsignedinteger]
"""Unicode code points, in the narrowest type that holds them."""

WINDOW = 80
# Neighbouring windows are nearly the same, so more would only slow every evaluation.
MAX_TEST_WINDOWS = 10_000
# A shorter passage than this recurs by chance.
_MIN_PASSAGE_LENGTH = 16


def read_text(source: Path | dict[str, Path], options: ReadOptions) -> RunningText:
    """Reads a text file, or a dict from client names to text files."""
    path = source if isinstance(source, Path) else next(iter(source.values()))
    because = f"{path.name} is read as running text (a table's name ends in .csv or .tsv)"
    options.allow_only("encoding", because=because)
    options.check_one_encoding()
    if isinstance(source, Path):
        return RunningText(text_in(path, options.encoding))
    texts = {name: text_in(source[name], options.encoding) for name in in_client_order(source)}
    clients = [(name, len(text)) for name, text in texts.items()]
    note = f"Each of {len(texts):,} files is a client."
    return RunningText("".join(texts.values()), None, [note] * (len(texts) > 1), clients)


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

    If there is no test text, the end of each client's text is used for testing. No window spans a
    cut.
    """
    if options.task == "regression":
        options.refuse("task", because="the targets are characters")
    options.refuse("max_clients", because="running text is always read whole")
    passages, origin = _passages(text, options)
    warnings = []
    if isinstance(known := options.known_target, Categories) and known.partial:
        whole = text.train + (text.test or "")
        unlisted = dict.fromkeys(map(ord, set(whole).difference(known.labels)))
        passages = [(a.translate(unlisted), b.translate(unlisted)) for a, b in passages]
        if count := len(whole) - sum(len(a) + len(b) for a, b in passages):
            warnings.append(f"Left out {counted(count, 'character')} that the schema lacks.")
    names = tuple(name for name, _ in text.clients)
    for name, (train, test) in zip(names or [""], passages, strict=True):
        if min(len(train), len(test)) <= WINDOW:
            raise InputError(
                f"The text{f' of {name}' if name else ''} is too short: training and testing each "
                f"need more than {WINDOW} characters, and have {len(train):,} and {len(test):,}."
            )
    # One text's windows are views here, but are copied when they are shared among clients.
    check_memory((sum(len(train) for train, _ in passages), WINDOW), item_bytes=1)
    codes = [(code_points(train), code_points(test)) for train, test in passages]
    symbols = symbols_in(*chain(*codes))
    if isinstance(known, Categories):
        if options.known_inputs != Characters((WINDOW,)):
            raise InputError(f"Running text is always cut into windows of {WINDOW} characters.")
        symbol_indices(symbols, known)  # Raises an error for an unknown character.
        symbols = tuple(map(str, known.labels))
    training = [_windows(tokens(train, symbols), len(train)) for train, _ in codes]
    testing = [_windows(tokens(test, symbols), MAX_TEST_WINDOWS) for _, test in codes]
    train_pair, test_pair = _joined(training), _joined(testing)
    notes = (
        *text.notes,
        *warnings,
        f"Running text of {len(symbols):,} different characters.",
        f"Inputs: windows of {WINDOW} characters; the target is the next one.",
        f"Examples: {len(train_pair[1]):,} for training, and {len(test_pair[1]):,} for testing "
        f"spread evenly over {origin}.",
    )
    encoder = Encoder(Characters((WINDOW,)), known or Categories("", symbols))
    owners = Owners(names, _owners(training), _owners(testing)) if names else None
    splits = Splits(train_pair, test_pair, len(symbols), "lstm", symbols, owners, notes, encoder)
    return replace(splits, warnings=tuple(warnings))


def _passages(text: RunningText, options: ReadOptions) -> tuple[list[tuple[str, str]], str]:
    """Returns each client's training and test text, and a phrase for the notes on the latter."""
    if text.test is not None:
        options.refuse("test_share", because="the data has a test set of its own")
        return [(text.train, text.test)], "the test text"
    passages, start = [], 0
    for _, length in text.clients or [("", len(text.train))]:
        end = start + length
        cut = end - round(options.test_share * length)
        passages.append((text.train[start:cut], text.train[cut:end]))
        start = end
    return (
        passages,
        f"the last {options.test_share * 100:g}% of {'each' if text.clients else 'the'} text",
    )


def _joined(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    if len(pairs) == 1:
        return pairs[0]
    windows, following = zip(*pairs, strict=True)
    return torch.cat(windows), torch.cat(following)


def _owners(pairs: list[tuple[Tensor, Tensor]]) -> Indices:
    return np.repeat(np.arange(len(pairs)), [len(following) for _, following in pairs])


def symbol_indices(symbols: Sequence[str], known: Categories) -> NDArray[np.signedinteger]:
    """Returns each character's index among the known ones, or -1 if a partial list lacks it."""
    indices = tokens(code_points("".join(symbols)), list(map(str, known.labels)))
    if indices.min() < 0 and not known.partial:
        raise InputError(
            f"The text has {symbols[int(indices.argmin())]!r}, which is no known character. "
            "Remove it, or use a schema that lists it."
        )
    return indices


def _windows(indices: NDArray[Any], most: int) -> tuple[Tensor, Tensor]:
    """Returns up to `most` evenly spread windows, and the character after each."""
    text, stride = torch.from_numpy(indices), -(-(len(indices) - WINDOW) // most)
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
