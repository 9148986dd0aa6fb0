"""Downloads a data set's official files into the user's cache."""

from collections.abc import Mapping
from pathlib import Path

import pooch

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
    fetch = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=_TIMEOUT_SECONDS)
    for file_name, checksum in sha256.items():
        url = f"{base_url}/{file_name}"
        try:
            pooch.retrieve(url, f"sha256:{checksum}", file_name, folder, downloader=fetch)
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
