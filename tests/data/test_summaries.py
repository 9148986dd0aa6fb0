"""Sites that each read only their own file must agree with a simulation that reads them all."""

import json
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fewsync import InputError
from fewsync.data.options import ReadOptions
from fewsync.data.reader import read_source, with_schema
from fewsync.data.schema import schema_text
from fewsync.data.summaries import (
    AskAgainError,
    column_names,
    encoder_from,
    in_client_order,
    read_site,
    summarise,
)

SITES = ["York", "cork", "oslo"]
Y = ReadOptions(target="y")


def summaries(sources, options, **more):
    return {
        site: json.loads(json.dumps(summarise(source, options, site, **more), allow_nan=False))
        for site, source in sources.items()
    }


def study(sources, options):
    try:
        return encoder_from(summaries(sources, options), options)
    except AskAgainError as error:
        return study(sources, error.options)


def assert_same_examples(sources, options, encoder, pooled, tolerance=0.0):
    assert list(pooled.owners.names) == in_client_order(sources)
    for index, site in enumerate(pooled.owners.names):
        own = read_site(sources[site], options.applying(encoder), site)
        assert own.owners.names == (site,)
        for side in ("train", "test"):
            rows = getattr(pooled.owners, side) == index
            assert getattr(own.owners, side).tolist() == [0] * rows.sum()
            for mine, theirs in zip(getattr(own, side), getattr(pooled, side), strict=True):
                np.testing.assert_allclose(mine, theirs[rows], rtol=0, atol=tolerance, strict=True)


def assert_as_simulated(whole, sources, options):
    """Checks the study against the simulation's own fitting, and the sites under its encoder."""
    pooled, (encoder, notes) = read_source(whole, options), study(sources, options)
    assert not [note for note in notes if "withheld" in note]
    assert_same_examples(sources, options, encoder, pooled, 1e-5)
    assert_same_examples(sources, options, pooled.encoder, pooled)
    assert pooled.classes is None or repr(encoder.target) == repr(pooled.encoder.target)
    return encoder, pooled.encoder


def assert_as_simulated_with_its_schema(whole, sources, options, tmp_path):
    encoder, notes = study(sources, options)
    assert "given the study's schema" in notes[-1]
    (schema := tmp_path / "schema.toml").write_text(schema_text(encoder, {}))
    pooled = read_source(whole, with_schema(options, schema))
    assert_same_examples(sources, options, encoder, pooled)
    return pooled, str(notes)


def patients(rng, rows, first=0):
    def even(*values):
        return rng.permutation(np.resize(np.array(values, object), rows))

    return pd.DataFrame(
        {
            "row": first + np.arange(rows),
            "Age": rng.integers(20, 90, rows),
            "stamp": 1.7e9 + rng.normal(size=rows).round(4),
            "dose": np.where(even(0, 1, 1), rng.gamma(2, size=rows).round(2), np.nan),
            "sex": even("Female", "Male"),
            "smokes": even("yes", "no", None),
            "zip": even("007", "012"),
            "same": 0.1,
            "seen": "2020-01-02",
            "remark": [f"patient {first + row} is well" for row in range(rows)],
            "y": even("ill", "well"),
        }
    )


def written(tables, folder):
    folder.mkdir()
    for site, table in tables.items():
        table.to_csv(folder / f"{site}.csv", index=False)
    return {site: folder / f"{site}.csv" for site in tables}


