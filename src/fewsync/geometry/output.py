"""The command's figures and tables, as files."""

import io

import numpy as np
import pandas as pd

from fewsync.core.figures import save_png
from fewsync.geometry.findings import summary
from fewsync.geometry.surfaces import Landscape

_FIGURES = {
    "landscape-3d.png": Landscape.plot_3d,
    "landscape-contours.png": Landscape.plot_contours,
    "landscape-slice.png": Landscape.plot_slice,
}
_TABLES = ("landscape.csv", "sharpness.csv", "sharpness-by-method.csv")
FILES = (*_FIGURES, *_TABLES)


def files(runs: pd.DataFrame, landscape: Landscape) -> dict[str, bytes]:
    tables = _grid(landscape), runs, summary(runs)
    contents = dict(zip(_TABLES, map(_csv, tables), strict=True))
    for name, plot in _FIGURES.items():
        save_png(plot(landscape), image := io.BytesIO())
        contents[name] = image.getvalue()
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
    # A spreadsheet would run text that starts like a formula. Excel needs the mark to read UTF-8.
    text = table.replace(r"^(?=\s*[=+\-@])", "'", regex=True).to_csv(index=False)
    return text.encode("utf-8-sig", errors="replace")
