"""The names of a run's files, and one way to say that a file is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewsync.core.errors import InputError

CHECKPOINT = "checkpoint.safetensors"
CLIENT_LEDGER = "client-ledger.jsonl"
CONFIG = "config.toml"
ENCODER = "encoder.json"
HEADER = "run.json"
HISTORY = "metrics.jsonl"
LEDGER = "privacy-ledger.txt"
MODEL = "model.safetensors"
OUTCOME = "outcome.json"
PRIVATE = "private"
TENSORBOARD = "tensorboard"

_MAX_FILE_BYTES = 1 << 30


@contextmanager
def blamed_on(place: object) -> Iterator[None]:
    """Turns errors from reading or parsing a file into an `InputError` that names `place`."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {place}: {error.strerror}.") from error
    except KeyError as error:
        raise InputError(f"{place} is damaged: {error} is missing.") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{place} is damaged: {error}") from error


@contextmanager
def settings_in(path: Path) -> Iterator[None]:
    """Adds `path` to the message of an `InputError` about a setting that the file stores."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def check_size(path: Path) -> None:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 GiB, which is more than fewsync reads.")
