"""Styles and saves the figures of reports, studies and loss landscapes.

Every figure begins with `new_figure`, and becomes a PNG and a PDF through `figure_files`. A
report's figures are first fitted to a paper's column or page, by `render_image`.

This module imports Matplotlib, so import it late. Nothing here uses pyplot or changes the global
settings, so a caller's own plots are unaffected.
"""

import io
import logging
import textwrap
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.lines import Line2D
from matplotlib.text import Text
from rich.cells import cell_len

from fewsync.reports.tables import one_line

INK = "#1f2933"
MUTED = "#616e7c"
GRID = "#e4e7eb"
# The first six are Okabe and Ito's, which colour-blind readers can tell apart.
PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#8c8c1f", "#222222", "#8c564b", "#8d99a6"),
)
_DASHES = ("solid", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (6, 1.5, 1.2, 1.5)), (0, (2.5, 2.5)))

# These sizes are in inches. ICML's column is the narrowest in common use.
_COLUMN, _HEIGHT, _LEGEND_ROW = 3.25, 2.2, 0.15
_PAGE, _PANEL_HEIGHT = 6.75, 1.75
_LEGEND_WIDTH, _LEGEND_HANDLE, _Y_LABEL = 56, 9, 28  # in characters
_LABEL_POINTS, _TICK_POINTS = 8, 7
_REPORT_DPI = 280
_MARKERS = "os^DvP*X"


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


def figure_files(name: str, figure: Figure, dpi: int = 150) -> dict[str, bytes]:
    """Returns the contents of `figure` as a PNG and as a PDF, by file name."""
    _add_fallback_fonts(figure)
    png, pdf, layout = io.BytesIO(), io.BytesIO(), figure.get_layout_engine()
    with warnings.catch_warnings():
        # `_add_fallback_fonts` logs its own warning about missing glyphs, which gives the remedy.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(png, format="png", dpi=dpi, metadata={"Software": None})
        figure.set_layout_engine("none")  # Layout is slow, and saving the PNG has done it.
        save_pdf(figure, pdf)
    figure.set_layout_engine(layout)
    return {f"{name}.png": png.getvalue(), f"{name}.pdf": pdf.getvalue()}


def save_pdf(figure: Figure, target: BinaryIO) -> None:
    """Saves `figure` as a PDF without a date, so that the same figure gives the same bytes."""
    with rc_context({"pdf.fonttype": 42}):  # Many publishers refuse the default, Type 3.
        undated = dict.fromkeys(("Creator", "Producer", "CreationDate"))
        figure.savefig(target, format="pdf", dpi=600, metadata=undated)


class Image(NamedTuple):
    """A figure that has been rendered as PNG and PDF, with its title and caption."""

    name: str
    """The name of the figure's files, without the suffix."""
    title: str
    caption: str
    files: dict[str, bytes]
    """The contents of the PNG and the PDF, by file name."""
    is_wide: bool = False
    """Whether the figure is as wide as a page, and not as one column."""

    @property
    def png(self) -> bytes:
        return self.files[f"{self.name}.png"]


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
    """Returns a figure and its axes, with a legend of `lines` below the axes."""
    figure, (axes,) = panels_with_legend(lines, 1, 1)
    return figure, axes


def panels_with_legend(
    lines: Sequence[Line2D], count: int, across: int
) -> tuple[Figure, list[Axes]]:
    """Returns a figure of `count` panels that share their y axis, with `across` in each row.

    A legend of `lines` lies below the panels. It hides nothing there, and the figure grows to hold
    it. Several panels in a row take the width of a page.
    """
    width, down = _PAGE if across > 1 else _COLUMN, -(-count // across)
    widths = [cell_len(str(line.get_label())) + _LEGEND_HANDLE for line in lines]
    room, columns = _LEGEND_WIDTH * width / _COLUMN, min(6 if across > 1 else 4, len(lines))
    while columns > 1 and sum(map(max, np.array_split(widths, columns))) > room:
        columns -= 1
    height = max(_HEIGHT, down * _PANEL_HEIGHT) + -(-len(lines) // columns) * _LEGEND_ROW
    figure, panels = new_figure(down, across, size=(width, height), sharey=True)
    for unused in panels[count:]:
        unused.remove()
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
    return figure, panels[:count]


def render_image(name: str, title: str, caption: str, figure: Figure) -> Image:
    """Fits `figure` to a paper, and returns it as a PNG and a PDF."""
    _fit_column(figure)
    files = figure_files(name, figure, _REPORT_DPI)
    return Image(name, title, caption, files, figure.get_figwidth() == _PAGE)


def _fit_column(figure: Figure) -> None:
    """Resizes the figure to a paper's column, so that its text needs no scaling in print.

    A row of panels keeps the width of a page.
    """
    if figure.get_figwidth() != _PAGE:
        figure.set_size_inches(figure.get_size_inches() * _COLUMN / figure.get_figwidth())
    for axes in figure.axes:
        axes.title.set_fontsize(_LABEL_POINTS)
        axes.tick_params(which="both", labelsize=_TICK_POINTS, width=0.6, pad=2, grid_linewidth=0.5)
        axes.spines[:].set_linewidth(0.6)
        axes.set_ylabel(textwrap.fill(axes.get_ylabel(), _Y_LABEL))
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set_fontsize(_LABEL_POINTS)
            axis.get_offset_text().set_fontsize(_TICK_POINTS)
        for text in axes.texts:
            text.set_fontsize(_TICK_POINTS)


def _add_fallback_fonts(figure: Figure) -> None:
    """Lets each text in `figure` fall back on installed fonts that have its characters.

    Matplotlib tries each family in a text's list in turn, but does not look for one that has a
    missing character.
    """
    for text in figure.findobj(Text):
        if text.get_text().isascii():
            continue
        own = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        lacking = {
            character
            for character in text.get_text()
            if not own.get_char_index(ord(character))
            and unicodedata.category(character) not in ("Cc", "Cf")
        }
        if lacking:
            families = [*text.get_fontfamily(), *_families_for("".join(sorted(lacking)))]
            text.set_fontfamily(list(dict.fromkeys(families)))


@cache
def _families_for(characters: str) -> list[str]:
    """Returns font families that cover `characters`, choosing few so that a word has one font."""
    lacking, families = set(map(ord, characters)), []
    while lacking:
        installed = _installed_fonts()
        path = max(installed, key=lambda each: len(lacking & installed[each]), default=None)
        if path is None or not lacking & installed[path]:
            logging.getLogger("fewsync").warning(
                f"No installed font has {''.join(map(chr, sorted(lacking)))!r}, so figures show "
                "boxes there. Install one that does, such as Noto Sans for that script."
            )
            break
        font_manager.fontManager.addfont(path)
        families.append(FT2Font(path).family_name)
        lacking -= installed[path]
    return families


@cache
def _installed_fonts() -> dict[str, frozenset[int]]:
    """Returns the code points of each installed font, with plain sans-serif fonts first.

    It scans the system, because Matplotlib's cached list misses newly installed fonts.
    """
    found = []
    for path in font_manager.findSystemFonts():
        with suppress(OSError, RuntimeError):  # Damaged, or a bitmap font.
            font = FT2Font(path)
            entry = font_manager.ttfFontProperty(font)
            is_plain = entry.style == "normal" and entry.weight in (400, "normal")
            # Last Resort has a box for every character.
            if "lastresort" not in entry.name.lower().replace(" ", ""):
                found.append((not is_plain, "Sans" not in entry.name, path, font.get_charmap()))
    return {path: frozenset(codes) for *_, path, codes in sorted(found, key=lambda f: f[:3])}
