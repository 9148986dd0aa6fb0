import csv
import io
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from fewsync.core.figures import line_style, literal, save_png
from fewsync.reports.tables import Cell, ReportTable, to_csv, to_latex, to_markdown, to_text

NAMES = st.text("ab1 \\`*_{}[]()<>&;#|~$%^!=+-@\"',:/.é", min_size=1, max_size=12).filter(
    lambda name: name == name.strip()
)
QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def table(name):
    rows = [[Cell(name), Cell("1.5", numbers={"mean": -1.5})]]
    return ReportTable("t", "Title", ["Method", "Score"], rows)


@QUICK
@given(NAMES)
def test_markdown_shows_a_name_as_it_is(name):
    tokens = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(to_markdown(table(name)))
    )
    *_, shown, score = (token.children for token in tokens if token.type == "inline")
    assert [(part.type, part.content) for part in shown] == [("text", name)]
    assert score[0].content == "1.5"


@QUICK
@given(NAMES)
def test_csv_holds_no_formula_and_keeps_numbers(name):
    _, row = csv.reader(io.StringIO(to_csv(table(name))[1:]), quoting=csv.QUOTE_NONNUMERIC)
    assert row == [f"'{name}" if name[0] in "=+-@" else name, "1.5", -1.5]


@QUICK
@given(NAMES)
def test_latex_has_no_live_special(name):
    line = to_latex(table(name)).split("\\midrule\n")[1].split(" & 1.5")[0]
    assert line[0] not in "[*"
    rest = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[][*]?\}", "", line)
    assert not set(rest) & set("\\&%$#_{}~^<>|")


def test_latex_by_hand():
    assert r"a\_b 5\% \textbackslash{}x $\beta$2 $\pm$ &" in to_latex(table(r"a_b 5% \x β2 ±"))


def test_a_name_cannot_break_a_line_or_steer_a_terminal():
    assert to_text(["Method"], [[Cell("a\nb\x1b[2J")]]) == "Method\na b [2J"


def test_matplotlib_draws_names_as_they_are():
    figure = Figure(figsize=(1, 1))
    axes = figure.subplots()
    for name in ("_hidden", r"$\nonsense{$"):
        axes.plot([0, 1], label=literal(name))
    assert len(axes.legend().get_texts()) == 2
    save_png(figure, io.BytesIO())  # A formula would fail to parse here.


def test_twelve_series_have_twelve_colours_and_more_still_differ():
    assert len({line_style(index)["color"] for index in range(12)}) == 12
    assert len({str(line_style(index)) for index in range(24)}) == 24
