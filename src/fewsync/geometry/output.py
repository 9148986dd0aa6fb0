"""Turns the figures and tables of `fewsync landscape` into files."""

import io

import numpy as np
import pandas as pd

from fewsync.core.figures import save_pdf, save_png
from fewsync.geometry.findings import summary
from fewsync.geometry.surfaces import Landscape

_FIGURES = {
    "landscape-3d": Landscape.plot_3d,
    "landscape-contours": Landscape.plot_contours,
    "landscape-slice": Landscape.plot_slice,
}
_TABLES = ("landscape.csv", "sharpness.csv", "sharpness-by-method.csv")
FILES = (*(f"{name}.{kind}" for name in _FIGURES for kind in ("png", "pdf")), *_TABLES)


def files(runs: pd.DataFrame, landscape: Landscape) -> dict[str, bytes]:
    """Returns the content of each output file, by file name."""
    tables = _grid(landscape), runs, summary(runs)
    contents = dict(zip(_TABLES, map(_csv, tables), strict=True))
    for name, plot in _FIGURES.items():
        figure = plot(landscape)
        for kind, save in (("png", save_png), ("pdf", save_pdf)):
            save(figure, image := io.BytesIO())
            contents[f"{name}.{kind}"] = image.getvalue()
    return contents


def _grid(landscape: Landscape) -> pd.DataFrame:
    first, second = (steps.ravel() for steps in np.meshgrid(landscape.axis, landscape.axis))
    return pd.concat(
        pd.DataFrame(
            {"method": name, "direction_1": first, "direction_2": second, "loss": z.ravel()}
        )
        for name, z in landscape.surfaces.items()
    )


def _csv(table: pd.DataFrame) -> bytes:
    # Escape text that a spreadsheet would run as a formula. Excel needs a byte-order mark to read
    # UTF-8.
    text = table.replace(r"^(?=\s*[=+\-@])", "'", regex=True).to_csv(index=False)
    return text.encode("utf-8-sig", errors="replace")
