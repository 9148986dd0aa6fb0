"""Reads files on disk and inside archives, without extracting them and within size limits."""

import bz2
import gzip
import lzma
import math
import os
import shlex
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from fewsync.core.errors import InputError
from fewsync.core.memory import free_bytes

# The largest published file, LEAF's Shakespeare, has 4 million windows of about 90 bytes.
MAX_FILE_BYTES = 2**30
MAX_DATA_BYTES = 32 * 2**30
MAX_TAR_BYTES = 2 * 2**30
MAX_DEPTH = 3
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_READ_ERRORS = (
    EOFError,
    OSError,
    RuntimeError,  # An encrypted zip, or one with an unknown compression.
    ValueError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class File:
    """A file on disk, in an archive or in memory. Calling `read` returns its content."""

    path: Path
    """For a member of an archive, this is the archive's path followed by the member's path."""
    read: Callable[[], bytes]
    stored_in: Path | None
    """The path of the file or of its archive, or None if the content is only in memory."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any error from reading a file into an `InputError` that names the file."""
    try:
        yield
    except _READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error


def check_size(size: int, what: str = "it") -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{what} holds {size:,} bytes, past the limit of {MAX_FILE_BYTES:,}")


def check_memory(shape: Sequence[int], item_bytes: int = 4) -> None:
    """Raises an error if an array of this shape would exceed the limit or the free memory."""
    size, memory = math.prod(shape) * item_bytes, free_bytes()
    if size > min(MAX_DATA_BYTES, memory):
        bound = "the memory that is free" if memory < MAX_DATA_BYTES else "a data set"
        raise InputError(
            f"The data would take {size / 2**30:,.1f} GiB, past the limit of "
            f"{min(MAX_DATA_BYTES, memory) / 2**30:,.1f} GiB for {bound}."
        )


def existing(path: str | os.PathLike[str]) -> Path:
    """Returns `path` with `~` expanded, or raises an error if nothing is there."""
    # Unlike Path.expanduser, this leaves an unknown ~user for the error below.
    found = Path(os.path.expanduser(path))  # noqa: PTH111
    with reading(found):
        if not found.exists():
            raise InputError("there is no such folder or file")
    return found


def on_disk(path: Path) -> File:
    return File(path, partial(_read_file, path), path)


def open_plain(path: Path) -> IO[bytes]:
    """Opens a binary stream, which decompresses the file if it ends in .gz, .bz2 or .xz."""
    return cast(IO[bytes], COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb"))


def read_plain(path: Path) -> bytes:
    """Returns the file's content, decompressed if its suffix names a compression."""
    check_size(path.stat().st_size)
    with open_plain(path) as stream:
        # Measure the size by seeking first, so that a file past the limit takes no memory.
        if stream.seek(MAX_FILE_BYTES) == MAX_FILE_BYTES and stream.read(1):
            raise InputError(f"it expands past the limit of {MAX_FILE_BYTES:,} bytes")
        stream.seek(0)
        return stream.read()


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"Unknown encoding {encoding!r}. Give one such as cp1252, latin-1 or utf-16."
        ) from None


class WrongEncodingError(InputError):
    pass


def wrong_encoding(encoding: str | None, save_as: str, file: str = "") -> InputError:
    """Returns the error for a file that cannot be decoded, with advice on giving its encoding.

    Pass `file` if the file is one of several, which may have different encodings.
    """
    value, flag = ("'cp1252'", "cp1252")
    if file:
        value, flag = repr({file: "cp1252"}), shlex.quote(f"{file}=cp1252")
    return WrongEncodingError(
        f"it is not {encoding or 'UTF-8'} text; give its encoding, such as encoding={value} "
        f"(--encoding {flag}) for a Western European Windows file, or save it as {save_as}"
    )


def plain_suffix(path: Path) -> str:
    """Returns the lower-case suffix without any compression: `a.CSV.gz` gives `.csv`."""
    name = path.name.lower()
    return Path(Path(name).stem if name.endswith(tuple(COMPRESSIONS)) else name).suffix


def is_litter(name: str) -> bool:
    """Returns whether the name is that of a hidden file, or of one that the system leaves."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def subfolders(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(p for p in folder.iterdir() if not is_litter(p.name) and p.is_dir())


def in_folder(root: Path, wanted: Callable[[str], bool]) -> Iterator[File]:
    """Yields the files whose names `wanted` accepts, down to `MAX_DEPTH` folders below `root`."""
    for parent, folders, names in os.walk(root, followlinks=True):
        deepest = len(Path(parent).relative_to(root).parts) == MAX_DEPTH
        folders[:] = [] if deepest else sorted(f for f in folders if not is_litter(f))
        for name in sorted(filter(wanted, names)):
            path = Path(parent, name)
            if path.is_file():
                yield on_disk(path)


def in_archive(archive: Path, wanted: Callable[[str], bool]) -> list[File]:
    """Returns the members of a tar or zip archive whose names `wanted` accepts."""
    with reading(archive):
        # Tar first: the test for a zip also accepts a tar whose last member is one.
        if tarfile.is_tarfile(archive):
            return list(_in_tar(archive, wanted))
        if zipfile.is_zipfile(archive):
            return list(_in_zip(archive, wanted))
        raise InputError("it is not a whole tar or zip archive; give one, or the data's folder")


def _read_file(path: Path) -> bytes:
    check_size(path.stat().st_size)
    return path.read_bytes()


def _in_zip(archive: Path, wanted: Callable[[str], bool]) -> Iterator[File]:
    # The archive stays open while any of its files is in use, because each opening reads the whole
    # list of members.
    zipped = zipfile.ZipFile(archive)

    def read(member: zipfile.ZipInfo) -> bytes:
        check_size(member.file_size)
        with zipped.open(member) as stream:
            # Without a size, all of the member is inflated, whatever size it declares.
            return stream.read(member.file_size)

    for member in zipped.infolist():
        if not member.is_dir() and wanted(Path(member.filename).name):
            yield File(archive / member.filename.lstrip("/"), partial(read, member), archive)


def _in_tar(archive: Path, wanted: Callable[[str], bool]) -> Iterator[File]:
    # Members are read as they pass, since going back means decompressing from the start.
    with tarfile.open(archive) as opened:
        expanded = 0
        for member in opened:
            expanded += tarfile.BLOCKSIZE + member.size
            if expanded > MAX_TAR_BYTES:
                raise InputError(f"it expands past the limit of {MAX_TAR_BYTES:,} bytes")
            if member.isfile() and wanted(Path(member.name).name):
                check_size(member.size, member.name)
                content = cast(IO[bytes], opened.extractfile(member)).read()
                yield File(archive / member.name.lstrip("/"), partial(bytes, content), archive)
        # tarfile stops short of the compressed stream's end, where its checksum is verified.
        opened.fileobj.seek(MAX_TAR_BYTES)
