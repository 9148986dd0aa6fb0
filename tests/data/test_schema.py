"""A schema states the encoding, so that nothing is guessed or taken from the data."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import dump_svmlight_file

from fewsync import InputError
from fewsync.data import read
from fewsync.data.holdout import held_out
from fewsync.data.options import ReadOptions
from fewsync.data.reader import read_source
from fewsync.data.schema import read_schema, schema_text
from tests.tiny_data import write_picture

BY_HAND = """
[target]
name = "ill"
kind = "classes"
classes = ["yes", "no"]

[columns.age]
kind = "number"
mean = 50
scale = 10
mark_empty = true

[columns.ward]
kind = "categories"
categories = ["007", "12", ""]
"""
TABLE = pd.DataFrame(
    {
        "Ward": ["007", "12", None, "99", "12"],
        "note": list("vwxyz"),
        "age": [40, None, 65, 50, 70],
        "ill": [True, False, False, True, False],
    }
)


@pytest.fixture
def schema(tmp_path):
    def write(text):
        (tmp_path / "schema.toml").write_text(text, encoding="utf-8")
        return tmp_path / "schema.toml"

    return write


def draft(source, **options):
    splits = read_source(source, ReadOptions(purpose="schema", **options))
    return schema_text(splits.encoder, splits.left_out)


def test_a_schema_is_applied_as_written(schema, caplog):
    splits = read(TABLE, schema=schema("\ufeff" + BY_HAND))
    inputs = [[-1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [1.5, 0, 0, 0, 1], [0] * 5, [2, 0, 0, 1, 0]]
    inputs, targets, test = torch.tensor(inputs), torch.tensor([0, 1, 1, 0, 1]), held_out(5, 0.2)
    torch.testing.assert_close(splits.train, (inputs[~test], targets[~test]))
    torch.testing.assert_close(splits.test, (inputs[test], targets[test]))
    assert splits.class_names == ("yes", "no")
    assert "'99' is none of the training categories" in caplog.text


def test_a_site_may_have_one_class_and_columns_of_its_own(schema, tmp_path):
    (tmp_path / "sites").mkdir()
    TABLE.assign(ill="yes").to_csv(tmp_path / "sites/a.csv", index=False)
    TABLE.assign(ill=0, extra=1).drop(columns="note").to_parquet(tmp_path / "sites/b.parquet")
    both = read(tmp_path / "sites", schema=schema(BY_HAND))
    assert both.train[1].tolist() == both.owners.train.tolist()
    alone = read(tmp_path / "sites/b.parquet", schema=schema(BY_HAND))
    torch.testing.assert_close(alone.train[0], both.train[0][both.owners.train == 1])


def test_a_draft_lists_what_only_test_rows_have_but_is_not_scaled_by_them(schema):
    test = held_out(40, 0.2)
    table = pd.DataFrame(
        {
            "kind": np.where(test, "rare", ["a", "b"] * 20),
            'x\n"1".': np.where(test, 900, [1, 3] * 20),
            "zip": [10, 20] * 20,
            "id": range(40),
            "y": [0, 1] * 20,
        }
    )
    text = draft(table, target="y", categorical=("zip",))
    kind, x, zips = read_schema(schema(text)).inputs.columns
    assert (kind.labels, zips.labels) == (("a", "b", "rare"), ("10", "20"))
    assert x.mean == table.iloc[~test, 1].mean()
    assert "'id' is left out" in text


def write_source(kind, path, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(1, 9 + seed, (20, 4)), np.arange(20) % 2
    path.mkdir()
    match kind:
        case "table" | "regression":
            frame = pd.DataFrame(x).add_prefix("x").assign(y=y if kind == "table" else x.sum(1))
            frame.to_csv(path := path / "a.csv", sep=";", decimal=",", index=False)
        case "npz":
            np.savez(path := path / "a.npz", x=x, y=y)
        case "libsvm":
            x[:, 3 - seed :] *= not seed  # The second file never has the last indices.
            dump_svmlight_file(x, y, str(path := path / "a.libsvm"))
        case "pictures":
            for n in range(10):
                shape = (9, 9) if seed else (6, 8, 3)
                write_picture(
                    path / "ab"[n % 2] / f"{n}.png", rng.integers(0, 256, shape, np.uint8)
                )
        case "text":
            (path := path / "a.txt").write_text('to "be",\nor not\\ '[: 17 - 9 * seed] * 70)
    return path


@pytest.mark.parametrize("kind", ["table", "regression", "npz", "libsvm", "pictures", "text"])
def test_every_format_is_drafted_and_then_takes_nothing_from_other_data(kind, schema, tmp_path):
    public, private = (write_source(kind, tmp_path / str(seed), seed) for seed in (0, 1))
    options = {"target": "y"} if public.suffix == ".csv" else {}
    path, fitted = schema(draft(public, **options)), read(public, **options)
    torch.testing.assert_close(read(public, schema=path).train, fitted.train, rtol=0, atol=0)
    applied = read(private, schema=path)
    assert applied.encoder == fitted.encoder != read(private, **options).encoder
    assert applied.train[0].shape[1:] == fitted.train[0].shape[1:]


def test_fixed_constants_for_pictures(schema, tmp_path):
    for n in range(6):
        write_picture(tmp_path / "ab"[n % 2] / f"{n}.png", np.full((5, 5), 192, np.uint8))
    text = '[target]\nkind = "classes"\nclasses = ["c", "b", "a"]\n'
    text += "[arrays]\nshape = [3, 4, 4]\nbrightest = 255\nmean = 128\nscale = 64"
    inputs, targets = read(tmp_path, schema=schema(text)).train
    assert inputs.equal(torch.ones(5, 3, 4, 4))
    assert set(targets.tolist()) == {1, 2}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scale = 10", "", "columns.age.scale is missing"),
        ("scale = 10", "scale = 10\nstd = 3", "columns.age.std is not a key"),
        ("mean = 50", "mean = nan", "columns.age.mean should be a finite"),
        ("scale = 10\nmark_empty = true", "scale = 0", "scale of the column 'age' must be above 0"),
        ('"number"', '"numeric"', "columns.age must be of the kinds 'number', 'categories'"),
        ('"12"', '"007"', "lists '007' twice"),
        ('"yes", "no"', '"yes", "maybe"', "the class 'false', which is none"),
        ("columns.age", "columns.years", "lacks 1 column .* 'years'"),
        ("columns.age", "columns.ill", "'ill' is encoded as a feature"),
        ('name = "ill"', 'name = "well"', "is 'well', not 'ill'"),
        ("[target]", "[target", "not TOML"),
    ],
)
def test_faulty_schemas_name_the_fault(old, new, message, schema):
    with pytest.raises(InputError, match=message):
        read(TABLE, target="ill", schema=schema(BY_HAND.replace(old, new)))


def test_a_row_of_totals_is_refused_with_a_schema_too(schema):
    table = pd.DataFrame({"ward": "12", "age": [*range(30, 40), 345], "ill": "no"})
    with pytest.raises(InputError, match="row 11 are the totals"):
        read(table, schema=schema(BY_HAND))
