"""Atomic file writes, which survive a killed process, and locks on folders."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import platformdirs

from fewsync.core.errors import FewsyncError, InputError


def cache_folder() -> Path:
    """Returns the folder that `FEWSYNC_CACHE` names, or else fewsync's usual cache folder."""
    given = os.environ.get("FEWSYNC_CACHE")
    return Path(given or platformdirs.user_cache_dir("fewsync")).expanduser()


class BusyError(InputError):
    """Raised when another process holds the lock on a folder."""


@contextmanager
def locked(folder: Path, name: str = ".lock", seconds: float = 0) -> Iterator[None]:
    """Creates `folder`, and locks its file `name` against other processes.

    It waits for the lock for `seconds`, or for ever if that is negative. The operating system
    releases the lock if this process dies.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(folder / name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=seconds)
    except Timeout as error:
        raise BusyError(f"Another process is using {folder}.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def present_in(folder: Path) -> Iterator[bool]:
    """Marks this process as working in `folder`, and yields whether any other process is too.

    Each process holds the first free one of some numbered locks. Two processes must not enter this
    at the same moment, so call it under another lock.
    """
    taken = set()
    for path in folder.glob(".present-*.lock"):
        try:
            with locked(folder, path.name):
                pass
        except BusyError:
            taken.add(path.name)
    free = next(name for n in count() if (name := f".present-{n}.lock") not in taken)
    with locked(folder, free):
        yield bool(taken)


def replace_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, in UTF-8."""
    replace_file(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Writes a file atomically.

    `write` creates it at a temporary path, and the file is moved to `path` once it is on disk.
    """
    from safetensors import SafetensorError

    # A folder, because safetensors writes temporary files of its own, which a kill would strand.
    staging = path.with_name(f".{path.name}.partial")
    partial = staging / path.name
    try:
        staging.mkdir(exist_ok=True)
        write(partial)
        partial.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise FewsyncError(f"Cannot write {path}: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
