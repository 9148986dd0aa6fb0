"""The errors that fewsync raises on purpose. The command prints them without a traceback."""

import difflib
from collections.abc import Iterable

_LISTED = 60


class FewsyncError(Exception):
    """The base class of `InputError`, `DivergedError` and `SyncError`.

    Each of these errors describes, in one message, a problem that you can put right.
    """


class InputError(FewsyncError, ValueError):
    """Raised when a setting, a model, a data set or a file cannot be used as given.

    Examples:
        >>> import fewsync
        >>> try:
        ...     fewsync.algorithm("fedavgg")
        ... except fewsync.InputError as error:
        ...     print(error)
        Unknown algorithm 'fedavgg'. Did you mean 'fedavg'?
    """


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """Returns an error that suggests the valid name nearest to `name`, or lists the valid names."""
    choices = sorted(valid)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        hint = f"Did you mean {by_lower_case[nearest[0]]!r}?"
    else:
        more = f" and {len(choices) - _LISTED:,} more" if len(choices) > _LISTED else ""
        hint = f"Choose from: {', '.join(choices[:_LISTED])}{more}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
