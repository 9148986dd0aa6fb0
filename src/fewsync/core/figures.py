"""The style that all figures share. This module imports Matplotlib, so import it late.

Nothing here uses pyplot or changes the global settings, so a caller's own plots are unaffected.
"""

import os
from typing import Any, BinaryIO

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fewsync.core.fonts import add_fallbacks

INK = "#1f2933"
MUTED = "#616e7c"
GRID = "#e4e7eb"
# The first six are Okabe and Ito's, which colour-blind readers can tell apart.
PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#8c8c1f", "#222222", "#8c564b", "#8d99a6"),
)
_DASHES = ("solid", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (6, 1.5, 1.2, 1.5)), (0, (2.5, 2.5)))
_DPI = 150


def new_figure(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (6.4, 4.2), **options: Any
) -> tuple[Figure, list[Axes]]:
    """Returns a figure of `size` inches, and its axes row by row.

    `options` are passed to `Figure.subplots`.
    """
    figure = Figure(figsize=size, layout="constrained", facecolor="white")
    panels: list[Axes] = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(MUTED)
        axes.tick_params(which="both", color=MUTED, labelcolor=INK, labelsize=9)
        axes.grid(color=GRID, linewidth=0.8)
        axes.set_axisbelow(True)
    return figure, panels


def line_style(index: int) -> dict[str, Any]:
    """Returns arguments for `plot` that give series `index` its own colour and dash pattern."""
    return {
        "color": PALETTE[index % len(PALETTE)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "linewidth": 1.6,
    }


def literal(text: str) -> str:
    """Escapes `text` so that Matplotlib draws it exactly as written."""
    # Dollars start a formula, and a legend leaves out a label that starts with an underscore.
    return ("\N{ZERO WIDTH SPACE}" if text.startswith("_") else "") + text.replace("$", r"\$")


def save_png(figure: Figure, target: str | os.PathLike[str] | BinaryIO, dpi: int = _DPI) -> None:
    add_fallbacks(figure)
    figure.savefig(target, format="png", dpi=dpi, metadata={"Software": None})


def save_pdf(figure: Figure, target: BinaryIO) -> None:
    """Saves `figure` as a PDF without a date, so that the same figure gives the same bytes."""
    add_fallbacks(figure)
    with rc_context({"pdf.fonttype": 42}):  # Many publishers refuse the default, Type 3.
        undated = dict.fromkeys(("Creator", "Producer", "CreationDate"))
        figure.savefig(target, format="pdf", dpi=600, metadata=undated)
