"""The result of a study, and the files in which it is saved."""

import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fewsync.core.figures import save_pdf, save_png
from fewsync.core.output import OutputFolder
from fewsync.core.storage import versions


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
            for kind, save in (("png", save_png), ("pdf", save_pdf)):
                save(figure, image := io.BytesIO())
                files[f"{name}.{kind}"] = image.getvalue()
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
