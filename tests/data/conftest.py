import gzip
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest


class Sample:
    """Random images with labels, to be written in a published format and compared once loaded."""

    def __init__(self, shape, classes, train, seed):
        rng = np.random.default_rng(seed)
        # Channels differ in range, so that statistics shared between them would show.
        ceilings = 256 // np.arange(1, shape[0] + 1)[:, None, None]
        self.pixels = rng.integers(ceilings, size=(train + 7, *shape)).astype(np.uint8)
        self.labels = rng.integers(classes, size=train + 7).astype(np.uint8)
        self.classes = classes
        self.train, self.test = slice(train), slice(train, None)

    def assert_loaded(self, splits):
        train = self.pixels[self.train]
        mean, std = train.mean((0, 2, 3), keepdims=True), train.std((0, 2, 3), keepdims=True)
        for (inputs, targets), rows in [(splits.train, self.train), (splits.test, self.test)]:
            expected = ((self.pixels[rows] - mean) / std).astype(np.float32)
            assert inputs.numpy().dtype == np.float32
            np.testing.assert_allclose(inputs.numpy(), expected, atol=1e-5)
            np.testing.assert_array_equal(targets.numpy(), np.int64(self.labels[rows]), strict=True)
        assert splits.classes == self.classes


@pytest.fixture
def write_mnist():
    def write(folder, seed=0, separator="-", suffix=""):
        sample = Sample((1, 28, 28), classes=10, train=20, seed=seed)
        folder.mkdir(parents=True, exist_ok=True)
        for prefix, rows in [("train", sample.train), ("t10k", sample.test)]:
            for kind, data in [("images", sample.pixels[rows, 0]), ("labels", sample.labels[rows])]:
                header = bytes([0, 0, 8, data.ndim]) + struct.pack(f">{data.ndim}I", *data.shape)
                content = header + data.tobytes()
                path = folder / f"{prefix}-{kind}{separator}idx{data.ndim}-ubyte{suffix}"
                path.write_bytes(gzip.compress(content) if suffix else content)
        return sample

    return write


@pytest.fixture
def write_cifar():
    def write(folder, classes=10, binary=True, dumps=pickle.dumps):
        sample = Sample((3, 32, 32), classes, train=20, seed=classes)
        folder.mkdir(parents=True, exist_ok=True)
        if classes == 10:
            batches = {f"data_batch_{n + 1}": slice(4 * n, 4 * n + 4) for n in range(5)}
            batches["test_batch"] = sample.test
            labels = {b"labels": sample.labels}
        else:
            batches = {"train": sample.train, "test": sample.test}
            labels = {b"coarse_labels": sample.labels // 5, b"fine_labels": sample.labels}
        for name, rows in batches.items():
            data = sample.pixels[rows].reshape(-1, 3072)
            if binary:
                records = np.column_stack([*(column[rows] for column in labels.values()), data])
                (folder / f"{name}.bin").write_bytes(records.tobytes())
            else:
                lists = {key: column[rows].tolist() for key, column in labels.items()}
                (folder / name).write_bytes(dumps({b"data": data, **lists}))
        return sample

    return write


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """No test touches the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEWSYNC_CACHE", str(folder))
    return folder


@pytest.fixture
def real_data():
    if not os.environ.get("FEWSYNC_TEST_DATA"):
        pytest.skip("needs FEWSYNC_TEST_DATA")
    return Path(os.environ["FEWSYNC_TEST_DATA"])
