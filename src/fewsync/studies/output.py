"""Presents a study's result: the layout of its tables and figures, and the files that hold them."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fewsync.core.output import OutputFolder
from fewsync.core.storage import versions
from fewsync.reports.figures import figure_files


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of a study. Printing it shows the measurements beside the paper's predictions.

    Attributes:
        name: This is the study's name in `fewsync study`, such as "heavy-tails".
        settings: Passing these arguments to the study's function repeats the study.
        summary: This gives the findings as plain text.
        tables: This maps file names, without their suffix, to DataFrames. The main table is
            `tables[name]`.
        figures: This maps file names, without their suffix, to Matplotlib figures.
    """

    name: str
    settings: dict[str, Any]
    summary: str
    tables: dict[str, pd.DataFrame]
    figures: dict[str, Figure]

    def __repr__(self) -> str:
        return self.summary

    def save(self, out: str | os.PathLike[str]) -> list[Path]:
        """Writes the tables as CSV, the figures as PNG and PDF, and the settings as JSON.

        Args:
            out: The files are written to this folder, which is created if necessary.

        Returns:
            The paths of the files.

        Raises:
            InputError: If saving would overwrite a file that this study did not write, or a file
                that has been edited since the study wrote it.
        """
        files = {
            f"{name}.csv": table.to_csv(index=False, float_format="%.6g").encode()
            for name, table in self.tables.items()
        }
        for name, figure in self.figures.items():
            files |= figure_files(name, figure)
        record = versions() | {"study": self.name, "settings": self.settings}
        files[f"{self.name}.json"] = (json.dumps(record, indent=2) + "\n").encode()
        folder = folder_of(self.name, out)
        folder.write(files)
        return [folder.path / name for name in files]


def folder_of(study: str, out: str | os.PathLike[str]) -> OutputFolder:
    # Unlike Path.expanduser, this does not raise for an unknown ~user.
    return OutputFolder(Path(os.path.expanduser(out)), study)  # noqa: PTH111


def text_table(table: pd.DataFrame, digits: str = ".3g") -> str:
    """Formats `table` for a terminal, with a dash for each missing value."""
    return table.to_string(index=False, na_rep="-", float_format=lambda x: format(x, digits))


def log_x_axis(axes: Axes, ticks: Sequence[float]) -> None:
    """Makes the x axis logarithmic, and labels it with the values that were tried."""
    axes.set_xscale("log")
    shown = ticks[:: 1 + len(ticks) // 11]
    axes.set_xticks(shown, [f"{tick:.3g}" for tick in shown])
    axes.set_xticks([], minor=True)


def legend_below(figure: Figure, columns: int) -> None:
    """Adds one legend below all the panels, in which each label appears once."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        place: Final = "outside lower center"
        figure.legend(
            entries.values(), entries.keys(), loc=place, ncols=columns, frameon=False, fontsize=9
        )
