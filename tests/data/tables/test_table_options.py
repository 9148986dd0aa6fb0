"""Encodings, tables with no header, workbooks, and what is only a guess."""

from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fewsync.core.errors import InputError
from fewsync.data import read

ROLES = {"target": "ill", "client_column": "site"}


@pytest.mark.parametrize(
    ("saved", "given"),
    [("cp1252", "windows-1252"), ("utf-16", "utf-16"), ("utf-8-sig", "utf-8")],
)
def test_an_encoding_that_is_given(frame, tmp_path, assert_same, saved, given):
    frame.to_csv(tmp_path / "a.csv", index=False, encoding=saved)
    assert_same(read(tmp_path / "a.csv", **ROLES, encoding=given), read(frame, **ROLES))
    (tmp_path / "a.txt").write_text("ü€" * 500, encoding=saved)
    assert read(tmp_path / "a.txt", encoding=given).class_names == ("ü", "€")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.csv", {"encoding": "ascii"}, "not ascii text"),
        ("a.csv", {"encoding": "ANSI-ish"}, "Unknown encoding"),
        ("a.csv", {"encoding": "hex"}, "Unknown encoding"),
        ("a.csv", {"sheet": "one"}, "sheet does not apply"),
        ("a.parquet", {"encoding": "cp1252"}, "encoding does not apply"),
        ("a.parquet", {"header": False}, "header does not apply"),
        ("a.npz", {"header": False}, "header does not apply"),
    ],
)
def test_options_that_cannot_be_right(frame, tmp_path, name, options, message):
    frame.to_csv(tmp_path / name, index=False)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, target="ill", **options)


def test_a_table_with_no_header(frame, tmp_path, assert_same):
    # Its first row has empty cells, and recurs further down.
    frame = pd.concat([frame[3:], frame[3:4]])
    frame.to_csv(tmp_path / "a.data", index=False, header=False)
    frame.to_excel(tmp_path / "a.xlsx", index=False, header=False)
    for name in ("a.data", "a.xlsx"):
        splits = read(tmp_path / name, target="c6", client_column="c1", header=False)
        assert_same(splits, read(frame, **ROLES))


@pytest.mark.parametrize(
    "rows",
    [
        [f"{40 + row}.0,{row % 2},{row % 2}" for row in range(30)],
        [f"{row}.5,?,{['setosa', 'virginica'][row % 2]}" for row in range(30)],
        [f"{'xy'[row % 2]},{'abc'[row % 3]},{'pq'[row // 15]}" for row in range(30)],
    ],
)
def test_errors_say_when_the_header_looks_like_data(read_text, rows):
    for target in (None, "outcome"):
        with pytest.raises(InputError, match=r"Line 1 .* looks like data.* header=False"):
            read_text("\n".join(rows), target)


def test_a_header_that_looks_like_data_is_still_the_header(read_text):
    splits = read_text("\n".join(f"{row * row}.5,{row % 2}" for row in range(30)), "0")
    assert len(splits.train[1]) + len(splits.test[1]) == 29
    assert "header=False" in splits.notes[0]


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,kind", "400,410,y"])
def test_numbers_may_name_columns(read_text, header):
    last = "ab" if "kind" in header else "01"
    rows = [f"{row % 7},{row % 5},{last[row % 2]}" for row in range(30)]
    splits = read_text("\n".join([header, *rows]), header.split(",")[-1])
    assert "header" not in " ".join(splits.notes)


def write_book(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([None if pd.isna(cell) else cell for cell in row])
    book.save(path)
    return path


def rows_of(frame):
    return [list(frame), *frame.to_numpy().tolist()]


def test_a_sheet_as_people_lay_it_out(frame, tmp_path, assert_same):
    frame["dose"] += 1.001  # Written as 1.234, beside text with a decimal comma.
    frame["dose"], frame["smokes"] = frame.dose.round(3), frame.age > 50
    typed = frame.assign(
        cost=frame.cost.map(lambda cost: str(cost).replace(".", ",")),
        dose=frame.dose.astype(object).fillna("n.a."),
        seen=date(2024, 3, 1),
    )
    rows = [["Ward 5"], [], *rows_of(typed), [], ["Total", 2000]]
    rows[5] += [None, "ask again"]
    path = write_book(tmp_path / "a.xlsx", about=[["Ward 5"]], data=[[None, *r] for r in rows])
    splits = read(path, **ROLES)
    assert_same(splits, read(frame, **ROLES))
    assert splits.notes[0] == "Sheet 'data' is read, and not 'Sheet', 'about'."


def test_a_sheet_is_named_if_several_could_be_meant(frame, tmp_path, assert_same):
    late = frame[20:].astype({"age": object})
    late.loc[23, "age"] = "4O"
    path = write_book(tmp_path / "a.xlsx", early=rows_of(frame[:20]), late=rows_of(late))
    assert_same(read(path, **ROLES, sheet="Early"), read(frame[:20], **ROLES))
    for sheet, message in [
        (None, "sheets 'early', 'late'; name one"),
        ("lat", "Did you mean 'late'"),
        ("late", "'age', row 5: '4O'"),
        ("Sheet", "it is empty"),
    ]:
        with pytest.raises(InputError, match=message):
            read(path, **ROLES, sheet=sheet)


def test_a_stray_cell_far_away_is_refused(frame, tmp_path):
    book = openpyxl.load_workbook(write_book(tmp_path / "a.xlsx", data=rows_of(frame)))
    book["data"]["XFD1048576"] = 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="limit"):
        read(tmp_path / "a.xlsx", **ROLES, sheet="data")


@pytest.mark.parametrize(
    ("name", "written", "guess"),
    [("a.npz", "{}", 30), ("a.csv", "{}", None), ("a.csv", "{:03}", 30)],
)
def test_a_guessed_task_says_so_and_can_be_overridden(tmp_path, name, written, guess):
    x, y = np.linspace(0, 1, 150), np.arange(150) % 30
    np.savez(tmp_path / "a.npz", x=x, y=y)
    pd.DataFrame({"x": x, "y": map(written.format, y)}).to_csv(tmp_path / "a.csv", index=False)
    splits = read(tmp_path / name, target="y")
    other = "regression" if guess else "classification"
    assert splits.classes == guess
    assert f"a guess, so set task to {other!r}" in " ".join(splits.notes)
    for task, classes in {"classification": 30, "regression": None}.items():
        splits = read(tmp_path / name, target="y", task=task)
        assert splits.classes == classes
        assert "guess" not in " ".join(splits.notes)


def test_a_feature_with_leading_zeros_is_guessed_to_be_codes(read_text):
    rows = [f"{row % 4:02},{row % 3}" for row in range(30)]
    assert "guessed to be codes" in read_text("\n".join(["age,ill", *rows])).notes[-1]


@pytest.mark.parametrize(
    ("sites", "names"),
    [
        (["1E3", "1000", "10E2", "7"], ("1000", "10E2", "1E3", "7")),
        (["+1", "1", "1.5E+01"], ("+1", "1", "1.5E+01")),
        (["10", "10.0", "1.0E+01", "7"], ("7", "10")),
        (["2E3", "2e3", "7"], ("7", "2000")),
    ],
)
def test_codes_that_are_equal_as_numbers(read_text, sites, names):
    rows = [f"{sites[row % len(sites)]},{row % 7},{row % 2}" for row in range(60)]
    text = "\n".join(["site,x,ill", *rows])
    assert read_text(text, client_column="site").owners.names == names
