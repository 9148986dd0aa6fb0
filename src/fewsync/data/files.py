"""Files on disk and inside archives, read in place and within limits."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, cast

from fewsync.core.errors import InputError

# The largest official file, CIFAR-100's training split, is 148 MiB.
MAX_FILE_BYTES = 512 * 2**20
MAX_TAR_BYTES = 2 * 2**30
MAX_DEPTH = 3
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")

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
    path: Path
    """For a member of an archive, the archive's path and then the member's."""
    read: Callable[[], bytes]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one error that names it."""
    try:
        yield
    except _READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def check_size(size: int, what: str = "it") -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{what} holds {size:,} bytes, past the limit of {MAX_FILE_BYTES:,}")


def in_folder(root: Path, wanted: Callable[[str], bool]) -> Iterator[File]:
    """The files with wanted names, down to `MAX_DEPTH` folders below `root`."""
    for parent, folders, names in os.walk(root, followlinks=True):
        deepest = len(Path(parent).relative_to(root).parts) == MAX_DEPTH
        folders[:] = [] if deepest else sorted(f for f in folders if not f.startswith("."))
        for name in sorted(filter(wanted, names)):
            path = Path(parent, name)
            if path.is_file():
                yield File(path, partial(_read_file, path))


def in_archive(archive: Path, wanted: Callable[[str], bool]) -> list[File]:
    """The members of a tar or zip archive that have wanted names."""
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
    def read(member: zipfile.ZipInfo) -> bytes:
        check_size(member.file_size)
        with zipfile.ZipFile(archive) as opened, opened.open(member) as stream:
            # Without a size, all of the member is inflated, whatever size it declares.
            return stream.read(member.file_size)

    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            if not member.is_dir() and wanted(Path(member.filename).name):
                yield File(archive / member.filename.lstrip("/"), partial(read, member))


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
                yield File(archive / member.name.lstrip("/"), partial(bytes, content))
        # tarfile stops short of the compressed stream's end, where its checksum is verified.
        opened.fileobj.seek(MAX_TAR_BYTES)
