"""Writing a report's files without harm to any others."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from fewsync.core.errors import FewsyncError, InputError

MANIFEST = ".fewsync-report"
"""Lists a checksum for each file written, so that a later report knows which it may replace."""


def _stamp(name: str, contents: bytes) -> bytes:
    return f"{hashlib.sha256(contents).hexdigest()}  {name}".encode(errors="replace")


def _replace(path: Path, contents: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(contents)
    partial.replace(path)


def write_files(out: Path, files: Mapping[str, bytes]) -> None:
    """Replace an earlier report in `out`. Files that it did not write, or that changed, stay."""
    folders = sorted({(out / name).parent for name in files})
    for folder in (*out.parents, *folders):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, so the report needs another folder.")
    try:
        manifest = out / MANIFEST
        stamps = set(manifest.read_bytes().splitlines()) if manifest.exists() else set()
        listed = {stamp.partition(b"  ")[2].decode(errors="replace") for stamp in stamps}
        paths = (path for folder in folders for path in folder.glob("*"))
        present = {path.relative_to(out).as_posix(): path for path in paths}
        ours = {
            name
            for name, path in present.items()
            if name in listed and path.is_file() and _stamp(name, path.read_bytes()) in stamps
        }
        if foreign := sorted(present.keys() & files.keys() - ours):
            raise InputError(
                f"{out / foreign[0]} is not from an earlier report, or was edited since. Move it, "
                "or give the report another folder."
            )
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        # Both reports are listed until the new one is whole, in case this is cut short.
        fresh = [_stamp(name, contents) for name, contents in files.items()]
        _replace(manifest, b"\n".join([*stamps, *fresh, b""]))
        for name, contents in files.items():
            _replace(out / name, contents)
        for name in ours - files.keys():
            present[name].unlink()
        _replace(manifest, b"\n".join([*fresh, b""]))
    except OSError as error:
        raise FewsyncError(f"Cannot write the report to {out}: {error.strerror}.") from error
