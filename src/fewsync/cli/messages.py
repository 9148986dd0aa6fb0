"""What the command prints, and how it exits after an error or an interrupt."""

import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import typer

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.launch import is_first_rank


def say(text: str, *, err: bool = False) -> None:
    """Prints `text`. Under `torchrun`, only rank 0 prints."""
    if is_first_rank():
        typer.echo(text, err=err)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """Prints an expected error as one message, without a traceback, and exits.

    The exit code is 2 for bad input, and 1 for any other failure.
    """
    try:
        yield
    except (FewsyncError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from error


@contextmanager
def interruptible(hint: Callable[[], str]) -> Iterator[None]:
    """On Ctrl-C or a scheduler's SIGTERM, prints the `hint` on how to carry on, and exits."""
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        say(f"Interrupted.{hint()}", err=True)
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, handler)


def resumable(
    command: str, folder: Path, has_begun: Callable[[], bool]
) -> AbstractContextManager[None]:
    """Returns an `interruptible` context whose hint says how to resume from `folder`."""
    hint = f" Carry on with: fewsync {command} --resume {shlex.quote(str(folder))}"
    return interruptible(lambda: hint if has_begun() else "")
