import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from fewsync.core.errors import InputError
from fewsync.data import DATASETS, load
from fewsync.models import MODELS, build
from tests.tiny_data import write_tiny


def test_digits_are_split_by_class_and_scaled_by_the_training_split():
    splits = load("digits")
    inputs, targets = splits.train
    assert inputs.shape == (1437, 1, 8, 8)
    assert inputs.mean().item() == pytest.approx(0, abs=1e-5)
    assert inputs.std(correction=0).item() == pytest.approx(1, abs=1e-5)
    totals = np.bincount(load_digits().target)
    assert (targets.bincount() + splits.test[1].bincount()).tolist() == totals.tolist()
    assert splits.test[1].bincount().tolist() == pytest.approx(totals / 5, abs=1)
    assert torch.equal(load("digits").test[0], splits.test[0])


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "classes"),
    [
        ("cifar-10", (3, 32, 32), torch.float32, 10),
        ("cifar-100", (3, 32, 32), torch.float32, 100),
        ("tiny-imagenet", (3, 64, 64), torch.float32, 3),
        ("femnist", (1, 28, 28), torch.float32, 62),
        ("celeba", (3, 84, 84), torch.uint8, 2),
        ("shakespeare", (80,), torch.int8, 80),
    ],
)
def test_each_data_set_suits_its_default_model(tmp_path, name, shape, dtype, classes):
    splits = load(name, write_tiny(name, tmp_path))
    inputs, targets = splits.train
    assert (inputs.shape[1:], inputs.dtype, targets.dtype) == (shape, dtype, torch.int64)
    assert splits.classes == len(set(splits.class_names)) == classes
    assert splits.model == DATASETS[name].model
    assert build(splits.model, shape, classes)(inputs[:2]).shape == (2, classes)


def test_requests_that_a_data_set_cannot_meet_are_refused():
    with pytest.raises(InputError, match="mnist has no natural clients"):
        load("mnist", ".", max_clients=5)
    with pytest.raises(InputError, match=r"femnist cannot be downloaded.*--data"):
        load("femnist")
    with pytest.raises(InputError, match="max_clients must be at least 1"):
        load("femnist", ".", max_clients=0)


def test_default_models_exist():
    assert {entry.model for entry in DATASETS.values()} <= set(MODELS)


@pytest.mark.parametrize(
    ("name", "path", "message"),
    [
        ("cifar10", ".", "Did you mean 'cifar-10'"),
        ("digits", ".", "built in"),
        ("mnist", "absent", "absent: there is no such folder"),
        ("mnist", ".", "Expected the files train-images-idx3-ubyte"),
    ],
)
def test_wrong_names_and_paths_are_explained(tmp_path, name, path, message):
    with pytest.raises(InputError, match=message):
        load(name, tmp_path / path)


def test_importing_loads_no_heavy_library():
    code = "import sys, fewsync.data, fewsync.models; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"PIL", "datasets", "pandas", "pooch", "pyarrow", "rich", "scipy", "sklearn"}
    assert heavy.isdisjoint(modules)
