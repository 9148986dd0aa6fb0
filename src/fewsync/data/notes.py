"""Helps to word errors, and the notes on how data was read."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fewsync.core.errors import InputError


def listing(names: Sequence[str], most: int = 6) -> str:
    """Returns the first `most` names, quoted, followed by a count of the others."""
    shown = ", ".join(map(reprlib.repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    """Returns a phrase such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def with_warning(warning: str) -> Iterator[None]:
    """Puts `warning` in front of the message of any `InputError`.

    The warning says that a table's header may be data, which is then the error's likely cause.
    """
    try:
        yield
    except InputError as error:
        if warning in str(error):
            raise
        raise InputError(f"{warning} {error}") from None
