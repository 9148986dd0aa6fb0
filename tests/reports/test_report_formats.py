import csv
import io
import re
import shutil
import subprocess
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fewsync.reports.figures import (
    figure_files,
    figure_with_legend,
    line_style,
    literal,
    render_image,
    save_pdf,
    series_style,
)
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
    rest = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[][*]?\}|\$-\$", "", line)
    assert not set(rest) & set("\\&%$#_{}~^<>|")


def test_latex_by_hand():
    assert r"a\_b 5\% \textbackslash{}x $\beta$2 $\pm$ &" in to_latex(table(r"a_b 5% \x β2 ±"))


def test_a_name_cannot_break_a_line_or_steer_a_terminal():
    assert to_text(["Method"], [[Cell("a\nb\x1b[2J")]]) == "Method\na b [2J"


@pytest.mark.draws
def test_matplotlib_draws_names_as_they_are():
    figure = Figure(figsize=(1, 1))
    axes = figure.subplots()
    for name in ("_hidden", r"$\nonsense{$"):
        axes.plot([0, 1], label=literal(name))
    assert len(axes.legend().get_texts()) == 2
    figure_files("a", figure)  # A formula would fail to parse here.


def test_twelve_series_have_twelve_colours_and_more_still_differ():
    assert len({line_style(index)["color"] for index in range(12)}) == 12
    assert len({str(line_style(index)) for index in range(24)}) == 24


def test_series_differ_without_their_colours():
    styles = [series_style(index) for index in range(24)]
    assert len({(style["linestyle"], style["marker"]) for style in styles}) == 24


@pytest.mark.draws
def test_a_pdf_is_a_column_wide_with_truetype_fonts_and_no_date(monkeypatch):
    monkeypatch.setattr("fewsync.reports.figures.save_pdf", save_pdf)
    figure, _ = figure_with_legend([Line2D([], [], label="FedAvg")])
    pdf = render_image("a", "A", "", figure).files["a.pdf"]
    assert re.search(rb"/MediaBox \[ 0 0 (\d+) ", pdf)[1] == b"234"
    assert b"/FontFile2" in pdf
    assert not re.search(rb"/Type3|/CreationDate", pdf)


@pytest.mark.parametrize(("name", "language"), [("联邦平均", "zh-cn"), ("औसत", "hi")])
@pytest.mark.draws
def test_a_name_is_drawn_in_a_font_that_has_it(name, language):
    if not shutil.which("fc-list") or not subprocess.check_output(["fc-list", f":lang={language}"]):
        pytest.skip("needs a font for this script")
    figure = Figure(figsize=(1, 1))
    figure.text(0, 0, name)
    figure_files("a", figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        figure.savefig(io.BytesIO())


@pytest.mark.draws
def test_a_character_that_no_font_has_is_pointed_out(caplog):
    figure, _ = figure_with_legend([Line2D([], [], label="a\U000efffd")])
    render_image("a", "A", "", figure)
    assert caplog.text.count("No installed font has") == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.draws
def test_latex_compiles_and_can_be_referred_to(tmp_path):
    odd = r"[a]_b 5% \x {β} é & #~^<|> -- $ ∞ " * 3
    rows = [[Cell(odd), Cell("-0.5 [-1.0, +0.1]", "*within noise")]] * 2
    text = to_latex(ReportTable("t", "Title", ["Method", odd], rows, ["A long note."]))
    assert "\\caption{Title.}\n\\label{tab:t}" in text
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "a.tex").write_text(f"{preamble}x\n{text}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "a"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout
    assert b"Overfull" not in done.stdout
    assert r"\newlabel{tab:t}{{1}" in (tmp_path / "a.aux").read_text()
