"""Files that are whole or absent, whenever the process dies, and folders with one user."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from fewsync.core.errors import FewsyncError, InputError


def cache_folder() -> Path:
    given = os.environ.get("FEWSYNC_CACHE")
    return Path(given or platformdirs.user_cache_dir("fewsync")).expanduser()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and hold it against other processes. The system frees it if this one dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another process is using {folder}.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}") from error
    try:
        yield
    finally:
        lock.release()


def replace_text(path: Path, text: str) -> None:
    replace_file(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make the file under another name, and move it into place once it is on disk."""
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
