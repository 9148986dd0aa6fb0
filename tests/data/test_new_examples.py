"""New examples get the very features that the same examples had in training."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fewsync import InputError, data
from fewsync.data.holdout import held_out
from fewsync.data.new_examples import read_new
from fewsync.data.options import ReadOptions
from fewsync.data.reader import read_source


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def patients(seed=0, size=60):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "grade": rng.choice(["average", "None", "poor"], size),
            "age": rng.integers(20, 90, size),
            "dose": rng.uniform(0, 5, size).round(2),
            "ward": rng.choice(["007", "012", "300"], size),
            "smokes": rng.choice([True, False], size),
            "noted": np.where(rng.random(size) < 0.5, 1, np.nan),
            "cost": [f"${n}" for n in rng.integers(5, 50, size)],
            "ill": rng.choice(["no", "yes"], size),
        }
    )
    table.loc[rng.choice(size, 8), "dose"] = None
    return table


def in_order(splits):
    is_test = torch.from_numpy(held_out(len(splits.train[0]) + len(splits.test[0]), 0.2))
    inputs = torch.empty(len(is_test), splits.train[0].shape[1])
    inputs[~is_test], inputs[is_test] = splits.train[0], splits.test[0]
    return inputs


@pytest.mark.parametrize("seed", range(3))
def test_any_rows_in_any_order_of_columns_and_any_format(seed, tmp_path, caplog):
    table, rng = patients(seed), np.random.default_rng(seed)
    splits = data.read(table, target="ill")
    rows = rng.choice(len(table), (1, 5, 40)[seed], replace=False)
    new = table.iloc[rows][rng.permutation(table.columns[:-1])].rename(columns={"age": " AGE"})
    new.to_csv(tmp_path / "a.csv", index=False)
    new.to_csv(tmp_path / "b.csv", sep=";", decimal=",")
    new.to_parquet(tmp_path / "c.parquet")
    new.to_excel(tmp_path / "d.xlsx", index=False)
    # pandas takes the ward for a number, and the grade "None" for a gap.
    for source in (new, pd.read_csv(tmp_path / "a.csv"), *tmp_path.iterdir()):
        assert_equal(read_new(source, splits.encoder).inputs, in_order(splits)[rows])
    assert not caplog.text


def test_a_known_category_in_the_last_row_is_no_footer(tmp_path):
    table = patients()
    table.iloc[[0] * 3].assign(grade=["poor", "poor", "average"]).to_csv(
        tmp_path / "a.csv", index=False
    )
    new = read_new(tmp_path / "a.csv", data.read(table, target="ill").encoder)
    assert (new.places.name, list(new.places)) == ("line", [2, 3, 4])


def test_a_single_column(tmp_path):
    splits = data.read(patients()[["age", "ill"]], target="ill")
    (tmp_path / "a.csv").write_text(f"age\n{patients().age[0]}\n")
    assert_equal(read_new(tmp_path / "a.csv", splits.encoder).inputs, in_order(splits)[:1])


def test_without_a_header_the_target_may_be_absent(tmp_path):
    table, path = patients()[["age", "ill", "dose"]], tmp_path / "a.csv"
    table.to_csv(path, header=False, index=False)
    splits = data.read(path, target="c2", header=False)
    for columns in (["age", "ill", "dose"], ["age", "dose"]):
        table[columns].to_csv(path, header=False, index=False)
        assert_equal(read_new(path, splits.encoder).inputs, in_order(splits))
    table.to_csv(path, header=False)
    with pytest.raises(InputError, match="need the 3 columns"):
        read_new(path, splits.encoder)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda t: t.drop(columns=["age", "ward"]), "lacks 2 columns .*'age', 'ward'"),
        (lambda t: t.assign(age="old"), "'age', row 1: 'old' is not a number"),
        (lambda t: t.assign(age=pd.Timestamp(0)), "'age' must hold numbers or text"),
        (lambda t: t.assign(cost="€5"), r"is in €, but the training rows were in \$"),
        (lambda t: pd.concat([t, t.age], axis=1), "Several columns are named 'age'"),
        (lambda t: t.assign(age="50%"), "is in %, but the training rows had no unit"),
        (lambda t: t.assign(age="50 months"), "is in months, but"),
        (lambda t: t[:0], "no rows"),
        (lambda t: t.to_numpy(), "trained on a table"),
    ],
)
def test_refused_tables(change, said):
    with pytest.raises(InputError, match=said):
        read_new(change(patients()), data.read(patients(), target="ill").encoder)


@pytest.mark.parametrize(
    ("change", "said", "zeros"),
    [
        ({"grade": "fine"}, "grade, row 1: 'fine' is none of the training categories", [0, 1, 2]),
        ({"age": None}, "age, row 1: the cell is empty", [3]),
        ({"age": 20_000}, "age: far from the training mean", []),
    ],
)
def test_doubtful_cells_are_pointed_out(change, said, zeros, caplog):
    new = read_new(patients()[:3].assign(**change), data.read(patients(), target="ill").encoder)
    assert said in caplog.text
    assert not new.inputs[:, zeros].any()


@pytest.mark.parametrize(
    "cells", [[0, 4], [True, False], ["007", "010"], ["Ja", "Nein"], [0.5, 2.5], [1, 2**60 + 1]]
)
def test_labels_keep_their_type(cells):
    table = patients().assign(ill=cells * 30)
    task = None if isinstance(cells[0], str) else "classification"
    labels = data.read(table, target="ill", task=task).encoder.target.labels
    assert [(label, type(label)) for label in labels] == [(c, type(c)) for c in sorted(cells)]


def npz(path, x, y=(3, 7)):
    y = np.resize(y, len(x))
    np.savez(path, x=x[:20], y=y[:20], x_test=x[20:], y_test=y[20:])
    return data.read(path)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (4, 4), (5, 6, 3), (3, 5, 6)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_arrays(shape, dtype, tmp_path):
    x = np.random.default_rng(0).uniform(0, 255, (24, *shape)).astype(dtype)
    splits = npz(tmp_path / "a.npz", x)
    np.savez(tmp_path / "b.npz", x[20:])
    np.save(tmp_path / "c.npy", x[20:])
    for source in (x[20:], torch.from_numpy(x[20:]), tmp_path / "b.npz", tmp_path / "c.npy"):
        assert_equal(read_new(source, splits.encoder).inputs, splits.test[0])
    assert splits.encoder.target.labels == (3, 7)


def test_pixels_on_another_scale_are_refused(tmp_path):
    x = np.random.default_rng(0).integers(0, 17, (24, 8, 8), np.uint8)
    encoder = npz(tmp_path / "a.npz", x).encoder
    for source, said in [
        (x / 16, "whole levels from 0 to 16"),
        (Image.new("L", (8, 8)), "not trained on pictures"),
        (x[0], r"each example of shape \(1, 8, 8\)"),
    ]:
        with pytest.raises(InputError, match=said):
            read_new(source, encoder)


def test_libsvm_rows_keep_their_indices(tmp_path):
    (tmp_path / "a").write_text("1 1:2 3:1\n-1 2:4 4:1\n" * 5)
    (tmp_path / "a.t").write_text("1 2:3\n")
    splits = data.read(tmp_path / "a")
    assert_equal(read_new(tmp_path / "a.t", splits.encoder).inputs, splits.test[0])
    (tmp_path / "b").write_text("1 0:3\n")
    with pytest.raises(InputError, match="index 0, but the model takes only 1 to 4"):
        read_new(tmp_path / "b", splits.encoder)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_pictures(mode, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("train/a/1", "train/a/2", "train/b/1", "test/a/1", "test/b/1"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (9, 12, 3) if "train" in name else (20, 7, 3), np.uint8)
        Image.fromarray(pixels).convert(mode).save(tmp_path / f"{name}.png")
    splits, files = data.read(tmp_path), sorted(tmp_path.glob("test/*/*"))
    for source in (tmp_path / "test", files, [Image.open(file) for file in files]):
        assert_equal(read_new(source, splits.encoder).inputs, splits.test[0])
    grey, colour = (read_new(Image.new(m, (3, 3), "grey"), splits.encoder) for m in ("L", "RGB"))
    assert_equal(grey.inputs, colour.inputs)


def test_text(tmp_path):
    text = "to be, or not to be: " * 30
    (tmp_path / "a.txt").write_text(text)
    splits = data.read(tmp_path / "a.txt")
    assert_equal(read_new([text[:80], text[:82]], splits.encoder).inputs, splits.train[0][[0, 2]])
    with pytest.raises(InputError, match="Text 1 has '!'"):
        read_new([text + "!"], splits.encoder)

    (tmp_path / "b.txt").write_text("to or not " * 60)
    fewer = read_source(tmp_path / "b.txt", ReadOptions().applying(splits.encoder))
    window = [*fewer.train[0][0, :3], fewer.train[1][0]]
    assert "".join(splits.class_names[index] for index in window) == "to t"


@pytest.mark.parametrize("targets", [[(3, 5, 7), (5, 7)], [(0.5, 1.5), (10.5, 30.5)]])
def test_other_arrays_in_an_earlier_encoding(targets, tmp_path):
    x = np.random.default_rng(0).normal(size=(24, 3))
    encoder = npz(tmp_path / "a.npz", x, targets[0]).encoder
    npz(tmp_path / "b.npz", 2 * x + 1, targets[1])
    later = read_source(tmp_path / "b.npz", ReadOptions().applying(encoder))
    expected = (2 * x[20:] + 1 - x[:20].mean(0)) / x[:20].std(0)
    torch.testing.assert_close(later.test[0], torch.from_numpy(expected).float())
    assert later.test[1].flatten().tolist() == ([1, 2] if later.classes else [19, 59]) * 2
