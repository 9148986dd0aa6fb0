"""Formats a table as CSV, Markdown, LaTeX or plain text, escaping its text for each format."""

import csv
import html
import io
import re
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from rich.cells import cell_len, set_cell_size


class Tone(StrEnum):
    """How a cell is emphasised."""

    PLAIN = "plain"
    BEST = "best"
    GOOD = "good"
    BAD = "bad"
    CAUTION = "caution"
    FAINT = "faint"
    QUOTED = "quoted"


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""
    tone: Tone = Tone.PLAIN
    numbers: Mapping[str, float] = field(default_factory=dict)
    """The unrounded numbers behind the text. In CSV, each gets a column of its own."""

    def __str__(self) -> str:
        return one_line(f"{self.text} ({self.note})" if self.note else self.text)


@dataclass(frozen=True)
class ReportTable:
    name: str
    """The name of the table's files, without the suffix."""
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    text_columns: int = 1
    """How many columns, from the left, hold words and not numbers."""


def one_line(text: str) -> str:
    """Replaces line breaks, terminal controls and a file name's undecodable bytes with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+", " ", text)


def _no_formula(text: str) -> str:
    """Adds an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def to_csv(table: ReportTable) -> str:
    extras = [
        (index, name)
        for index in range(len(table.columns))
        for name in dict.fromkeys(name for row in table.rows for name in row[index].numbers)
    ]
    header = [*table.columns, *(f"{table.columns[index]}: {name}" for index, name in extras)]
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(_no_formula(one_line(title)) for title in header)
    for row in table.rows:
        numbers = (row[index].numbers.get(name) for index, name in extras)
        writer.writerow([*(_no_formula(str(cell)) for cell in row), *numbers])
    return "\N{BYTE ORDER MARK}" + file.getvalue()  # Excel needs the mark to read UTF-8.


def _markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$#]|:(?=//)|(?<=www)\.", r"\\\g<0>", one_line(text))
    return html.escape(escaped, quote=False)


def to_markdown(table: ReportTable) -> str:
    def cell(cell: Cell) -> str:
        return f"**{_markdown(str(cell))}**" if cell.tone is Tone.BEST else _markdown(str(cell))

    rows = [
        [_markdown(title) for title in table.columns],
        ["---" if index < table.text_columns else "---:" for index in range(len(table.columns))],
        *(map(cell, row) for row in table.rows),
    ]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([f"### {_markdown(table.title)}", grid, *map(_markdown, table.notes)]) + "\n"


_LATEX = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        # After the end of a row, these would be read as its options.
        **{special: f"{{{special}}}" for special in "[]*"},
        **{
            letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$"
            for letter in "αβγδεζηθικμνξπρστυφχψω"
        },
        "λ": r"$\lambda$",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "∞": r"$\infty$",
        "−": "$-$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
    }
)


# The widths of a heading, a cell and a paper's column, in characters of small type.
_HEADING, _CELL, _COLUMN = 14, 44, 56


def _latex(text: str) -> str:
    escaped = re.sub(r"-(?=-)", "-{}", one_line(text).translate(_LATEX))
    return re.sub(r"(?<![^ (}=])-(?=\d)", "$-$", escaped)


def _lines(text: str, width: int) -> list[str]:
    return textwrap.wrap(one_line(text), width, break_long_words=False, break_on_hyphens=False)


def _stacked(lines: Sequence[str], side: str, anchor: str) -> str:
    text = r"\\".join(map(_latex, lines))
    return (
        rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"
        if lines[1:]
        else text
    )


def to_latex(table: ReportTable) -> str:
    """Returns the table in LaTeX, with its title as the caption and its notes below.

    A wide table spans both columns of the page.
    """
    sides = ("l" * table.text_columns).ljust(len(table.columns), "r")

    def lines_of(cell: Cell, side: str) -> list[str]:
        parts = [cell.text, f"({cell.note})"] if cell.note and side == "r" else [str(cell)]
        return [line for part in parts for line in _lines(part, _CELL)]

    def written(cell: Cell, side: str) -> str:
        text = _stacked(lines_of(cell, side), side, "t")
        return rf"\textbf{{{text}}}" if cell.tone is Tone.BEST else text

    headings = [_lines(title, _HEADING) for title in table.columns]
    grid = [headings, *(list(map(lines_of, row, sides)) for row in table.rows)]
    width = sum(
        2 + max((cell_len(line) for lines in column for line in lines), default=0)
        for column in zip(*grid, strict=True)
    )
    kind = "table*" if width > _COLUMN else "table"
    notes = _latex(" ".join(table.notes))
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        rf"\begin{{{kind}}}",
        r"\centering\small",
        rf"\caption{{{_latex(table.title)}.}}",
        rf"\label{{tab:{table.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{sides}}}",
        r"\toprule",
        " & ".join(map(_stacked, headings, sides, "b" * len(sides))) + r" \\",
        r"\midrule",
        *(" & ".join(map(written, row, sides)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        *([rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {notes}}}"] if notes else []),
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def to_text(columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    lines = [list(map(one_line, columns)), *(list(map(str, row)) for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)
