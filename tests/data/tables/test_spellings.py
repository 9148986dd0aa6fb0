"""One value is one category or number however it was exported, and two values never are."""

import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from fewsync import InputError
from fewsync.data import natural, read
from fewsync.data.encoder import Categories
from fewsync.data.holdout import held_out
from fewsync.data.new_examples import read_new
from fewsync.data.spellings import match

LONG = 2**60


def write_sites(folder, column, **cells):
    for site, own in cells.items():
        table = pd.DataFrame({"dose": np.arange(24) / 7, "ill": ["no", "yes"] * 12})
        table.assign(**{column: own * (24 // len(own))}).to_csv(folder / f"{site}.csv", index=False)
    return folder


@pytest.mark.parametrize("column", ["ill", "ward_id"])
@pytest.mark.parametrize(
    ("north", "south"),
    [
        (["False", "True"], ["0", "1"]),
        (["no", "yes"], ["0.0", "1.0"]),
        (["N", "Y"], ["FALSE", "TRUE"]),
        (["high", "low"], ["High.", "Low."]),
        (["F", "M"], ["f", "m"]),
        (["007", "012"], ["7", "12"]),
        (["1", "X"], ["1.0", "X"]),
    ],
)
def test_sites_agree_however_they_write_a_value(column, north, south, tmp_path):
    splits = read(write_sites(tmp_path, column, north=north, south=south), target="ill")
    assert (splits.classes, splits.train[0].shape[1]) == (2, 1 if column == "ill" else 3)
    for tensor in splits.train:
        assert tensor[splits.owners.train == 0].equal(tensor[splits.owners.train == 1])


@pytest.mark.parametrize(
    ("north", "south"),
    [(["007", "7"], ["7", "X"]), (["007", "X"], ["7", "X", "007"]), (["NA", "X"], ["None", "X"])],
)
def test_different_codes_stay_apart_across_sites(north, south, tmp_path):
    assert read(write_sites(tmp_path, "ill", north=north, south=south), target="ill").classes == 3


@pytest.mark.parametrize(
    "cells",
    [
        {"a": ["neg", "pos"], "b": ["0", "1"]},
        {"a": ["ill"], "b": ["well"]},
        {"a": [0, 1], "b": [0, 1], "c": [2, 3]},
    ],
)
def test_sites_that_share_no_class_are_refused(cells, tmp_path):
    with pytest.raises(InputError, match="share no class of 'ill': 'a' has"):
        read(write_sites(tmp_path, "ill", **cells), target="ill")


@pytest.mark.parametrize(
    ("known", "names", "indices"),
    [
        ((False, True), ["1", "no", "T", "2"], [1, 0, 1, -1]),
        ((0, 1), ["F", "TRUE", "1.0"], [-1, 1, 1]),
        (("007", "1.1", "1"), ["7.0", "1,1", "1.10", "1,000"], [0, 1, -1, -1]),
        (("AA", "Aa", None), ["aa", "Aa", "NA", ""], [-1, 1, 2, 2]),
    ],
)
def test_new_spellings_match_only_what_they_must_mean(known, names, indices):
    assert match(names, Categories("", known)) == indices


@pytest.mark.parametrize("role", ["client_column", "target", "feature"])
@pytest.mark.parametrize(
    "ids", [[LONG, LONG + 1], [Decimal(LONG), Decimal(LONG + 1)], [str(LONG), str(LONG + 1)]]
)
def test_long_identifiers_stay_apart(role, ids, frame):
    table = frame[["age", "ill"]].assign(who=ids * 20)
    splits = read(table, **{"target": "ill"} | ({} if role == "feature" else {role: "who"}))
    found = splits.owners.names if splits.owners else splits.class_names
    found = splits.encoder.inputs.columns[-1].labels if role == "feature" else found
    assert found == (str(LONG), str(LONG + 1))


def test_codes_that_are_equal_as_numbers_are_different_classes(frame):
    splits = read(frame.assign(ill=["1.1", "1.10"] * 20), target="ill", task="classification")
    assert splits.encoder.target.labels == ("1.1", "1.10")


def test_identifiers_survive_files_of_different_types(frame, tmp_path):
    frame.assign(site=[LONG, LONG + 1] * 20).to_parquet(tmp_path / "a.parquet")
    frame.assign(site=5.0).to_parquet(tmp_path / "b.parquet")
    assert len(read(tmp_path, target="ill", client_column="site").owners.names) == 3
    assert len(natural([LONG, LONG + 1, 0.5])) == 3


def test_identifiers_that_were_rounded_are_refused(frame, tmp_path):
    for ids in (float(LONG), "1.15292E+18"):
        with pytest.raises(InputError, match="has lost its last digits"):
            read(frame.assign(site=ids), target="ill", client_column="site")
    for name, ids in {"a": np.array([LONG, LONG + 1], np.uint64), "b": np.array([1, 2])}.items():
        np.savez(tmp_path / name, x=np.eye(8), y=[0, 1] * 4, clients=ids.repeat(4))
    with pytest.raises(InputError, match="too long for float64"):
        read(tmp_path)


@pytest.mark.parametrize("form", ["{} kg", "{}mg/dL", "{} °C", "EUR {}", "{} kg/m2", "{} mm Hg"])
def test_measurements_with_a_unit_are_numbers(form, frame, assert_same):
    written = frame.assign(cost=frame.cost.map(form.format))
    splits = read(written, target="ill")
    assert_same(splits, read(frame, target="ill"))
    assert read_new(written[:1], splits.encoder).inputs.equal(
        read_new(frame[:1], splits.encoder)[0]
    )
    with pytest.raises(InputError, match="is in lb, but the training rows were in"):
        read_new(frame.assign(cost="5 lb"), splits.encoder)
    written.loc[5, "cost"] = "5 lb"
    with pytest.raises(InputError, match="row 6: '5 lb' has another unit"):
        read(written, target="ill")


def test_a_column_that_is_left_out_on_a_guess_is_logged(frame, caplog):
    read(frame.assign(pressure=[f"{120 + n}/80" for n in range(40)], id=range(40)), target="ill")
    assert [record.message.split()[2] for record in caplog.records] == ["'pressure'"]


def test_a_per_cent_sign_may_not_be_lost(frame):
    encoder = read(frame.assign(age=frame.age.map("{}%".format)), target="ill").encoder
    with pytest.raises(InputError, match="has no % sign"):
        read_new(frame.assign(age=0.4), encoder)


def test_true_and_false_fill_a_column_of_ones_and_zeros_only(frame):
    table = frame.assign(smokes=[0, 1] * 20)
    encoder = read(table, target="ill").encoder
    words = table.assign(smokes=[False, True] * 20)
    assert read_new(words, encoder).inputs.equal(read_new(table, encoder).inputs)
    with pytest.raises(InputError, match="'yes' is not a number"):
        read_new(table.assign(age="yes"), encoder)


@pytest.mark.parametrize(
    ("trained", "new", "value"),
    [
        ("0,5 2,25 1,021", "x;z\n1,021;1", 1.021),
        ("1.021 2.500,5 980", "x;z\n1.021;1", 1021),
        ("0,5 2,25 1,021", "x,z\n1.021,1", 1.021),
        ("1021 2500 980", "x;z\n1021;1", 1021),
        ("1021 1040 980", "x;z\n1.021;1", 1021),
    ],
)
def test_one_row_is_read_by_what_training_settled(trained, new, value, read_text, tmp_path):
    rows = [f"{cell};{at % 2}" for at, cell in enumerate(trained.split() * 8)]
    encoder = read_text("\n".join(["x;ill", *rows])).encoder
    (tmp_path / "new.csv").write_text(new)
    expected = read_new(pd.DataFrame({"x": [value]}), encoder).inputs
    assert read_new(tmp_path / "new.csv", encoder).inputs.equal(expected)


@pytest.mark.parametrize(
    ("last", "trained", "predicted"),
    [
        ("Max,4,12.5,1", 11, 11),
        ("Count,4,12.5,1", 11, 11),
        ("Max,9,19.5,1", 10, 11),
        ("Mean,4.5,15,0.5", 10, 10),
        ("Total,45,150,5", 10, 10),
        ("Max,4,,", 10, 11),
    ],
)
def test_a_last_row_is_a_summary_only_if_its_numbers_are(
    last, trained, predicted, read_text, tmp_path
):
    rows = [f"dog {n},{n},{n + 10}.5,{n % 2}" for n in range(10)]
    splits = read_text("\n".join(["dog,age,weight,ill", *rows, last]))
    assert len(splits.train[1]) + len(splits.test[1]) == trained
    assert len(read_new(tmp_path / "table.csv", splits.encoder).inputs) == predicted


def test_codes_among_numbers_are_categories_but_a_slip_is_not():
    codes = [*map(str, range(400, 415)), "250.01", "V58", "E849.0", "12A"]
    table = pd.DataFrame({"code": codes * 10, "ill": [0, 1] * 95})
    assert set(read(table, target="ill").encoder.inputs.columns[0].labels) == set(codes)
    with pytest.raises(InputError, match="'4O1' is not a number"):
        read(table.assign(code=["4O1", *map(str, range(189))]), target="ill")


def test_the_row_names_of_r(frame, read_text, assert_same):
    text = frame.set_axis(frame.index.astype(str)).to_csv(index_label=False, quoting=2)
    assert_same(read_text(text), read(frame, target="ill"))
    with pytest.raises(InputError, match="row name, add a cell above"):
        read_text(frame.to_csv(index_label=False))


def test_merged_cells_count_for_every_row(frame, tmp_path, assert_same):
    frame = frame.sort_values("site")
    frame.set_index(["site", "age"]).to_excel(tmp_path / "a.xlsx", startrow=2)
    book = openpyxl.load_workbook(tmp_path / "a.xlsx")
    assert len(book.active.merged_cells.ranges) == 3
    book.active["A1"] = "Our patients"
    book.active.merge_cells("A1:F2")
    book.save(tmp_path / "a.xlsx")
    roles = {"target": "ill", "client_column": "site"}
    assert_same(read(tmp_path / "a.xlsx", **roles), read(frame, **roles))


@pytest.mark.parametrize(
    ("cell", "value", "message"),
    [
        ("C7", "#DIV/0!", "'cost', row 7: '#DIV/0!' .* a formula's error"),
        ("D7", "#REF!", "'pain', row 7: '#REF!' .* a formula's error"),
        ("C7", "=B7*2", "'cost', row 7: .* a formula with no value"),
    ],
)
def test_failed_formulas_are_refused_unless_ignored(cell, value, message, frame, tmp_path):
    frame.to_excel(path := tmp_path / "a.xlsx", index=False)
    book = openpyxl.load_workbook(path)
    book.active[cell] = value
    book.save(path)
    with pytest.raises(InputError, match=message):
        read(path, target="ill")
    assert read(path, target="ill", ignore=["cost", "pain"]).classes == 2


def test_merged_cells_and_errors_in_an_opendocument_sheet(tmp_path):
    def cell(text, more=""):
        kind = 'office:value-type="string"'
        return f"<table:table-cell {kind} {more}><text:p>{text}</text:p></table:table-cell>"

    rows = [cell("arm") + cell("ratio") + cell("y")]
    for n in range(20):
        arm = cell("ab"[n // 10], 'table:number-rows-spanned="10"')
        ratio = cell("#DIV/0!", 'office:string-value="" calcext:value-type="error"')
        start = "<table:covered-table-cell/>" if n % 10 else arm
        rows.append(start + (ratio if n == 3 else cell(n / 4)) + cell(n % 2))
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text", "calcext")
    )
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        sheet = f'<table:table table:name="s">{body}</table:table>'
        file.writestr("content.xml", f"<office:body {spaces}>{sheet}</office:body>")
    with pytest.raises(InputError, match="'ratio', row 5: '#DIV/0!'"):
        read(path, target="y")
    expected = torch.eye(2).repeat_interleave(10, 0)[~held_out(20, 0.2)]
    assert read(path, target="y", ignore="ratio").train[0].equal(expected)


def test_one_file_of_a_folder_has_its_own_encoding(tmp_path):
    write_sites(tmp_path, "ill", cork=["groß", "klein"], oslo=["groß", "klein"])
    (tmp_path / "oslo.csv").write_text((tmp_path / "oslo.csv").read_text("utf-8"), "cp1252")
    with pytest.raises(InputError, match=r"--encoding oslo\.csv=cp1252"):
        read(tmp_path, target="ill")
    for encoding in ({"oslo.csv": "cp1252"}, "cork=utf-8, oslo.csv=cp1252"):
        assert read(tmp_path, target="ill", encoding=encoding).class_names == ("groß", "klein")
    with pytest.raises(InputError, match=r"Did you mean 'oslo\.csv'"):
        read(tmp_path, target="ill", encoding="olso.csv=cp1252")
