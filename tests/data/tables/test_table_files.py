"""However a table is saved, it gives the same tensors, or a message that names the cause."""

import csv
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fewsync.core.errors import InputError
from fewsync.data import read
from fewsync.data.options import ReadOptions
from fewsync.data.tables.sources import open_table
from fewsync.data.tables.table import LIMITS


def plain(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **options})


def costs(frame, write, **options):
    return plain(frame.assign(cost=frame.cost.map(write)), **options)


def with_line(text, number, line):
    lines = text.split("\n")
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


def with_cell(frame, row, column, cell):
    frame = frame.astype(object)
    frame.loc[row, column] = cell
    return plain(frame)


GERMAN = str.maketrans(",.", ".,")
SAVED = {
    "clean": plain,
    "tabs": lambda f: plain(f, sep="\t"),
    "bars": lambda f: plain(f, sep="|"),
    "semicolons": lambda f: plain(f, sep=";"),
    "decimal commas": lambda f: plain(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: plain(f, decimal=","),
    "thousands": lambda f: costs(f, "{:,.2f}".format),
    "thousands by points": lambda f: costs(
        f, lambda x: f"{x:,.2f}".translate(GERMAN), sep=";", decimal=","
    ),
    "thousands by spaces": lambda f: costs(f, lambda x: f"{x:,.2f}".replace(",", "\u202f")),
    "accounting": lambda f: costs(f, lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:,.2f})"),
    "typeset minus": lambda f: costs(f, lambda x: f"{x:+}".replace("-", "−")),
    "exponents": lambda f: costs(f, "{:.6E}".format),
    "byte-order mark": lambda f: "\ufeff" + plain(f),
    "CRLF": lambda f: plain(f, lineterminator="\r\n"),
    "CR": lambda f: plain(f, lineterminator="\r"),
    "no last newline": lambda f: plain(f).rstrip(),
    "all quoted": lambda f: plain(f, quoting=csv.QUOTE_ALL),
    "empty rows": lambda f: "\n" + with_line(plain(f), 9, ",,,,,\n \n") + ",,,,,\n\n",
    "empty columns": lambda f: plain(f).replace("\n", ",,\n"),
    "separator ends rows": lambda f: plain(f).replace("\n", ",\n").replace(",\n", "\n", 1),
    "spaces": lambda f: plain(f, sep=";").replace(";", " ;\u00a0"),
    "spaces outside quotes": lambda f: plain(f, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "sep line": lambda f: "sep=:\n" + plain(f, sep=":"),
    "title": lambda f: "Ward 5, spring\n\n" + plain(f),
    "padded title": lambda f: "Ward 5,,,,,\nTarget,ill,,,,\n" + plain(f),
    "index": lambda f: plain(f, index=True),
    "header twice": lambda f: plain(f[:20]) + plain(f[20:]),
    "totals": lambda f: plain(f) + "Total,2000,9.5,,80,\nAverage,50,1,,2,\n",
    "remark": lambda f: plain(f) + "\nSource: the ward's records\n",
    "header case": lambda f: "Ward,5,,spring,,2024\n" + plain(f.rename(columns=str.upper)),
    "case": lambda f: with_cell(f, 5, "ill", f.ill[5].upper()),
    "decomposed accents": lambda f: plain(f).replace("ü", "u\u0308", 2),
    **{
        f"gaps as {word}": lambda f, word=word: plain(f, na_rep=word)
        for word in ("NA", "N/A", "null", "None", "?", "-", "NaN")
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_ways_to_save(name, frame, read_text, assert_same):
    expected = read(frame, target="ill", client_column="site")
    assert_same(read_text(SAVED[name](frame), client_column="site"), expected)


def test_what_is_left_out_is_noted(frame, read_text):
    notes = read_text("Title\n" + plain(frame, index=True) + "Total,,1,2,,3,\n").notes
    assert notes[:3] == (
        "Line 2 is the header; the text above it is left out.",
        "Totals or remarks from line 43 on are left out.",
        "Left out for having no name: column 1.",
    )


REFUSED = {
    "Column 'age', line 9: '4O' is not a number": lambda f: with_cell(f, 7, "age", "4O"),
    "Column 'age', line 2: 'years' is not": lambda f: with_line(plain(f), 2, "-,years,,,,no"),
    "Column 'dose', line 9: '1,5' has another decimal": lambda f: with_cell(f, 7, "dose", "1,5"),
    "Column 'dose', line 9: '5%' has another unit": lambda f: with_cell(f, 7, "dose", "5%"),
    "Column 'dose', line 9: '-inf' is infinite": lambda f: with_cell(f, 7, "dose", "-inf"),
    "Column 'site', line 9: the cell names no client": lambda f: with_cell(f, 7, "site", ""),
    "line 5 has 3 cells, but the header on line 1 has 6": lambda f: with_line(plain(f), 5, "a,1,2"),
    "line 5 has 7 cells": lambda f: with_line(plain(f), 5, "Cork,30,1,200,dull,1,no"),
    "line 6 has 7 cells": lambda f: with_line(plain(f), 6, "Cork,30,1,200,dull,no,"),
    "line 6 has a stray": lambda f: with_line(plain(f), 6, 'Cork,1,2,",3,no\nCork,4,5,",6,no'),
    "line 42 has 2 cells": lambda f: plain(f) + "Cork,3",
    "line 5 has a stray or unclosed quote": lambda f: with_line(plain(f), 5, 'Cork,1,2,a,3,"no'),
    "line 5 looks like a row of totals": lambda f: with_line(plain(f), 5, "Subtotal,1,2,,3,no"),
    "line 42 are the totals": lambda f: plain(f) + f"Alle,{f.age.sum()},{f.cost.sum()},,,no\n",
    "Columns 2 and 5 are both named 'age'": lambda f: plain(f).replace("dose", "age "),
    "it is empty": lambda f: "\n,,\n",
    "0 rows with a value for 'ill'": lambda f: plain(f[:0]),
    "no columns separated by": lambda f: plain(f[["age", "ill"]], sep=" "),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message, frame, read_text):
    with pytest.raises(InputError, match=re.escape(message)):
        read_text(REFUSED[message](frame), client_column="site")


def test_lines_are_counted_through_titles_blanks_and_quoted_newlines(read_text):
    with pytest.raises(InputError, match="line 8: 'x'"):
        read_text('Title\n\na,b,ill\n1,"two\nlines",no\n\n2,c,yes\nx,c,no\n')


@pytest.mark.parametrize(
    ("separator", "cell", "beside", "value"),
    [
        (",", "1.234", "7", 1.234),
        (",", '"1,234"', "0.5", 1234),
        (",", '"1,234"', "7", None),
        (",", '"1,23,456"', "7", 123456),
        (";", "1.234", "0,5", 1234),
        (";", "1,234", "0,5", 1.234),
        (";", "1.234", "0.5", 1.234),
        (";", "1.234", "7", None),
        ("\t", "1.234", "0,5", 1234),
    ],
)
def test_the_other_columns_settle_a_mark(separator, cell, beside, value, read_text):
    def read_cells(first):
        rows = [("x", "y"), *[(beside, first), ("2", "5"), ("3", "900")] * 4]
        return read_text("\n".join(map(separator.join, rows)), "y", task="classification")

    if value is None:
        with pytest.raises(InputError, match=r"'y', line 2: '1.234' could have a decimal mark"):
            read_cells(cell)
    else:
        assert set(map(float, read_cells(cell).class_names)) == {value, 5, 900}


def test_a_column_keeps_its_own_mark_beside_another(read_text):
    splits = read_text("x;y\n" + "3.5E-05;1,234\n0.25;2,5\n" * 3, "y", task="classification")
    assert splits.class_names == ("1.234", "2.5")


def test_a_category_called_total_is_data(read_text):
    splits = read_text("knee,age,ill\n" + "partial,50,no\ntotal,60,yes\n" * 5)
    assert len(splits.train[0]) + len(splits.test[0]) == 10


@pytest.mark.parametrize(
    ("name", "encoding", "message"),
    [
        ("a.csv", "cp1252", "not UTF-8 text; .*encoding='cp1252'"),
        ("a.csv", "utf-16", "save it as CSV UTF-8"),
        ("a.XLSX", "utf-8", "does not open as a workbook"),
        ("a.parquet", "utf-8", "Cannot read .*a.parquet"),
    ],
)
def test_other_formats(name, encoding, message, frame, tmp_path):
    (tmp_path / name).write_text(plain(frame), encoding=encoding)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, target="ill")


def test_sources_that_are_not_tables(tmp_path):
    with pytest.raises(InputError, match="not a file"):
        open_table(tmp_path, ReadOptions(target="y"))
    for source, message in [(tmp_path / "a", "no such"), ([], "list")]:
        with pytest.raises(InputError, match=message):
            read(source, target="y")


def test_parquet_and_pandas_types(frame, tmp_path, assert_same):
    expected = read(frame, target="ill", client_column="site")
    path = tmp_path / "table.parquet"
    for variant in [
        frame.convert_dtypes(),
        frame.astype(object),
        frame.astype({"site": "category", "pain": "category", "ill": "category"}),
        frame.set_index("site"),
        frame.set_axis(frame.index**2),
        frame.assign(when=pd.date_range("2024", periods=40), vector=[[1, 2]] * 40, raw=b"\xff"),
    ]:
        variant.to_parquet(path, row_group_size=16)
        for source in (variant, path):
            assert_same(read(source, target="ill", client_column="site"), expected)


def test_a_frame_is_unchanged_and_its_errors_name_the_row(frame):
    frame = frame.astype(object)
    frame.loc[7, "age"] = "4O"
    before = frame.copy()
    with pytest.raises(InputError, match="'age', row 8: '4O'"):
        read(frame, target="ill")
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("what", LIMITS)
def test_limits(what, frame, read_text, monkeypatch):
    monkeypatch.setitem(LIMITS, what, 1)
    with pytest.raises(InputError, match=re.escape(f"limit of 1 {what}")):
        read_text(plain(frame))


def test_a_compressed_file_is_measured_expanded(frame, tmp_path, assert_same, monkeypatch):
    path = tmp_path / "table.csv.gz"
    frame.to_csv(path, index=False)
    assert_same(read(path, target="ill"), read(frame, target="ill"))
    monkeypatch.setitem(LIMITS, "bytes", path.stat().st_size)
    with pytest.raises(InputError, match="past the limit"):
        read(path, target="ill")


def test_parquet_is_measured_before_it_is_expanded(tmp_path):
    text = pa.DictionaryArray.from_arrays([0] * 100_000, ["x" * 100_000])
    pq.write_table(pa.table({"y": text}), tmp_path / "small.parquet", store_schema=False)
    with pytest.raises(InputError, match="limit of 2,000,000,000 bytes"):
        read(tmp_path / "small.parquet", target="y")
