"""A folder with a file for each client reads as those files joined, with a client column."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from fewsync.core.errors import InputError
from fewsync.data import read
from tests.tiny_data import write_picture


@pytest.fixture
def sites(frame):
    return {name: rows.drop(columns="site") for name, rows in frame.groupby("site")}


def joined(sites, **options):
    frame = pd.concat(rows.assign(site=name) for name, rows in sorted(sites.items()))
    return read(frame, target="ill", client_column="site", **options)


def write(folder, sites, name="{}.csv"):
    for site, rows in sites.items():
        (folder / name.format(site)).parent.mkdir(exist_ok=True)
        rows.to_csv(folder / name.format(site), index=False)
    return folder


@pytest.mark.parametrize("name", ["{}.csv", "{}.CSV.gz", "{}/data.csv"])
def test_a_file_is_a_client(sites, tmp_path, assert_same, name):
    sites["Oslo"] = sites["Oslo"].assign(pain="burning", ill="unsure")  # Seen nowhere else.
    for litter in ("README.md", "._Cork.csv", "~$Cork.xlsx"):
        (tmp_path / litter).write_text("?")
    write(tmp_path, sites, name)
    assert_same(read(tmp_path, target="ill"), joined(sites))
    assert_same(read(tmp_path, target="ill", max_clients=2), joined(sites, max_clients=2))


def test_each_site_saves_in_its_own_way(sites, tmp_path, assert_same):
    sites["Bonn"] = sites["Cork"].assign(cost=np.arange(len(sites["Cork"])) + 1000.0)
    bonn = sites["Bonn"].assign(cost=[f"1.{row:03}" for row in range(len(sites["Bonn"]))])
    bonn.to_csv(tmp_path / "Bonn.csv", sep=";", decimal=",")
    sites["Cork"].iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "Cork.tsv", sep="\t")
    sites["Oslo"].to_excel(tmp_path / "Oslo.xlsx", index=False)
    sites["Zürich"].assign(nurse="Ida").to_parquet(tmp_path / "Zürich.parquet")
    assert_same(read(tmp_path, target="ill", ignore=["nurse"]), joined(sites))


def test_codes_are_one_column_across_sites(sites, tmp_path, assert_same):
    for (name, rows), codes in zip(sites.items(), ["007 120", "120 130", "130 007"], strict=True):
        sites[name] = rows.assign(ward=np.resize(codes.split(), len(rows)))
    assert_same(read(write(tmp_path, sites), target="ill"), joined(sites))


def test_each_site_may_number_its_own_rows(frame, tmp_path, assert_same):
    sites = dict.fromkeys("abc", frame.drop(columns="site"))
    numbered = {name: rows.assign(id=range(40), no=range(40)) for name, rows in sites.items()}
    assert_same(read(write(tmp_path, numbered), target="ill"), joined(sites))


def test_a_client_column_overrides_the_files(frame, tmp_path, assert_same):
    roles = {"target": "ill", "client_column": "site"}
    write(tmp_path, {"part-0": frame[:25], "part-1": frame[25:]})
    assert_same(read(tmp_path, **roles), read(frame, **roles))


REFUSED = {
    "Oslo.csv: unlike Cork.csv, it lacks 'age' and has 'years'": lambda f: f.rename(
        columns={"age": "years"}
    ),
    "Oslo.csv: Unknown column 'ill'": lambda f: f.drop(columns="ill"),
    "Oslo.csv: it has no rows": lambda f: f[:0],
    "'age', Oslo.csv, line 3: '4O'": lambda f: f.assign(age=[30, "4O", *f.age[2:]]),
    "'age', Oslo.csv, line 2: '5%' has another unit": lambda f: f.assign(age="5%"),
    "Oslo.csv: Column 'cost', line 2: '1,234' could": lambda f: f.assign(cost="1,234", dose=1),
    r"Oslo.csv, line \d+ are the totals": lambda f: pd.concat(
        [f, f[["age", "cost", "dose"]].sum().to_frame().T.assign(ill="no")]
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_file(sites, tmp_path, message):
    write(tmp_path, sites | {"Oslo": REFUSED[message](sites["Oslo"])})
    with pytest.raises(InputError, match=message):
        read(tmp_path, target="ill")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.csv test.csv", "a training and a test set"),
        ("a.csv a.tsv", "both be the client 'a'"),
        ("a.csv b.npz", "cannot be clients of one data set"),
        ("a.csv", "give the file itself"),
    ],
)
def test_files_that_are_not_a_client_each(frame, tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, dict.fromkeys(names.split(), frame), "{}"), target="ill")


def test_tables_beside_folders_of_pictures_are_not_clients(sites, tmp_path):
    for name in ("cat/0", "cat/1", "dog/0", "dog/1"):
        write_picture(tmp_path / f"{name}.png", np.zeros((4, 4), np.uint8))
    assert read(write(tmp_path, sites)).class_names == ("cat", "dog")


@pytest.mark.parametrize(
    "save",
    [
        lambda path, x, y: np.savez(path, x=x, y=y),
        lambda path, x, y: dump_svmlight_file(x, y, f"{path}.libsvm"),
    ],
)
def test_arrays_a_client(tmp_path, assert_same, save):
    x = np.random.default_rng(0).integers(1, 9, (30, 3)).astype(np.float32)
    y, owner = np.arange(30) // 8, np.repeat(["a", "b"], [10, 20])
    np.savez(tmp_path / "whole.npz", x=x, y=y, clients=owner)
    (tmp_path / "sites").mkdir()
    for name in "ab":
        save(tmp_path / "sites" / name, x[owner == name], y[owner == name])
    assert_same(read(tmp_path / "sites"), read(tmp_path / "whole.npz"))


def test_arrays_keep_their_test_sets_and_must_be_alike(tmp_path):
    own = {"x": np.eye(4), "y": [0, 1, 0, 1], "x_test": np.eye(4)[:1], "y_test": [1]}
    np.savez(tmp_path / "a.npz", **own)
    np.savez(tmp_path / "b.npz", **own | {"y_test": [0]})
    splits = read(tmp_path)
    assert (splits.owners.test.tolist(), splits.test[1].tolist()) == ([0, 1], [1, 0])
    for arrays, message in [
        ({"x": own["x"], "y": own["y"]}, "no test set, but .*a.npz has a test set"),
        (own | {"x": np.ones((4, 2)), "x_test": np.ones((1, 2))}, r"rows of shape \(2,\)"),
        (own | {"y": list("abab"), "y_test": ["a"]}, "targets of text"),
    ]:
        np.savez(tmp_path / "b.npz", **arrays)
        with pytest.raises(InputError, match=f"b.npz: it has .*{message}"):
            read(tmp_path)
