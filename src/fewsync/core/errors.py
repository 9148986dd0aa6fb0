"""The errors that fewsync raises on purpose. The command prints them without a traceback."""

import difflib
from collections.abc import Iterable


class FewsyncError(Exception):
    """Something that the user can put right, described in one message."""


class InputError(FewsyncError, ValueError):
    """A setting, a model, a data set or a file cannot be used as given."""


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """The error for a misspelt name: it offers the nearest valid one, or else all of them."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
