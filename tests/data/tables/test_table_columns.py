"""How columns become inputs, targets and clients."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fewsync.core.errors import InputError
from fewsync.data import read
from fewsync.data.holdout import held_out

TEST = held_out(40, 0.2)
quick = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def note(splits, column):
    (line,) = (line for line in splits.notes if line.startswith(f"{column}: "))
    return line


def test_inputs_match_scikit_learn_fitted_on_training_rows(frame):
    frame.loc[TEST.argmax(), ["age", "pain"]] = 900, "unseen"
    splits = read(frame, target="ill", ignore=["site"])
    numbers, pain = frame[["age", "cost", "dose"]], frame[["pain"]].fillna("~")
    scaled = np.nan_to_num(StandardScaler().fit(numbers[~TEST]).transform(numbers))
    hot = OneHotEncoder(handle_unknown="ignore").fit(pain[~TEST]).transform(pain).toarray()
    expected = np.column_stack([scaled[:, :2], hot, scaled[:, 2], frame.dose.isna()])
    for (inputs, targets), rows in [(splits.train, ~TEST), (splits.test, TEST)]:
        torch.testing.assert_close(inputs, torch.tensor(expected[rows], dtype=torch.float32))
        assert targets.dtype == torch.int64
        assert [splits.class_names[target] for target in targets] == list(frame.ill[rows])
    assert (splits.classes, splits.model, splits.owners) == (2, "mlp", None)
    assert "1 rare or unseen" in note(splits, "pain")


def test_regression_is_scaled_by_the_training_rows(frame):
    splits = read(frame, target="cost")
    mean, deviation = frame.cost[~TEST].mean(), frame.cost[~TEST].std(ddof=0)
    expected = (frame[["cost"]][TEST].to_numpy() - mean) / deviation
    torch.testing.assert_close(splits.test[1], torch.tensor(expected, dtype=torch.float32))
    assert splits.classes is None
    assert f"mean {mean:.7g} and deviation {deviation:.7g}" in note(splits, "cost")


def test_clients_keep_their_rows(frame):
    splits = read(
        frame.assign(copy=frame.site), target="copy", client_column="site", test_share=0.5
    )
    assert splits.owners.names == splits.class_names == ("Cork", "Oslo", "Zürich")
    np.testing.assert_array_equal(splits.owners.train, splits.train[1])
    np.testing.assert_array_equal(splits.owners.test, splits.test[1])
    halves = frame.site.value_counts().sort_index() / 2
    np.testing.assert_allclose(np.bincount(splits.owners.test), halves, atol=0.5)
    assert splits.train[0].shape[1] == 1 + 1 + 4 + 2 + 2


@pytest.mark.parametrize(
    "names",
    [("2", "10"), ("1.1", "1.10"), ("007", "7"), ("1", "2", "HQ"), (str(2**60), str(2**60 + 1))],
)
def test_client_names(names, frame):
    frame["site"] = np.resize(names, 40)
    assert read(frame, target="ill", client_column="site").owners.names == names


def test_rows_without_a_target_are_counted(frame, assert_same):
    splits = read(frame, target="dose")
    assert_same(splits, read(frame.dropna(), target="dose"))
    assert splits.notes[0] == "Left out 3 rows with no target, first at row 4."


@pytest.mark.parametrize(
    ("cells", "task", "names"),
    [
        (["10", "2", "2.0", "-1", "NA"], None, ("-1", "2", "10")),
        (["007", "07", "7"], None, ("007", "07", "7")),
        (["NA", "EU", ""], None, ("EU", "NA")),
        (["None", "Mild"], None, ("Mild", "None")),
        (["a", "A"], None, ("A", "a")),
        (["0", "1", "2", "3+"], None, ("0", "1", "2", "3+")),
        ([True, False], None, ("false", "true")),
        ([0.5, 1.5], None, ()),
        ([0.5, 1.5], "classification", ("0.5", "1.5")),
        ([0, 1], "regression", ()),
        (range(20), None, tuple(map(str, range(20)))),
        (range(21), None, ()),
    ],
)
def test_tasks_and_class_names(cells, task, names, frame):
    frame["ill"] = np.resize(cells, 40)
    splits = read(frame, target="ill", task=task)
    assert (splits.class_names, splits.classes) == (names, len(names) or None)


@pytest.mark.parametrize(
    ("name", "cells", "said", "width"),
    [
        ("x", range(7, 47), "row numbers", 0),
        ("x", range(0, 80, 2), "number", 1),
        ("PatientId", range(0, 80, 2), "identifiers", 0),
        ("ward_id", [5, 70, 9], "categories", 3),
        ("lipid", [5, 70, 9], "number", 1),
        ("x", [f"felt {n} times better" for n in range(40)], "free text", 0),
        ("x", ["2024-01-05 10:00", "2024-02-06 11:30"], "dates", 0),
        ("x", ["1.2.2024", "5 Jan 2024", "Jan 5, 2024"], "dates", 0),
        ("x", [0.1], "constant", 0),
        ("x", [1e-320, 2e-320], "constant", 0),
        ("x", ["same"], "constant", 0),
        ("x", [None], "empty", 0),
        ("x", [1, None], "marked", 1),
        ("x", ["01234", "90210"], "categories '01234', '90210'", 2),
        ("x", ["None", "Low", None], "'None' (row 1) is read as a name", 3),
        ("x", ["Male", "Male", "male", "Female"], "'male' (row 3) is read as 'Male'", 2),
        ("x", ["Mael"] + ["Male", "Female"] * 20, "'Mael' (row 1) occurs only once", 3),
        ("x", ["10%", "30 %"], "number", 1),
    ],
)
def test_column_rules(name, cells, said, width, frame):
    table = frame[["age", "ill"]].assign(**{name: np.resize(cells, 40)})
    splits = read(table, target="ill")
    assert said in note(splits, name)
    assert splits.train[0].shape[1] == 1 + width


def test_declared_categories_stay_so(frame, tmp_path):
    table = pd.DataFrame({"x": pd.Categorical(np.resize(["5", "70", "9"], 40)), "ill": frame.ill})
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet"):
        assert read(source, target="ill").train[0].shape[1] == 3


def test_bins_are_categories_and_numbered_classes_keep_their_order(frame):
    grades = pd.Categorical(np.resize([10, 2], 40))
    splits = read(pd.DataFrame({"x": pd.cut(frame.age, 3), "y": grades}), target="y")
    assert (splits.train[0].shape[1], splits.class_names) == (3, ("2", "10"))


def test_only_the_commonest_categories_get_a_feature():
    cells = [f"common {n}" for n in range(100)] * 20 + [f"a{n}" for n in range(200)]
    splits = read(pd.DataFrame({"x": cells, "y": np.resize([0, 1], 2200)}), target="y")
    inputs = torch.cat([splits.train[0], splits.test[0]])
    assert inputs.sum(0).tolist() == [20] * 100


def test_notes_of_a_wide_table_are_grouped():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(10, 60)))
    assert read(table, target="0").notes[1:] == (
        "'1', '2', '3', '4', '5', '6' and 53 more: number",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "one of 'site', 'age', 'cost', 'pain', 'dose', 'ill'"),
        ({"target": "Cots"}, "Did you mean 'cost'"),
        ({"client_column": "sites"}, "Did you mean 'site'"),
        ({"ignore": "pian"}, "Did you mean 'pain'"),
        ({"task": "regresion"}, "Did you mean 'regression'"),
        ({"task": "regression"}, "'ill', row 1: '(no|yes)' is not a number"),
        ({"client_column": "ill"}, "both the target and the client"),
        ({"ignore": ["site", "age", "cost", "pain", "dose"]}, "No column is left"),
        ({"target": "cost", "task": "classification"}, "differs in every row"),
        ({"test_share": 1}, "test_share"),
    ],
)
def test_wrong_options(options, message, frame):
    with pytest.raises(InputError, match=message):
        read(frame, **{"target": "ill", **options})


@pytest.mark.parametrize("value", ["yes", 0.1])
def test_a_constant_target_is_refused(value, frame):
    with pytest.raises(InputError, match=r"'ill' has (only one class|one value)"):
        read(frame.assign(ill=value), target="ill")


@quick
@given(
    cents=st.lists(st.integers(-(10**11), 10**11), min_size=2, max_size=6, unique=True),
    marks=st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_written_numbers_keep_their_value(cents, marks, read_text):
    cells = [f"{n / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents] * 3
    text = "x;y\n" + "".join(f"{2 * row};{cell}\n" for row, cell in enumerate(cells))
    names = read_text(text, "y", task="classification").class_names
    assert list(map(float, names)) == [n / 100 for n in sorted(cents)]


CELLS = ["1", "2", "0.5", "1,234", "007", "", "NA", "a", "b", "Total", '"', ";", "1e999", "$1", "y"]


def test_a_few_odd_cells_give_finite_tensors_or_a_message(read_text):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(60):
        rows = np.array([[f"{row}.5", "ab"[row % 2], "yn"[row // 4]] for row in range(8)], object)
        rows.flat[rng.choice(rows.size, 2)] = rng.choice(CELLS, 2)
        try:
            splits = read_text("\n".join(map("\t".join, [["a", "b", "y"], *rows])), "y")
        except InputError:
            refused += 1
            continue
        for inputs, targets in (splits.train, splits.test):
            assert len(inputs) == len(targets) > 0
            assert inputs.isfinite().all()
            assert targets.isfinite().all()
    assert 0 < refused < 40


@pytest.mark.skipif("FEWSYNC_TEST_DATA" not in os.environ, reason="needs the real tables")
def test_real_tables():
    folder = Path(os.environ["FEWSYNC_TEST_DATA"], "tabular")
    heart = read(folder / "heart_disease_uci.csv", target="HeartDisease", client_column="dataset")
    assert (len(heart.train[0]), len(heart.test[0]), heart.classes) == (735, 185, 5)
    assert heart.owners.names == ("Cleveland", "Hungary", "Switzerland", "VA Long Beach")
    assert "left out" in note(heart, "id")

    voices = read(
        folder / "parkinsons_updrs.csv",
        target="total_UPDRS",
        client_column="subject#",
        ignore=["motor_UPDRS"],
    )
    assert (voices.train[0].shape, voices.train[1].shape) == ((4699, 19), (4699, 1))
    assert voices.owners.names == tuple(map(str, range(1, 43)))
