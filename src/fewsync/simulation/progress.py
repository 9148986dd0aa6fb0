"""A run's progress, with its latest figures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fewsync.core.progress import progress_bar
from fewsync.runs.folder import Record

_SHOWN = ("train_loss", "validation_loss", "test_loss", "test_accuracy")


@contextmanager
def round_progress(done: int, rounds: int) -> Iterator[Callable[[Record], None]]:
    latest: Record = {}

    def show(record: Record) -> None:
        latest.update(record)
        figures = [f"{n.replace('_', ' ')} {latest[n]:.3f}" for n in _SHOWN if n in latest]
        note = "  ".join([*figures[:1], *figures[1:][-1:]])
        progress.advance(1, note, record["seconds"])

    with progress_bar("round", rounds, done) as progress:
        yield show
