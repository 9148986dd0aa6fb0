"""Shows progress as a bar on a terminal, or as an occasional line in a log."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import TypeVar

T = TypeVar("T")

_LIVE_SECONDS, _LOG_SECONDS = 0.1, 10


def duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(min(seconds, timedelta.max.total_seconds() / 2)))


class Progress:
    """Counts finished work, estimates the time left, and redraws at most every `gap` seconds."""

    def __init__(self, total: int, done: int, draw: Callable[[int, str], None], gap: float) -> None:
        self._total, self._before, self._draw, self._gap = total, done, draw, gap
        self._made = 0.0
        self._began, self._drawn_at = time.monotonic(), -math.inf

    def advance(self, amount: float = 1, note: str = "", seconds: float | None = None) -> None:
        """Adds `amount` to the finished work.

        Give the `seconds` that this amount took to keep start-up time out of the estimate.
        """
        now = time.monotonic()
        if not self._made and seconds is not None:
            self._began = now - seconds
        self._made += amount
        left = max(0, round(self._total - self._before - self._made, 6))
        if self._made and (now - self._drawn_at >= self._gap or not left):
            self._drawn_at = now
            eta = duration((now - self._began) / self._made * left)
            self._draw(int(self._total - left), f"{eta} left  {note}".strip())


@contextmanager
def progress_bar(title: str, total: int, done: int = 0, shown: bool = True) -> Iterator[Progress]:
    """Yields a `Progress` that draws on standard error, starting at `done` out of `total`."""
    if not shown:
        yield Progress(total, done, lambda *_: None, math.inf)
        return
    from rich import progress as rich
    from rich.console import Console

    # Without ipywidgets, rich can draw no bar in a notebook, which then gets the lines of a log.
    as_notebook = None if find_spec("ipywidgets") else False
    console = Console(stderr=True, highlight=False, markup=False, force_jupyter=as_notebook)
    live = console.is_terminal or console.is_jupyter
    heading, note = (
        rich.TextColumn(f"{{task.fields[{n}]}}", markup=False) for n in ("title", "note")
    )
    columns = heading, rich.MofNCompleteColumn(), rich.BarColumn(20), note
    # Drawn between steps of the work, since a thread of its own would compete with it.
    with rich.Progress(*columns, console=console, auto_refresh=False, disable=not live) as bar:
        task = bar.add_task("", total=total, completed=done, title=title, note="")

        def draw(count: int, text: str) -> None:
            if live:
                bar.update(task, completed=count, note=text, refresh=True)
            else:
                console.print(f"{title} {count}/{total}  {text}", soft_wrap=True)

        yield Progress(total, done, draw, _LIVE_SECONDS if live else _LOG_SECONDS)


def tracked(parts: Sequence[T], title: str, shown: bool) -> Iterator[T]:
    """Yields each of `parts`, and advances a progress bar after each one."""
    with progress_bar(title, len(parts), shown=shown) as progress:
        for part in parts:
            yield part
            progress.advance()
