"""A table, and its forms as CSV, Markdown, LaTeX and plain text. In each, text stays text."""

import csv
import html
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from rich.cells import cell_len, set_cell_size


class Tone(StrEnum):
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
    """The figures behind the text, unrounded. CSV gives each a column."""

    def __str__(self) -> str:
        return one_line(f"{self.text} ({self.note})" if self.note else self.text)


@dataclass(frozen=True)
class ReportTable:
    name: str
    """Of its files."""
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    text_columns: int = 1
    """How many columns, from the left, hold words and not figures."""


def one_line(text: str) -> str:
    """Without line breaks, terminal controls, or the stand-ins for a file name's stray bytes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+", " ", text)


def _no_formula(text: str) -> str:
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
    }
)


def _latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", one_line(text).translate(_LATEX))


def to_latex(table: ReportTable) -> str:
    def cell(cell: Cell) -> str:
        return rf"\textbf{{{_latex(str(cell))}}}" if cell.tone is Tone.BEST else _latex(str(cell))

    alignment = ("l" * table.text_columns).ljust(len(table.columns), "r")
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_latex(' '.join([f'{table.title}.', *table.notes]))}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(map(_latex, table.columns)) + r" \\",
        r"\midrule",
        *(" & ".join(map(cell, row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def to_text(columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    lines = [list(map(one_line, columns)), *(list(map(str, row)) for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)
