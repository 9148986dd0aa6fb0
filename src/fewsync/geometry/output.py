"""The command's folder of figures and tables. It replaces only files that it wrote itself."""

import hashlib
import io
from pathlib import Path

import numpy as np
import pandas as pd

from fewsync.core.errors import InputError
from fewsync.core.figures import save_png
from fewsync.core.files import replace_file
from fewsync.geometry.findings import summary
from fewsync.geometry.surfaces import Landscape

_FIGURES = {
    "landscape-3d.png": Landscape.plot_3d,
    "landscape-contours.png": Landscape.plot_contours,
    "landscape-slice.png": Landscape.plot_slice,
}
_TABLES = ("landscape.csv", "sharpness.csv", "sharpness-by-method.csv")
FILES = (*_FIGURES, *_TABLES)
_LEDGER = ".fewsync-landscape"
"""The digest of each file that was written, a line each."""


def claim(folder: Path) -> None:
    """Make `folder`, and check that writing to it would lose nothing."""
    ledger = folder / _LEDGER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ledger.touch()
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from error
    written = ledger.read_bytes().split()
    for path in (folder / name for name in FILES):
        if path.exists() and not (path.is_file() and _digest(path.read_bytes()) in written):
            raise InputError(
                f"{path} was not written by this command, or has been edited since. "
                "Move it, or choose another --out."
            )


def write(folder: Path, runs: pd.DataFrame, landscape: Landscape) -> None:
    claim(folder)  # again, as measuring takes a while
    for name, table in zip(_TABLES, (_grid(landscape), runs, summary(runs)), strict=True):
        _write(folder / name, _csv(table))
    for name, plot in _FIGURES.items():
        image = io.BytesIO()
        save_png(plot(landscape), image)
        _write(folder / name, image.getvalue())


def _write(path: Path, contents: bytes) -> None:
    # The ledger comes first, so that an interruption leaves no file that it does not know.
    with path.with_name(_LEDGER).open("ab") as ledger:
        ledger.write(_digest(contents) + b"\n")
    replace_file(path, lambda partial: partial.write_bytes(contents))


def _digest(contents: bytes) -> bytes:
    return hashlib.sha256(contents).hexdigest().encode()


def _grid(landscape: Landscape) -> pd.DataFrame:
    first, second = (steps.ravel() for steps in np.meshgrid(landscape.axis, landscape.axis))
    return pd.concat(
        pd.DataFrame(
            {"method": name, "direction_1": first, "direction_2": second, "loss": z.ravel()}
        )
        for name, z in landscape.surfaces.items()
    )


def _csv(table: pd.DataFrame) -> bytes:
    # A spreadsheet would run text that starts like a formula. Excel needs the mark to read UTF-8.
    text = table.replace(r"^(?=\s*[=+\-@])", "'", regex=True).to_csv(index=False)
    return text.encode("utf-8-sig", errors="replace")
