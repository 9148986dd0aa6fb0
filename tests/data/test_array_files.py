import bz2
import io
import os
import zipfile

import numpy as np
import pytest
import torch
from sklearn.datasets import dump_svmlight_file
from sklearn.preprocessing import StandardScaler

from fewsync.core.errors import InputError
from fewsync.data import files, read

X = np.random.default_rng(0).normal(size=(40, 3)) * [1, 10, 100] + [1e9, 0, 5]
Y = np.arange(40) % 2


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save


def assert_scaled_by_training_rows(found, train, test):
    scaler = StandardScaler().fit(train)
    for tensor, rows in zip(found, (train, test), strict=True):
        assert tensor.dtype == torch.float32
        np.testing.assert_allclose(tensor, scaler.transform(rows), atol=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X y X_val y_val",
        "trainX trainY testX testY",
        "train_images train_labels test_images test_labels",
    ],
)
def test_the_usual_keys_are_found(npz, keys):
    splits = read(npz(**dict(zip(keys.split(), [X[:30], Y[:30], X[30:], Y[30:]], strict=True))))
    assert_scaled_by_training_rows([splits.train[0], splits.test[0]], X[:30], X[30:])
    assert splits.test[1].tolist() == Y[30:].tolist()


def test_regression_targets_are_standardised_columns(npz):
    splits = read(npz(x=X[:30], y=X[:30, 1], x_test=X[30:], y_test=X[30:, 1]))
    assert (splits.classes, splits.class_names) == (None, ())
    assert_scaled_by_training_rows([splits.train[1], splits.test[1]], X[:30, 1:2], X[30:, 1:2])


def test_a_feature_that_is_constant_in_training_is_only_centred(npz):
    splits = read(npz(x=np.full(30, 0.1), y=Y[:30], x_test=[2.1], y_test=[0]))
    assert splits.test[0].tolist() == [[2]]


@pytest.mark.parametrize(
    ("targets", "names"),
    [
        (Y[:, None], ("0", "1")),
        (Y * 2.0 - 1, ("-1", "1")),
        (Y == 1, ("False", "True")),
        (np.eye(2)[Y], ("0", "1")),
        (np.array([b"no", b"yes"])[Y], ("no", "yes")),
    ],
)
def test_classes_may_be_written_in_many_ways(npz, targets, names):
    splits = read(npz(arr_0=Y, arr_1=targets))
    assert splits.class_names == names
    assert torch.equal(splits.train[1] == 1, splits.train[0][:, 0] > 0)


def test_many_whole_numbers_need_a_task(npz):
    path = npz(x=X, y=1950 + np.arange(40) // 1.5)
    with pytest.raises(InputError, match="could be classes or quantities"):
        read(path)
    assert read(path, task="regression").classes is None
    assert read(path, task="classification").classes == 27
    assert read(npz(x=np.arange(300), y=np.arange(300) % 100)).classes == 100


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_images_get_their_channels_first(npz, dtype):
    images = np.random.default_rng(0).integers(256, size=(40, 3, 16, 18)).astype(dtype)
    first = read(npz(x=images, y=Y))
    assert (first.model, first.train[0].shape[1:]) == ("cnn", (3, 16, 18))
    np.testing.assert_allclose(first.train[0].std((0, 2, 3), correction=0), 1, atol=1e-5)
    last = read(npz(x=images.transpose(0, 2, 3, 1), y=Y))
    torch.testing.assert_close(last.train[0], first.train[0])
    assert read(npz(x=images[:, 0, :8, :8], y=Y)).train[0].shape[1:] == (1, 8, 8)


def test_client_ids_become_owners(npz):
    sites = np.array(["north", "south"])[Y]
    splits = read(npz(x=X, outcome=Y, site=sites), target="outcome", client_column="site")
    assert splits.owners.names == ("north", "south")
    assert splits.owners.train.tolist() == splits.train[1].tolist()
    assert np.bincount(splits.owners.test).tolist() == [4, 4]
    assert len(read(npz(x=X, y=Y, clients=sites), max_clients=1).train[1]) == 16


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "answers": Y}, "no targets under a key such as 'y'; its keys are x, answers"),
        ({"x": X, "y": Y, "x_test": X}, "such as 'y_test'"),
        ({"x": X, "y": Y[:9]}, "x has 40 rows, but y has 9"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, r"x has shape \(40, 3\), but x_test"),
        ({"x": X[:0], "y": Y[:0]}, "must have rows"),
        ({"x": X.astype(str), "y": Y}, "inputs must be numbers"),
        ({"x": np.where(X > 0, X, np.nan), "y": Y}, "inputs include NaN"),
        ({"x": X, "y": np.where(Y, np.nan, 1)}, "targets include nan, first at index 1"),
        ({"x": X, "y": X}, "targets must be one number or name an example"),
        ({"x": X, "y": Y * 0}, "nothing to learn"),
    ],
)
def test_unusable_arrays_are_explained(npz, arrays, message):
    with pytest.raises(InputError, match=message):
        read(npz(**arrays))


def test_an_npz_file_cannot_run_code(npz, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="pickled objects"):
        read(npz(x=np.array([Payload()] * 40), y=Y))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("rows", "message"), [(10**12, "past the limit"), (40, "EOF")])
def test_a_header_that_promises_too_much_is_refused(npz, rows, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (rows, 3)}
    )
    with zipfile.ZipFile(path := npz(y=Y), "a") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match=f"data.npz: .*{message}"):
        read(path)


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize(
    ("train", "test"), [("a9a", "a9a.t"), ("set.scale.bz2", "set.scale.t.bz2")]
)
def test_libsvm_files_and_their_test_sets_are_read(tmp_path, zero_based, train, test):
    rows = X.clip(0) % 50
    rows[30:, 2] = 0  # So that the test file is narrower.
    for name, part in [(train, slice(30)), (test, slice(30, None))]:
        with (bz2.open if name.endswith("bz2") else open)(tmp_path / name, "wb") as file:
            dump_svmlight_file(rows[part], Y[part] * 2 - 1, file, zero_based=zero_based)
    splits = read(tmp_path / train)
    assert_scaled_by_training_rows([splits.train[0], splits.test[0]], rows[:30], rows[30:])
    assert (splits.class_names, splits.train[1].tolist()) == (("-1", "1"), Y[:30].tolist())


def test_libsvm_is_known_by_its_content(tmp_path):
    path = tmp_path / "data.txt"
    path.write_bytes(b"\xef\xbb\xbf# made by hand\r\n-1\r\n" + b"+1 qid:3 1:.5 4:1e-3\r\n" * 9)
    assert read(path).train[0].shape == (8, 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 2000000000:1", "past the limit of 1,000,000"),
        ("1 99999999999999999999:1", "past the limit of 1,000,000"),
        ("1 1000000:1" + "\n0" * 100_000, "would take 372.5 GiB"),
        ("1 3:1 2:1", "sorted and unique"),
        ("1 3:high", "could not convert"),
        ("1 3:nan", "include NaN"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_libsvm_lines_are_refused(tmp_path, line, message):
    (tmp_path / "data.svm").write_text(f"0 1:1\n0 1:2\n{line}\n")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "data.svm")


def test_a_file_that_expands_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10_000)
    (tmp_path / "bomb.bz2").write_bytes(bz2.compress(b"1 1:1\n" * 2_000))
    with pytest.raises(InputError, match="expands past the limit of 10,000"):
        read(tmp_path / "bomb.bz2")
