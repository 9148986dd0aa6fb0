"""What a study gives, and how that is kept in a folder."""

import hashlib
import io
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fewsync.core.errors import InputError
from fewsync.core.figures import save_png
from fewsync.core.storage import replace_file, versions


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """A study's outcome. Printed, it gives what was measured beside what the paper predicts."""

    name: str
    settings: dict[str, Any]
    summary: str
    tables: dict[str, pd.DataFrame]
    """By file name, without the suffix. The main table has the study's `name`."""
    figures: dict[str, Figure]
    """Likewise."""

    def __repr__(self) -> str:
        return self.summary

    def save(self, out: str | os.PathLike[str]) -> list[Path]:
        """Write the CSV and PNG files, and the settings as JSON, and return their paths.

        A file is replaced only if this study wrote it and nobody has changed it since.
        """
        files = {
            f"{name}.csv": table.to_csv(index=False, float_format="%.6g").encode()
            for name, table in self.tables.items()
        }
        for name, figure in self.figures.items():
            save_png(figure, image := io.BytesIO())
            files[f"{name}.png"] = image.getvalue()
        folder = prepare_folder(out, self.name, files)
        digests = {name: _digest(content) for name, content in files.items()}
        record = versions() | {"study": self.name, "settings": self.settings, "sha256": digests}
        files[f"{self.name}.json"] = (json.dumps(record, indent=2) + "\n").encode()
        for name, content in files.items():
            replace_file(folder / name, methodcaller("write_bytes", content))
        return [folder / name for name in files]


def prepare_folder(out: str | os.PathLike[str], study: str, files: Iterable[str]) -> Path:
    """Make the folder, and check that writing `files` there would cost nobody anything."""
    # Unlike Path.expanduser, this does not raise for an unknown ~user.
    folder = Path(os.path.expanduser(out))  # noqa: PTH111
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from error
    written = _written_before(folder / f"{study}.json")
    for path in (folder / name for name in files):
        ours = path.is_file() and written.get(path.name) == _digest(path.read_bytes())
        if os.path.lexists(path) and not ours:
            raise _in_the_way(path)
    return folder


def _written_before(record: Path) -> dict[str, str]:
    if not os.path.lexists(record):
        return {}
    try:
        fields = json.loads(record.read_bytes())
        if fields["study"] == record.stem:
            return dict(fields["sha256"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _in_the_way(record) from error
    raise _in_the_way(record)


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by this study, or has changed since. "
        "Move it, or use another folder."
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def text_table(table: pd.DataFrame, digits: str = ".3g") -> str:
    """`table` for a terminal, with a dash for what could not be measured."""
    return table.to_string(index=False, na_rep="-", float_format=lambda x: format(x, digits))
