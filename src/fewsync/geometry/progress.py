"""A progress bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from rich.console import Console
from rich.progress import Progress

Advance: TypeAlias = Callable[[float], None]
"""Is told the share of one model's work that has just been done."""

_LOG_SECONDS = 10


@contextmanager
def progress_bar(title: str, models: int, shown: bool) -> Iterator[Advance]:
    console = Console(stderr=True, highlight=False)
    live = console.is_terminal or console.is_jupyter
    with Progress(console=console, refresh_per_second=2, disable=not (shown and live)) as bar:
        task, logged_at = bar.add_task(title, total=models), -float("inf")

        def advance(share: float) -> None:
            nonlocal logged_at
            bar.advance(task, share)
            if shown and not live and time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                console.print(f"{title}: {bar.tasks[0].percentage:.0f}%")

        yield advance
        bar.update(task, completed=models)  # The shares may add up to a hair under it.
