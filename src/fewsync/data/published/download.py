"""Downloads a data set's official files into the user's cache."""

from collections.abc import Mapping
from pathlib import Path

import pooch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from fewsync.core.errors import InputError
from fewsync.core.files import cache_folder

_TIMEOUT_SECONDS = 30


def download(name: str, base_url: str, sha256: Mapping[str, str]) -> Path:
    """Downloads any missing or damaged files, and returns the folder that holds them all."""
    folder = cache_folder() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {folder}: {error.strerror}. Set FEWSYNC_CACHE to a writable folder."
        ) from error
    for file_name, checksum in sha256.items():
        url = f"{base_url}/{file_name}"
        try:
            pooch.retrieve(url, f"sha256:{checksum}", file_name, folder, downloader=_fetch)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot download {url}: {_cause(error)}. If you have a copy of {name}, "
                "give its folder or archive with --data (in Python, as `path`)."
            ) from error
    return folder


def _cause(error: Exception) -> str:
    if not isinstance(error, OSError):
        return "what arrived does not match the published checksum"
    # The HTTP client wraps a plain cause, such as "Connection refused", in several layers.
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    return str(cause)


def _fetch(url: str, target: str, owner: object) -> None:
    columns = url.rpartition("/")[2], BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        fetch = pooch.HTTPDownloader(_Bar(progress), chunk_size=2**16, timeout=_TIMEOUT_SECONDS)
        fetch(url, target, owner)


class _Bar:
    """A Rich progress bar with the interface of tqdm's, which is what pooch drives."""

    def __init__(self, progress: Progress) -> None:
        self.total = 0
        self._progress = progress
        self._task = progress.add_task("", total=None)

    def update(self, size: int) -> None:
        self._progress.update(self._task, advance=size, total=self.total or None)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.stop()
