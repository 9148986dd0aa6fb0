"""Fallback fonts for characters that Matplotlib's own font cannot draw."""

import logging
import unicodedata
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def add_fallbacks(figure: Figure) -> None:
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
        installed = _installed()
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
def _installed() -> dict[str, frozenset[int]]:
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
