"""The version of the package, and the version of the format of its stored files."""

from fewsync.core.errors import InputError

__version__ = "0.2.0"
FORMAT = 2


def check_format(version: int, what: object) -> None:
    """Raises `InputError` if `what` is stored in a newer format than this release can read."""
    if version > FORMAT:
        raise InputError(
            f"{what} has format {version}, and this fewsync reads up to {FORMAT}. Upgrade fewsync."
        )
