"""Training, prediction and a drafted schema read every spelling alike, or refuse it."""

import numpy as np
import pandas as pd
import pytest
import torch

from fewsync import InputError
from fewsync.data import read
from fewsync.data.new_examples import read_new
from fewsync.data.options import ReadOptions
from fewsync.data.reader import read_source
from fewsync.data.schema import read_schema, schema_text
from fewsync.experiments.trained import encoder_text, read_encoder

# For each column, the ways in which a site may write its values.
STYLES = {
    "truth": ["True False", "Y N", "yes no", "t f", "1 0", "TRUE FALSE", "1.0 0.0", "y n"],
    "sex": ["M F", "m f", "M. F."],
    "word": ["Pos Neg", "POS NEG", "pos. neg.", "Ｐｏｓ Ｎｅｇ"],
    "ward_id": ["007 012", "7 12", "7.0 12.0", "07 12"],
    "dose_id": ["1.50 2.25", "1,50 2,25", "1.5 2.25", "1,5 2,25"],
    "size_id": ["1,000.5 2,000.5", "1000.5 2000.5", "1.000,5 2.000,5"],
}
TARGETS = [STYLES["truth"], STYLES["word"], ["1.5 2.25", "1,5 2,25"], ["A B", "a b"]]


def draft(source, path, **options):
    splits = read_source(source, ReadOptions(purpose="schema", **options))
    path.write_text(schema_text(splits.encoder, splits.left_out), encoding="utf-8")
    return path


@pytest.mark.parametrize("seed", range(24))
def test_prediction_and_a_drafted_schema_give_the_training_tensors(seed, tmp_path):
    rng, folder = np.random.default_rng(seed), tmp_path / "sites"
    folder.mkdir()
    styles = STYLES | {"ill": TARGETS[seed % len(TARGETS)]}
    for site in range(3):
        table = {name: rng.choice(rng.choice(ways).split(), 40) for name, ways in styles.items()}
        table["key"] = 100 * site + np.arange(40) + 0.5
        pd.DataFrame(table).to_csv(folder / f"{site}.csv", index=False)
    options = {"target": "ill", "task": "classification"}
    splits = read(folder, **options)
    (tmp_path / "encoder.json").write_text(encoder_text(splits.encoder))
    files = sorted(folder.iterdir())
    predicted = torch.cat([read_new(file, read_encoder(tmp_path)).inputs for file in files])
    trained = torch.cat([splits.train[0], splits.test[0]])
    assert torch.equal(predicted, trained[trained[:, -1].argsort()])
    one_row = pd.read_csv(files[1], dtype=str)[:1]
    assert torch.equal(read_new(one_row, splits.encoder).inputs[0], predicted[40])

    stated = read(folder, schema=draft(folder, tmp_path / "schema.toml", **options))
    assert stated.encoder == splits.encoder
    torch.testing.assert_close(
        (stated.train, stated.test), (splits.train, splits.test), rtol=0, atol=0
    )


def test_a_spelling_that_training_kept_apart_stays_apart():
    codes = [f"{number:03}" for number in range(100)] * 10 + ["7"]
    table = pd.DataFrame({"ward_id": codes, "ill": np.arange(len(codes)) % 2})
    inputs = read_new(table, read(table, target="ill").encoder).inputs
    assert (inputs[7].argmax(), inputs[-1].sum()) == (7, 0)


def sexes(*values):
    return pd.DataFrame({"sex": values, "ill": np.arange(len(values)) % 2})


@pytest.fixture
def schema(tmp_path):
    return draft(sexes(*"FM" * 10), tmp_path / "schema.toml", target="ill")


def test_a_site_that_matches_no_category_is_refused_until_it_has_aliases(schema, tmp_path):
    (folder := tmp_path / "sites").mkdir()
    sexes(*"FM" * 20).to_csv(folder / "a.csv", index=False)
    sexes(*["Female", "Male"] * 20).to_csv(folder / "b.csv", index=False)
    for source in (folder, folder / "b.csv"):
        with pytest.raises(InputError, match=r"'sex'.*'Female', 'Male', but those are 'F', 'M'"):
            read(source, schema=schema)
    schema.write_text(schema.read_text() + 'aliases = { Female = "F", Male = "M" }\n')
    inputs, targets = read(folder, schema=schema).train
    assert torch.equal(inputs, torch.eye(2)[targets])


@pytest.mark.parametrize(
    ("aliases", "message"), [('Male = "m"', "does not list"), ('F = "M"', "both as")]
)
def test_a_slip_in_the_aliases_is_refused(schema, aliases, message):
    schema.write_text(f"{schema.read_text()}aliases = {{ {aliases} }}\n")
    with pytest.raises(InputError, match=message):
        read_schema(schema)


@pytest.mark.parametrize("values", [["Male"] * 10, ["Male", "Female", "NA", None] * 3])
def test_prediction_refuses_many_rows_of_unknown_categories(schema, values):
    with pytest.raises(InputError, match="Write them as training did"):
        read_new(sexes(*values), read_schema(schema))


@pytest.mark.parametrize("values", [["X"], ["X"] * 20 + ["F"], [None] * 20])
def test_prediction_only_warns_of_a_new_category(schema, values, caplog):
    assert not read_new(sexes(*values), read_schema(schema)).inputs[0].any()
    assert "counts as zeros" in caplog.text
