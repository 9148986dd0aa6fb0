"""Keeps decoded arrays in the user's cache folder. If the cache fails, data is decoded again."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import FewsyncError
from fewsync.core.files import cache_folder, replace_file
from fewsync.core.progress import tracked
from fewsync.core.version import __version__
from fewsync.data.files import File, reading

Decoded = dict[str, NDArray[Any]]
_MIN_ITEMS_FOR_PROGRESS = 20
# Increase this number whenever a decoder changes what it stores.
_REVISION = 1

Item = TypeVar("Item")

# Smaller sources decode in a moment, so caching them would only litter the folder.
MIN_SOURCE_BYTES = 2**20

logger = logging.getLogger("fewsync")


def cached(name: str, files: Sequence[File], decode: Callable[[], Decoded]) -> Decoded:
    """Returns the result of `decode()`, from the cache if `files` have not changed.

    The cache keeps one entry for each `name`, and replaces the entry when the files change.
    """
    stamp, size = _stamp(files)
    if files and size < MIN_SOURCE_BYTES:
        return decode()
    from filelock import FileLock

    path = cache_folder() / "decoded" / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.npz"
    with ExitStack() as stack:
        try:
            # The entries are copies of the user's data, so no one else may enter the folder.
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.chmod(0o700)
            # Runs that start together wait for the first to decode.
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        except OSError as error:
            _report(f"Cannot write {path}: {error}", warns=bool(files))
        else:
            arrays = _load(path, stamp)
            if arrays is None:
                arrays = decode()
                _save(path, stamp, arrays, warns=bool(files))
            return arrays
    return decode()


def with_progress(items: Sequence[Item], description: str) -> Iterator[Item]:
    """Iterates over `items`, with a progress bar if there are many."""
    return tracked(items, description, shown=len(items) >= _MIN_ITEMS_FOR_PROGRESS)


def _stamp(files: Iterable[File]) -> tuple[str, int]:
    """Returns a digest that changes with the files or the decoder, and the files' size in bytes."""
    digest, total = hashlib.sha256(f"{__version__} {_REVISION}".encode()), 0
    for file in files:
        digest.update(os.fsencode(file.path))
        with reading(file.path):
            if file.stored_in is None:
                content = file.read()
                total += len(content)
                digest.update(content)
            else:
                status = file.stored_in.stat()
                total += status.st_size
                # Include ctime because, unlike mtime, it cannot be set back.
                digest.update(f"{status.st_size, status.st_mtime_ns, status.st_ctime_ns}".encode())
    return digest.hexdigest(), total


def _load(path: Path, stamp: str) -> Decoded | None:
    # The zip's checksums detect a damaged entry, but NumPy may then raise nearly any error.
    with suppress(Exception), path.open("rb") as file, np.load(file, allow_pickle=False) as entry:
        if entry["stamp"] == stamp:
            return {key: entry[key] for key in entry.files if key != "stamp"}
    return None


def _save(path: Path, stamp: str, arrays: dict[str, Any], warns: bool) -> None:
    try:
        replace_file(path, lambda partial: np.savez(partial, stamp=stamp, **arrays))
        path.chmod(0o600)
    except (FewsyncError, OSError) as error:
        _report(str(error), warns)


def _report(failure: str, warns: bool) -> None:
    line = "%s. The data will be decoded again next time; FEWSYNC_CACHE moves the cache."
    logger.log(logging.WARNING if warns else logging.INFO, line, failure)
