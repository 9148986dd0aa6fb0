"""What the report's figures have in common."""

import io
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fewsync.core.figures import literal, new_figure, save_png
from fewsync.reports.tables import one_line

_WIDTH, _HEIGHT, _LEGEND_ROW = 6.0, 3.7, 0.2
_LEGEND_WIDTH, _LEGEND_HANDLE = 84, 9  # in characters


class Picture(NamedTuple):
    name: str
    """Of its file."""
    title: str
    caption: str
    png: bytes


def label(name: str, longest: int = 64) -> str:
    """A user's name, for a figure. Long names tend to differ at their ends, so those are kept."""
    name = one_line(name)
    if len(name) > longest:
        name = f"{name[: longest // 2]}…{name[1 - longest // 2 :]}"
    return literal(name)


def figure_with_legend(lines: Sequence[Line2D]) -> tuple[Figure, Axes]:
    """The legend lies below the axes, where it hides nothing, and the figure grows to hold it."""
    widths = [len(str(line.get_label())) + _LEGEND_HANDLE for line in lines]
    columns = min(4, len(lines))
    while columns > 1 and sum(map(max, np.array_split(widths, columns))) > _LEGEND_WIDTH:
        columns -= 1
    rows = -(-len(lines) // columns)
    figure, (axes,) = new_figure(size=(_WIDTH, _HEIGHT + rows * _LEGEND_ROW))
    figure.legend(
        handles=lines,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=9,
        handlelength=2.8,
        columnspacing=1.4,
    )
    return figure, axes


def picture(name: str, title: str, caption: str, figure: Figure) -> Picture:
    png = io.BytesIO()
    with warnings.catch_warnings():
        # The font lacks some scripts. The page's tables give those names, beside their colours.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        save_png(figure, png)
    return Picture(name, title, caption, png.getvalue())
