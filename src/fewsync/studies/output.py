"""What a study gives, and how that is kept in a folder."""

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
    """A study's outcome. Printed, it gives what was measured beside what the paper predicts.

    Attributes:
        name: The study's name in the command, such as "heavy-tails".
        settings: The arguments that repeat the study.
        summary: The findings, as plain text.
        tables: DataFrames by file name, without the suffix. The main one has the study's `name`.
        figures: Matplotlib figures, named likewise.
    """

    name: str
    settings: dict[str, Any]
    summary: str
    tables: dict[str, pd.DataFrame]
    figures: dict[str, Figure]

    def __repr__(self) -> str:
        return self.summary

    def save(self, out: str | os.PathLike[str]) -> list[Path]:
        """Write the tables as CSV, the figures as PNG and PDF, and the settings as JSON.

        Args:
            out: A folder, which is made if need be.

        Returns:
            The paths of the files.

        Raises:
            InputError: If a file is in the way that this study did not write, or that has been
                edited since.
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
    """`table` for a terminal, with a dash for what could not be measured."""
    return table.to_string(index=False, na_rep="-", float_format=lambda x: format(x, digits))
