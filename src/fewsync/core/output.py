"""Folders of figures and tables. A command replaces only its own files, and only if unedited."""

import hashlib
import re
from collections.abc import Collection, Mapping
from datetime import datetime
from itertools import count
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryFile

from fewsync.core.errors import InputError
from fewsync.core.files import replace_file


def new_folder(subject: str) -> Path:
    """Returns an unused path under runs/, named after the current time and `subject`."""
    name = re.sub(r"\W+", "-", f"{datetime.now():%Y%m%d-%H%M%S} {subject}")
    candidates = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in count(1))
    return next(path for path in candidates if not path.exists())


class OutputFolder:
    """A folder of one command's output, which never overwrites the user's files.

    `maker` names the command. A hidden ledger holds a checksum of each file that the command wrote.
    """

    def __init__(self, path: Path, maker: str) -> None:
        self.path = path
        self.ledger = path / f".fewsync-{maker}"

    def claim(self, names: Collection[str]) -> None:
        """Creates the folder, and checks that writing files with these names would lose nothing."""
        try:
            for folder in {self.path, *((self.path / name).parent for name in names)}:
                folder.mkdir(parents=True, exist_ok=True)
                TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from error
        ours = self._unedited()
        for name in names:
            path = self.path / name
            if name not in ours and (path.exists() or path.is_symlink()):
                raise InputError(
                    f"{path} was not written by this command, or has been edited since. "
                    "Move it, or use another folder."
                )

    def write(self, files: Mapping[str, bytes]) -> None:
        """Writes `files`, and removes the command's earlier files that are not among them."""
        self.claim(files)
        outdated = self._unedited() - files.keys()
        stamps = [_stamp(name, contents) for name, contents in files.items()]
        # Old and new are both listed until all are written, in case this is cut short.
        _replace(self.ledger, b"\n".join([*self._stamps(), *stamps, b""]))
        for name, contents in files.items():
            _replace(self.path / name, contents)
        for name in outdated:
            (self.path / name).unlink()
        _replace(self.ledger, b"\n".join([*stamps, b""]))

    def _stamps(self) -> list[bytes]:
        return self.ledger.read_bytes().splitlines() if self.ledger.exists() else []

    def _unedited(self) -> set[str]:
        found, inside = set(), self.path.resolve()
        for stamp in self._stamps():
            name = stamp.partition(b"  ")[2].decode(errors="replace")
            path = self.path / name
            # A ledger that came with someone else's folder must not reach outside it.
            is_here = path.is_file() and path.resolve().is_relative_to(inside)
            if is_here and _stamp(name, path.read_bytes()) == stamp:
                found.add(name)
        return found


def _stamp(name: str, contents: bytes) -> bytes:
    return f"{hashlib.sha256(contents).hexdigest()}  {name}".encode(errors="replace")


def _replace(path: Path, contents: bytes) -> None:
    replace_file(path, methodcaller("write_bytes", contents))
