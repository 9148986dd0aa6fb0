"""Wording for the notes on how data was read, and for errors."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fewsync.core.errors import InputError


def listing(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(map(reprlib.repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def doubting(doubt: str) -> Iterator[None]:
    """Add to any error a doubt about a table's header, which is then its likely cause."""
    try:
        yield
    except InputError as error:
        if doubt in str(error):
            raise
        raise InputError(f"{doubt} {error}") from None
