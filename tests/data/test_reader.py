import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from fewsync.core.errors import InputError
from fewsync.data import read
from tests.tiny_data import write_picture, write_tiny

FRAME = pd.DataFrame(
    {"size": np.arange(60) % 7 / 4, "site": list("abc") * 20, "kind": ["p", "q"] * 30}
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name in ("a/0", "a/1", "b/0", "b/1"):
        write_picture(folder / f"pictures/{name}.png", np.zeros((4, 4), np.uint8))
    write_tiny("shakespeare", folder / "leaf")
    np.savez(folder / "arrays.npz", x=np.arange(10), y=np.arange(10) % 2)
    (folder / "sparse").write_text("1 1:1\n0 2:1\n" * 5)
    (folder / "book.txt").write_text("some words " * 50)
    FRAME.to_csv(folder / "table.CSV", index=False)
    return folder


def test_tables_go_to_their_reader_and_their_clients_can_be_sampled(sources):
    options = {"target": "kind", "client_column": "site"}
    whole, few = read(FRAME, **options), read(sources / "table.CSV", **options, max_clients=2)
    assert len(few.owners.names) == 2
    for number, name in enumerate(few.owners.names):
        rows = whole.owners.train == whole.owners.names.index(name)
        assert torch.equal(few.train[0][few.owners.train == number], whole.train[0][rows])


@pytest.mark.parametrize(
    ("source", "option", "value"),
    [
        *((source, "target", "y") for source in ("pictures", "leaf", "sparse", "book.txt")),
        *((source, "task", "regression") for source in ("pictures", "leaf", "book.txt")),
        *((s, "max_clients", 2) for s in ("pictures", "arrays.npz", "book.txt", "table.CSV")),
        ("sparse", "client_column", "site"),
        ("arrays.npz", "ignore", "x"),
        ("leaf", "test_share", 0.5),
    ],
)
def test_an_option_that_a_source_would_ignore_is_refused(sources, source, option, value):
    with pytest.raises(InputError, match=f"{option} does not apply, because"):
        read(sources / source, **{option: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "regresion"}, "Did you mean 'regression'"),
        ({"test_share": 20}, "below 1"),
        ({"max_clients": 2.5}, "a whole number"),
    ],
)
def test_wrong_values_are_refused(sources, options, message):
    with pytest.raises(InputError, match=message):
        read(sources / "arrays.npz", **options)


@pytest.mark.parametrize("name", ["cifar-10", "cifar-100", "tiny-imagenet", "mnist"])
def test_a_named_data_set_points_to_its_flag(tmp_path, write_mnist, name):
    folder = tmp_path / f"{name}-files"
    write_mnist(folder, suffix=".gz") if name == "mnist" else write_tiny(name, folder)
    with pytest.raises(InputError, match=f"--dataset {name} "):
        read(tmp_path)


def test_sources_that_cannot_be_read_say_what_can(sources, tmp_path, monkeypatch):
    (tmp_path / "data.pkl").write_bytes(b"\x80\4.")
    (tmp_path / "broken.npz").write_text("not a zip")
    monkeypatch.setitem(sys.modules, "datasets", None)
    for source, message in [
        (tmp_path / "absent.csv", "no such folder or file"),
        (tmp_path / "data.pkl", "Cannot tell how to read"),
        (tmp_path / "broken.npz", "broken.npz: File is not a zip"),
        (shutil.make_archive(tmp_path / "all", "zip", sources), "Extract it"),
        (torch.zeros(3), "not Tensor"),
        ("hf:pandas", "Write hf:OWNER/NAME"),
        ("hf:owner/name", r"pip install 'fewsync\[datasets\]'"),
    ]:
        with pytest.raises(InputError, match=message):
            read(source)
