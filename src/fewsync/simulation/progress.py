"""A progress bar on a terminal, and a line now and then in a log."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from fewsync.simulation.result import Record

_SHOWN = ("train_loss", "validation_loss", "test_loss", "test_accuracy")


@contextmanager
def progress_bar(done: int, rounds: int) -> Iterator[Callable[[Record], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True, highlight=False)
    live = console.is_terminal or console.is_jupyter
    columns = "round", MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}")
    latest: Record = {}
    began = shown_at = -math.inf

    # Drawn between rounds, since a thread of its own would compete with training.
    with Progress(*columns, console=console, auto_refresh=False, disable=not live) as bar:
        task = bar.add_task("", total=rounds, completed=done)

        def show(record: Record) -> None:
            nonlocal began, shown_at
            now, number = time.monotonic(), record["round"]
            if not latest:  # Time spent on starting up would spoil the first estimates.
                began = now - record["seconds"]
            latest.update(record)
            if now - shown_at < (0.1 if live else 10) and number < rounds:
                return
            shown_at = now
            left = timedelta(seconds=round((now - began) / (number - done) * (rounds - number)))
            names = [name for name in _SHOWN if name in latest]
            figures = [f"{name.replace('_', ' ')} {latest[name]:.3f}" for name in names]
            text = "  ".join([f"{left} left", *figures[:1], *figures[1:][-1:]])
            if live:
                bar.update(task, completed=number, description=text, refresh=True)
            else:
                console.print(f"round {number}/{rounds}  {text}", soft_wrap=True)

        yield show
