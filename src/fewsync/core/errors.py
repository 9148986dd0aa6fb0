"""The errors that fewsync raises on purpose. The command prints them without a traceback."""

import difflib
from collections.abc import Iterable

_LISTED = 60


class FewsyncError(Exception):
    """Something that the user can put right, described in one message.

    It is the base of `InputError`, `DivergedError` and `SyncError`.
    """


class InputError(FewsyncError, ValueError):
    """A setting, a model, a data set or a file cannot be used as given.

    Examples:
        >>> import fewsync
        >>> try:
        ...     fewsync.algorithm("fedavgg")
        ... except fewsync.InputError as error:
        ...     print(error)
        Unknown algorithm 'fedavgg'. Did you mean 'fedavg'?
    """


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """The error for a misspelt name: it offers the nearest valid one, or else all of them."""
    choices = sorted(valid)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        hint = f"Did you mean {by_lower_case[nearest[0]]!r}?"
    else:
        more = f" and {len(choices) - _LISTED:,} more" if len(choices) > _LISTED else ""
        hint = f"Choose from: {', '.join(choices[:_LISTED])}{more}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
