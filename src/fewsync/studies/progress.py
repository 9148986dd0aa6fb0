"""Progress through the parts of a study."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

_LOG_SECONDS = 5


def tracked(parts: Sequence[T], title: str, shown: bool) -> Iterator[T]:
    """`parts`, with a bar on a terminal and a line now and then in a log."""
    console = Console(stderr=True, highlight=False)
    if shown and (console.is_terminal or console.is_jupyter):
        yield from track(parts, title, console=console, transient=True)
        return
    logged_at = -math.inf
    for number, part in enumerate(parts, 1):
        if shown and time.monotonic() - logged_at > _LOG_SECONDS:
            logged_at = time.monotonic()
            console.print(f"{title}: part {number} of {len(parts)}")
        yield part
