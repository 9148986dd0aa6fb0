import io
import os

import numpy as np
import pytest
import torch
from PIL import Image

from fewsync.core.errors import InputError
from fewsync.data import read

os.environ["HF_HUB_OFFLINE"] = "1"
datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """In case another test has imported the library already."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")


def png(level):
    stream = io.BytesIO()
    Image.new("L", (16, 16), level).save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": None}


def faces(labels, **columns):
    features = {
        "image": datasets.Image(),
        "writer": datasets.Value("string"),
        "mood": datasets.ClassLabel(names=["sad", "glad"]),
    }
    rows = {
        "image": [png(200 if label == 1 else 0) for label in labels],
        "writer": [f"w{n % 3}" for n in range(len(labels))],
        "mood": labels,
    }
    return datasets.Dataset.from_dict(rows | columns, datasets.Features(features))


def test_pictures_keep_their_labels_in_a_shuffled_and_formatted_data_set():
    source = faces([0, 1] * 15).shuffle(seed=1).with_format("torch")
    splits = read(source, client_column="writer", max_clients=2)
    assert (splits.class_names, splits.model) == (("sad", "glad"), "cnn")
    assert np.bincount(splits.owners.train).tolist() == [8, 8]
    assert torch.equal(splits.train[0][:, 0, 0, 0] > 0, splits.train[1] == 1)


def test_a_saved_folder_with_a_secret_test_split_uses_validation(tmp_path):
    parts = {"train": faces([0, 1, 1]), "test": faces([-1] * 4), "validation": faces([1, 0])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    splits = read(tmp_path / "saved")
    assert splits.test[1].tolist() == [1, 0]
    assert "'validation' is the test set; not used: writer" in splits.notes[0]


def test_a_name_goes_to_load_dataset(tmp_path):
    (tmp_path / "repository").mkdir()
    faces([0, 1, 1]).to_parquet(tmp_path / "repository/train.parquet")
    faces([1]).to_parquet(tmp_path / "repository/test.parquet")
    assert read(f"hf:{tmp_path}/repository").train[1].tolist() == [0, 1, 1]


def test_windows_of_text():
    rows = {"role": ["a", "b"] * 5, "x": ["abc", "bcé"] * 5, "y": ["é", " "] * 5}
    splits = read(datasets.Dataset.from_dict(rows), client_column="role")
    spelt = {
        "".join(splits.class_names[token] for token in [*x, y])
        for x, y in zip(*splits.train, strict=True)
    }
    assert (spelt, splits.model) == ({"abcé", "bcé "}, "lstm")


def test_running_text():
    lines = {"train": ["one line"] * 20, "test": ["another"] * 20}
    parts = {name: datasets.Dataset.from_dict({"text": text}) for name, text in lines.items()}
    splits = read(datasets.DatasetDict(parts))
    assert "".join(splits.class_names[n] for n in splits.test[0][0, :9]) == "another\na"


def test_a_column_of_vectors():
    rows = {"embedding": [[0.0, 5.0], [2.0, 1.0]] * 5, "label": [0, 1] * 5}
    assert read(datasets.Dataset.from_dict(rows)).test[0].tolist() == [[-1, 1], [1, -1]]


def test_other_columns_are_a_table():
    rows = {"age": [20.5, 61.0, 33.0] * 10, "town": ["a", "b"] * 15, "ill": ["no", "yes"] * 15}
    splits = read(datasets.Dataset.from_dict(rows).class_encode_column("ill"))
    assert (splits.class_names, splits.model, len(splits.test[1])) == (("no", "yes"), "mlp", 6)


def test_unusable_data_sets_are_explained():
    remote = [{"bytes": None, "path": "http://127.0.0.1:9/a.png"}] * 4
    ragged = {"x": [[1], [1, 2]] * 3, "y": [0, 1] * 3}
    for source, options, message in [
        (faces([0, 1]), {"target": "moot"}, "Did you mean 'mood'"),
        (faces([0, 1]), {"ignore": ["mood"]}, "Name the target"),
        (faces([0, 1, -1]), {}, "no class in 1 rows"),
        (faces([0, 1] * 2, image=remote), {}, "not a local file"),
        (faces([0, 1]).to_iterable_dataset(), {}, "must be loaded whole"),
        (datasets.DatasetDict(a=faces([0]), b=faces([1])), {}, "called 'train': a, b"),
        (datasets.Dataset.from_dict(ragged), {}, "rows of one shape"),
    ]:
        with pytest.raises(InputError, match=message):
            read(source, **options)
