"""Running text, cut into windows for predicting the next character."""

import io
from pathlib import Path

import torch
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.assembly.characters import code_points, symbols_in, tokens
from fewsync.data.assembly.request import Request
from fewsync.data.encoder import Categories, Characters, Encoder
from fewsync.data.files import check_memory, read_plain, reading, wrong_encoding
from fewsync.data.splits import Splits

WINDOW = 80
# Neighbouring windows are nearly the same, so more would only slow every evaluation.
MAX_TEST_WINDOWS = 10_000


def read_text(path: Path, request: Request) -> Splits:
    request.refuse_columns(
        because=f"{path.name} is read as running text (a table's name ends in .csv or .tsv)"
    )
    request.refuse("sheet", "header", because=f"{path.name} is read as running text")
    return windows_of(text_in(path, request.encoding), None, request)


def text_in(path: Path, encoding: str | None) -> str:
    with reading(path):
        content = io.BytesIO(read_plain(path))
        try:
            return io.TextIOWrapper(content, encoding or "utf-8").read().removeprefix("\ufeff")
        except UnicodeError:
            raise wrong_encoding(encoding, "UTF-8") from None


def windows_of(train: str, test: str | None, request: Request) -> Splits:
    """Without a `test` text, the end of `train` is cut off as one. No window spans the cut."""
    request.refuse_regression(because="the targets are characters")
    request.refuse("max_clients", because="running text has no natural clients")
    if test is None:
        cut = len(train) - round(request.test_share * len(train))
        train, test = train[:cut], train[cut:]
        origin = f"the last {request.test_share * 100:g}% of the text"
    else:
        request.refuse("test_share", because="the data has a test set of its own")
        origin = "the test text"
    if min(len(train), len(test)) <= WINDOW:
        raise InputError(
            f"The text is too short: training and testing each need more than {WINDOW} "
            f"characters, and have {len(train):,} and {len(test):,}."
        )
    # The windows are views here, but are copied when they are shared among clients.
    check_memory((len(train), WINDOW), item_bytes=1)
    codes = code_points(train), code_points(test)
    symbols = symbols_in(*codes)
    training, testing = (torch.from_numpy(tokens(part, symbols)) for part in codes)
    stride = -(-(len(test) - WINDOW) // MAX_TEST_WINDOWS)
    train_pair, test_pair = _windows(training, stride=1), _windows(testing, stride)
    notes = (
        f"Running text of {len(symbols):,} different characters.",
        f"Inputs: windows of {WINDOW} characters; the target is the next one.",
        f"Examples: {len(train_pair[1]):,} for training, and {len(test_pair[1]):,} for testing "
        f"spread evenly over {origin}.",
    )
    encoder = Encoder(Characters((WINDOW,)), Categories("", symbols))
    return Splits(train_pair, test_pair, len(symbols), "lstm", symbols, None, notes, encoder)


def _windows(text: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    return text[:-1].unfold(0, WINDOW, stride), text[WINDOW::stride].long()
