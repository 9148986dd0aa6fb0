"""Styles and saves the figures of reports, studies and loss landscapes.

This module imports Matplotlib, so import it late. Nothing here uses pyplot or changes the global
settings, so a caller's own plots are unaffected.
"""

import io
import logging
import os
import unicodedata
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO

from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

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
    _add_fallback_fonts(figure)
    figure.savefig(target, format="png", dpi=dpi, metadata={"Software": None})


def save_pdf(figure: Figure, target: BinaryIO) -> None:
    """Saves `figure` as a PDF without a date, so that the same figure gives the same bytes."""
    _add_fallback_fonts(figure)
    with rc_context({"pdf.fonttype": 42}):  # Many publishers refuse the default, Type 3.
        undated = dict.fromkeys(("Creator", "Producer", "CreationDate"))
        figure.savefig(target, format="pdf", dpi=600, metadata=undated)


def figure_files(name: str, figure: Figure) -> dict[str, bytes]:
    """Returns the contents of `figure` as a PNG and as a PDF, by file name."""
    png, pdf = io.BytesIO(), io.BytesIO()
    save_png(figure, png)
    save_pdf(figure, pdf)
    return {f"{name}.png": png.getvalue(), f"{name}.pdf": pdf.getvalue()}


def _add_fallback_fonts(figure: Figure) -> None:
    """Lets each text in `figure` fall back on installed fonts that have its characters."""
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