@pytest.mark.parametrize("seed", range(2))
def test_a_folder_of_tables_that_each_site_exported_in_its_own_way(tmp_path, seed):
    rng, sources = np.random.default_rng(seed), {}
    for site, style in zip(SITES, rng.permutation(4), strict=False):
        table = patients(rng, rng.integers(30, 50), 100 * style)
        if seed % 2:  # One site has so few whole values that it takes them for classes.
            table["y"] = rng.normal(size=len(table)).round(2) if sources else table.Age % 9
        sources[site] = path = tmp_path / f"{site}.{['csv', 'csv', 'xlsx', 'parquet'][style]}"
        if style == 0:
            table = table.assign(
                smokes=table.smokes.map({"yes": 1, "no": 0}), zip=table.zip.map(int)
            )
            path.write_text("Export\n\n" + table.iloc[:, ::-1].to_csv(index=False))
        elif style == 1:
            table = table.rename(columns=str.upper).assign(SEX=table.sex.str.lower())
            table.to_csv(path, sep=";", decimal=",", index=False, encoding="utf-8-sig")
        else:
            (table.to_excel if style == 2 else table.to_parquet)(path, index=False)
    ours, theirs = assert_as_simulated(tmp_path, sources, Y)
    assert [c.name for c in ours.inputs.columns] == [c.name for c in theirs.inputs.columns]
    assert len(ours.inputs.columns) == 6


def test_one_table_with_a_client_column(tmp_path):
    rng, names = np.random.default_rng(1), ["10", "9", "100"]
    table = patients(rng, 120).assign(site=rng.choice(names, 120))
    table.loc[table.site == names[0], "y"] = "ill"
    table.loc[3, "y"] = None
    table.to_csv(whole := tmp_path / "all.csv", index=False)
    own = {site: table[table.site == site] for site in names}
    own[names[1]] = own[names[1]].drop(columns="site")
    sources = written(own, tmp_path / "sites") | {names[2]: whole}
    options = replace(Y, client_column="site")
    ours, theirs = assert_as_simulated(whole, sources, options)
    assert ours.inputs.decimal_mark == theirs.inputs.decimal_mark == "."
    with pytest.raises(InputError, match="No example belongs to the site 'rome'"):
        read_site(whole, options.applying(ours), "rome")

    # Small clients of one table draw their test rows by name, and may draw none.
    small = table.assign(site=np.repeat([*names, "tiny"], [107, 7, 5, 1]))
    pooled = read_source(small, options)
    assert_same_examples(dict.fromkeys(pooled.owners.names, small), options, pooled.encoder, pooled)


