import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from fewsync.core.errors import InputError
from fewsync.data import DATASETS, load
from fewsync.models import MODELS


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
    assert {"pooch", "rich", "sklearn"}.isdisjoint(modules)
