"""Fits the report's figures to a paper's column, and renders them as images."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from rich.cells import cell_len

from fewsync.reports.figures import line_style, literal, new_figure, save_pdf, save_png
from fewsync.reports.tables import one_line

# These sizes are in inches. ICML's column is the narrowest in common use.
_COLUMN, _HEIGHT, _LEGEND_ROW = 3.25, 2.2, 0.15
_LEGEND_WIDTH, _LEGEND_HANDLE, _Y_LABEL = 56, 9, 28  # in characters
_LABEL_POINTS, _TICK_POINTS = 8, 7
_DPI = 280
_MARKERS = "os^DvP*X"


class Image(NamedTuple):
    """A figure that has been rendered as PNG and PDF, with its title and caption."""

    name: str
    """The name of the figure's files, without the suffix."""
    title: str
    caption: str
    png: bytes
    pdf: bytes


def label(name: str, longest: int = 40) -> str:
    """Prepares a user's name for a figure.

    A long name is shortened in the middle, because long names tend to differ at their ends.
    """
    name = one_line(name)
    if len(name) > longest:
        name = f"{name[: longest // 2]}…{name[1 - longest // 2 :]}"
    return literal(name)


def series_style(index: int) -> dict[str, Any]:
    """Returns arguments for `plot`. Dashes and markers keep the series distinct in greyscale."""
    return line_style(index) | {
        "linewidth": 1,
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 3.2,
        "markeredgewidth": 0.4,
        # Staggered, so that the markers of close curves do not hide each other.
        "markevery": (0.03 * (index % 5), 0.15),
    }


def figure_with_legend(lines: Sequence[Line2D]) -> tuple[Figure, Axes]:
    """Returns a figure and its axes, with a legend of `lines` below the axes.

    The legend hides nothing there, and the figure grows to hold it.
    """
    widths = [cell_len(str(line.get_label())) + _LEGEND_HANDLE for line in lines]
    columns = min(4, len(lines))
    while columns > 1 and sum(map(max, np.array_split(widths, columns))) > _LEGEND_WIDTH:
        columns -= 1
    rows = -(-len(lines) // columns)
    figure, (axes,) = new_figure(size=(_COLUMN, _HEIGHT + rows * _LEGEND_ROW))
    figure.legend(
        handles=lines,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=_TICK_POINTS,
        handlelength=3.4,
        handletextpad=0.5,
        columnspacing=1,
    )
    return figure, axes


def render_image(name: str, title: str, caption: str, figure: Figure) -> Image:
    """Fits `figure` to a paper's column, and returns it as a PNG and a PDF."""
    _fit_column(figure)
    png, pdf = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings():
        # `save_png` logs its own warning about missing glyphs, which gives the remedy.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        save_png(figure, png, _DPI)
        figure.set_layout_engine("none")  # Layout is slow, and saving the PNG has done it.
        save_pdf(figure, pdf)
    return Image(name, title, caption, png.getvalue(), pdf.getvalue())


def _fit_column(figure: Figure) -> None:
    """Resizes the figure to a paper's column, so that its text needs no scaling in print."""
    figure.set_size_inches(figure.get_size_inches() * _COLUMN / figure.get_figwidth())
    for axes in figure.axes:
        axes.tick_params(which="both", labelsize=_TICK_POINTS, width=0.6, pad=2, grid_linewidth=0.5)
        axes.spines[:].set_linewidth(0.6)
        axes.set_ylabel(textwrap.fill(axes.get_ylabel(), _Y_LABEL))
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set_fontsize(_LABEL_POINTS)
            axis.get_offset_text().set_fontsize(_TICK_POINTS)
        for text in axes.texts:
            text.set_fontsize(_TICK_POINTS)