@pytest.mark.parametrize("kind", ["features", "pixels", "libsvm", "images", "text"])
def test_the_other_formats(tmp_path, kind):
    rng, sources = np.random.default_rng(0), {}
    for at, site in enumerate(["10", "2", "33"]):
        y = np.resize([[0, 1, 2], [1], [0, 2]][at], 24)
        pixels = rng.integers(200, size=(24, 4, 4, 3), dtype=np.uint8)
        suffix = {"libsvm": ".libsvm", "images": "", "text": ".txt"}.get(kind, ".npz")
        sources[site] = path = tmp_path / f"{site}{suffix}"
        if kind == "features":
            x = np.c_[1e6 + rng.normal(size=24), np.full(24, 0.1), np.full(24, at)]
            np.savez(path, x=x, y=rng.normal(size=24))
        elif kind == "pixels":
            np.savez(path, x=pixels, y=y, x_test=pixels[:3], y_test=y[:3])
        elif kind == "libsvm":
            path.write_text("".join(f"{c} {1 - at % 2}:{rng.random()} {2 + at}:1\n" for c in y))
        elif kind == "text":
            path.write_text("".join(rng.choice(list("abc d"[at:]), 500)))
        else:
            for row, label in enumerate(y):
                (folder := path / "abc"[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels[row]).convert("RGB" if at else "L").save(
                    folder / f"{row}.png"
                )
    options = ReadOptions(client_column="folder" if kind == "images" else None)
    assert_as_simulated(tmp_path, sources, options)


def test_rare_values_stay_at_the_site_and_the_study_still_equals_a_simulation(tmp_path):
    rng = np.random.default_rng(0)
    tables = {site: patients(rng, 40).assign(gain=0.0, ward=None) for site in SITES}
    cork = tables["cork"]
    cork.loc[:1, "sex"], cork.loc[2:4, "y"], cork.loc[5, "gain"] = "Secret", "secret", 31337.0
    cork.loc[6:8, "ward"], cork["dose"] = "secret", [31337.0] + [None] * 39
    cork.loc[10:15, "remark"] = "a secret that recurs"
    tables["oslo"]["ward"] = ["east", "west"] * 20
    tables["York"]["y"] = ["ill"] * 2 + ["well"] * 38
    sources = written(tables, tmp_path / "sites")

    sent = summaries(sources, Y)
    assert "ecret" not in str(sent)
    assert "patient" not in str(sent)
    assert sent["York"]["target"]["classes"] == [["well", 40]]  # The 2 are not revealed.
    cork.loc[5, "gain"], cork.loc[0, "dose"] = 7.0, 7.0
    assert summaries(written({"cork": cork}, tmp_path / "edited"), Y)["cork"] == sent["cork"]
    assert "Female" not in str(summaries(sources, Y, min_rows=21))

    pooled, notes = assert_as_simulated_with_its_schema(tmp_path / "sites", sources, Y, tmp_path)
    assert all(f"{name}: 'cork' withheld" in notes for name in ("sex", "dose", "ward"))
    assert pooled.class_names == ("ill", "well")
    assert len(pooled.train[1]) + len(pooled.test[1]) == 117
    assert "Left out 3 examples" in pooled.warnings[0]


def test_rare_characters_and_rare_classes_of_arrays(tmp_path):
    rng = np.random.default_rng(0)
    (texts := tmp_path / "texts").mkdir()
    (arrays := tmp_path / "arrays").mkdir()
    for at, site in enumerate(SITES):
        (texts / f"{site}.txt").write_text("é" * at + "".join(rng.choice([*"abc"], 500)))
        np.savez(arrays / site, x=rng.normal(size=(32, 2)), y=[at + 1] * 2 + [0, 5] * 15)
    for folder, classes in [(texts, ("a", "b", "c")), (arrays, ("0", "5"))]:
        sources = {path.stem: path for path in folder.iterdir()}
        pooled, _ = assert_as_simulated_with_its_schema(folder, sources, ReadOptions(), tmp_path)
        assert pooled.class_names == classes
        assert pooled.warnings


def test_errors_name_the_site_and_the_columns():
    rng = np.random.default_rng(0)
    table = patients(rng, 30)[["Age", "dose", "sex", "y"]]
    assert column_names(table, replace(Y, ignore=("dose", "gone"))) == ["y", "Age", "sex"]
    encoder, _ = study({"cork": table, "oslo": table}, Y)
    with pytest.raises(InputError, match=r"lacks 3 columns.*'y', 'Age', 'dose'"):
        read_site(table[["sex"]], Y.applying(encoder), "cork")
    for other, message in [
        (table.drop(columns="sex"), "oslo does not fit: unlike cork, it lacks 'sex'"),
        (table.assign(dose=table.sex), "'dose' holds numbers at cork, but text at oslo"),
        (table.assign(Age=[f"{age}%" for age in table.Age]), "'Age' has the unit.*% at oslo"),
        (table.assign(y=table.sex), "share no class"),
    ]:
        with pytest.raises(InputError, match=message):
            study({"cork": table, "oslo": other}, Y)
    with pytest.raises(InputError, match="No site has a column 'does'"):
        study({"cork": table}, replace(Y, ignore=("does",)))


def test_a_damaged_summary_gives_an_encoder_or_an_input_error():
    rng = np.random.default_rng(0)
    good = summarise(patients(rng, 30)[["Age", "sex", "y"]], Y, "cork")

    def damaged(value):
        yield from (None, -1, 0, 10**12, float("nan"), "", [])
        if isinstance(value, dict):
            for key in value:
                yield from (value | {key: other} for other in damaged(value[key]))
        elif isinstance(value, list):
            for at, item in enumerate(value):
                yield from ([*value[:at], other, *value[at + 1 :]] for other in damaged(item))

    refused = 0
    for summary in damaged(good):
        try:
            encoder, _ = encoder_from({"cork": summary, "oslo": good}, Y)
            json.dumps(asdict(encoder), allow_nan=False)
        except InputError:
            refused += 1
    assert refused > 200
