"""How the command ends when it cannot go on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from fewsync.core.errors import FewsyncError, InputError


def say(text: str, *, err: bool = False) -> None:
    """Print, but under `torchrun` on rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        typer.echo(text, err=err)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """Exit with 2 for bad input and 1 for a failure, with one message and no traceback."""
    try:
        yield
    except (FewsyncError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from error
