"""The versions of the package and of what it stores."""

from fewsync.core.errors import InputError

__version__ = "0.2.0"
FORMAT = 2


def check_format(version: int, what: object) -> None:
    if version > FORMAT:
        raise InputError(
            f"{what} has format {version}, and this fewsync reads up to {FORMAT}. Upgrade fewsync."
        )
