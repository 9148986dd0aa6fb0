import os
import pickle
import struct
from functools import partial

import numpy as np
import pytest

from fewsync.core.errors import InputError
from fewsync.data import load

ROWS = np.zeros((2, 3072), np.uint8)


def python2_dumps(batch):
    """The opcodes that Python 2 wrote for the official files, where bytes are `str`."""

    def string(content):
        return b"T" + struct.pack("<i", len(content)) + content

    def integers(values):
        return b"".join(b"J" + struct.pack("<i", value) for value in values)

    def encode(value):
        if isinstance(value, list):
            return b"](" + integers(value) + b"e"
        empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        dtype = b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNN" + integers([-1, -1, 0]) + b"tb"
        shape = integers(value.shape) + b"\x86"
        return empty + b"(K\1" + shape + dtype + b"\x89" + string(value.tobytes()) + b"tb"

    content = b"\x80\2}(" + b"".join(string(k) + encode(v) for k, v in batch.items()) + b"u."
    assert np.array_equal(pickle.loads(content, encoding="bytes")[b"data"], batch[b"data"])
    return content


@pytest.mark.parametrize("classes", [10, 100])
def test_the_binary_version_loads(tmp_path, write_cifar, classes):
    write_cifar(tmp_path, classes).assert_loaded(load(f"cifar-{classes}", tmp_path))


@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")
@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize(
    "dumps",
    [
        python2_dumps,
        *(partial(pickle.dumps, protocol=protocol) for protocol in (2, 4, 5)),
        lambda batch: pickle.dumps({k.decode(): np.asfortranarray(v) for k, v in batch.items()}),
        lambda batch: pickle.dumps(
            {k: v if k == b"data" else list(np.array(v)) for k, v in batch.items()}
        ),
    ],
)
def test_the_python_version_loads(tmp_path, write_cifar, classes, dumps):
    sample = write_cifar(tmp_path, classes, binary=False, dumps=dumps)
    sample.assert_loaded(load(f"cifar-{classes}", tmp_path))


def test_a_pickle_cannot_run_code(tmp_path, write_cifar):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_cifar(tmp_path, binary=False, dumps=lambda batch: pickle.dumps({b"data": Payload()}))
    with pytest.raises(InputError, match=r"data_batch_1.*mkdir"):
        load("cifar-10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("test_batch.bin", b"", "no examples"),
        ("test_batch.bin", bytes(3073 + 5), "truncated"),
        ("test_batch.bin", b"\x0a" + bytes(3072), "label 10"),
        ("test_batch", pickle.dumps({b"data": ROWS})[:-50], "truncated"),
        ("test_batch", pickle.dumps([1, 2]), "not a pickled dict"),
        ("test_batch", b"\x80\2}r\xff\xff\xff\0.", "past the limit"),
        ("test_batch", pickle.dumps({b"data": ROWS.astype(object)}), "only integers"),
        ("test_batch", pickle.dumps({b"data": ROWS[:, :9]}), "rows of 3,072 bytes"),
        ("test_batch", pickle.dumps({b"data": ROWS}), "'labels' is not a list"),
        ("test_batch", pickle.dumps({b"data": ROWS, b"labels": [0, 0.5]}), "not a list"),
        ("test_batch", pickle.dumps({b"data": ROWS, b"labels": [0]}), "2 images but 1 labels"),
        ("test_batch", pickle.dumps({b"data": ROWS, b"labels": [0, -1]}), "label -1"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_damage_is_named_with_its_file(tmp_path, write_cifar, name, content, cause):
    write_cifar(tmp_path, binary=name.endswith(".bin"))
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause) as caught:
        load("cifar-10", tmp_path)
    assert str(tmp_path / name) in str(caught.value)
