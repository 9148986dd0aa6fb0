import gzip
import os
import struct

import pytest

from fewsync.core.errors import InputError
from fewsync.data import load

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.mark.parametrize("separator", ["-", "."])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_every_spelling_loads(tmp_path, write_mnist, separator, suffix):
    sample = write_mnist(tmp_path, separator=separator, suffix=suffix)
    sample.assert_loaded(load("mnist", tmp_path))


def header(*fields):
    return struct.pack(f">{len(fields)}I", *fields)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (IMAGES, lambda old: b"", "truncated"),
        (IMAGES, lambda old: old[:-1], "truncated"),
        (IMAGES, lambda old: old + b"\0", "longer"),
        (IMAGES, lambda old: b"<html>Not found</html>", "not an IDX file"),
        (IMAGES, lambda old: header(0x803, 0, 28, 28), "no examples"),
        (IMAGES, lambda old: header(0x803, 2**32 - 1, 28, 28), "past the limit"),
        (IMAGES, lambda old: header(0x803, 20, 14, 56) + old[16:], r"size \(14, 56\)"),
        (IMAGES, lambda old: gzip.compress(old)[:-20], "ended before"),
        (IMAGES, lambda old: gzip.compress(old)[:-8] + bytes(8), "CRC"),
        (LABELS, lambda old: old[:-1] + b"\x0a", "label 10"),
        (LABELS, lambda old: header(0x801, 19) + old[8:-1], "20 images.*19 labels"),
    ],
)
def test_damage_is_named_with_its_file(tmp_path, write_mnist, name, damage, cause):
    write_mnist(tmp_path)
    file = tmp_path / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=cause) as caught:
        load("mnist", tmp_path)
    assert str(file) in str(caught.value)


def test_a_constant_channel_becomes_zero(tmp_path, write_mnist):
    write_mnist(tmp_path)
    (tmp_path / IMAGES).write_bytes(header(0x803, 20, 28, 28) + b"\x07" * 20 * 28 * 28)
    assert load("mnist", tmp_path).train[0].eq(0).all()


@pytest.mark.skipif(not os.environ.get("FEWSYNC_FASHION_MNIST"), reason="needs Fashion-MNIST")
def test_the_real_fashion_mnist():
    splits = load("fashion-mnist", os.environ["FEWSYNC_FASHION_MNIST"])
    inputs, targets = splits.train
    assert inputs.shape == (60_000, 1, 28, 28)
    assert targets[:5].tolist() == [9, 0, 0, 3, 0]
    assert splits.test[1].bincount().tolist() == [1_000] * 10
    # Black, by the well-known mean and deviation.
    assert inputs.min().item() == pytest.approx(-0.2860 / 0.3530, abs=1e-3)
