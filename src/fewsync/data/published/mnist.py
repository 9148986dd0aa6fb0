"""Reads MNIST and Fashion-MNIST, which share the IDX format and their file names."""

import gzip
import io
import math
import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.files import File, check_size, reading
from fewsync.data.published.image_arrays import DIGITS, ImageBatch, check_labels, from_batches
from fewsync.data.published.locate import FileSet, locate
from fewsync.data.raw import RawData

CLASSES = 10
FASHION_MNIST = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_GZIP_MAGIC = b"\x1f\x8b"
_IDX_BYTES_MAGIC = 0x0800


def read_mnist(name: str, root: Path) -> RawData:
    train_images, train_labels, test_images, test_labels = locate(
        root, FileSet(name, [FILES], _named_for)
    )
    train = _read_split(train_images, train_labels)
    test = _read_split(test_images, test_labels)
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise InputError(
            f"The images in {test_images.path} have size {test.pixels.shape[2:]}, "
            f"but those in {train_images.path} have size {train.pixels.shape[2:]}."
        )
    return from_batches([train, test], DIGITS if name == "mnist" else FASHION_MNIST)


def _named_for(title: str) -> str | None:
    if re.search(r"fashion|\bf[-_]?mnist", title):
        return "fashion-mnist"
    # torchvision keeps KMNIST beside the other two, under the same file names again.
    match = re.search("k?mnist", title)
    return match[0] if match else None


def _read_split(image_file: File, label_file: File) -> ImageBatch:
    with reading(image_file.path):
        pixels = _parse_idx(image_file.read(), dimensions=3)
    with reading(label_file.path):
        labels = _parse_idx(label_file.read(), dimensions=1)
        check_labels(labels, CLASSES)
    if len(pixels) != len(labels):
        raise InputError(
            f"{image_file.path} has {len(pixels):,} images, "
            f"but {label_file.path} has {len(labels):,} labels."
        )
    return ImageBatch(pixels[:, None], labels)


def _parse_idx(content: bytes, dimensions: int) -> NDArray[np.uint8]:
    raw = io.BytesIO(content)
    stream = gzip.GzipFile(fileobj=raw) if content.startswith(_GZIP_MAGIC) else raw
    header = struct.Struct(f">{1 + dimensions}I")
    try:
        magic, *shape = header.unpack(stream.read(header.size))
    except struct.error:
        raise InputError("it is truncated within its header") from None
    if magic != _IDX_BYTES_MAGIC + dimensions:
        raise InputError(f"it is not an IDX file of {dimensions}-dimensional bytes")
    size = math.prod(shape)
    if size == 0:
        raise InputError("it holds no examples")
    check_size(size, "its header says that it")
    # Asking for one byte more finds surplus data, and makes gzip verify its checksum.
    body = stream.read(size + 1)
    if len(body) < size:
        raise InputError(f"it is truncated, with {len(body):,} of {size:,} bytes of data")
    if len(body) > size:
        raise InputError(f"it is longer than the {size:,} bytes of data that its header declares")
    return np.frombuffer(body, np.uint8).reshape(shape)
