"""Reads CIFAR-10 and CIFAR-100, in their binary and Python versions."""

import math
import operator
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewsync.core.errors import InputError
from fewsync.data.files import File, reading
from fewsync.data.published import class_names
from fewsync.data.published.images import Images, check_labels, from_batches
from fewsync.data.published.locate import FileSet, locate
from fewsync.data.published.unpickle import unpickle_dict
from fewsync.data.raw import RawData

_SHAPE = (3, 32, 32)
_PIXELS = math.prod(_SHAPE)


@dataclass(frozen=True)
class Cifar:
    classes: tuple[str, ...]
    batches: tuple[str, ...]
    """The Python version's file names, with the test batch last. The binary ones add `.bin`."""
    label_key: str
    label_bytes: int
    """The number of labels at the start of a binary record. The last, finest one is used."""

    def read(self, root: Path) -> RawData:
        versions = [[f"{batch}.bin" for batch in self.batches], self.batches]
        files = locate(root, FileSet(f"cifar-{len(self.classes)}", versions, _named_for))
        return from_batches(list(map(self._read_batch, files)), self.classes)

    def _read_batch(self, file: File) -> Images:
        parse = self._parse_binary if file.path.suffix == ".bin" else self._parse_python
        with reading(file.path):
            images = parse(file.read())
            if not len(images.labels):
                raise InputError("it holds no examples")
            check_labels(images.labels, len(self.classes))
        return images

    def _parse_binary(self, content: bytes) -> Images:
        width = self.label_bytes + _PIXELS
        if len(content) % width:
            raise InputError(
                f"it is truncated or corrupt: {len(content):,} bytes "
                f"are not a whole number of {width:,}-byte records"
            )
        records = np.frombuffer(content, np.uint8).reshape(-1, width)
        pixels = records[:, self.label_bytes :].reshape(-1, *_SHAPE)
        return Images(pixels, records[:, self.label_bytes - 1])

    def _parse_python(self, content: bytes) -> Images:
        batch = unpickle_dict(content)
        rows = batch.get("data")
        if not isinstance(rows, np.ndarray) or (rows.dtype, rows.shape[1:]) != ("u1", (_PIXELS,)):
            raise InputError(f"its 'data' is not an array with rows of {_PIXELS:,} bytes")
        try:
            labels = np.fromiter(map(operator.index, batch[self.label_key]), np.int64)
        except (KeyError, OverflowError, TypeError):
            raise InputError(f"its {self.label_key!r} is not a list of integers") from None
        if len(rows) != len(labels):
            raise InputError(f"it has {len(rows):,} images but {len(labels):,} labels")
        return Images(rows.reshape(-1, *_SHAPE), labels)


CIFAR_10 = Cifar(
    class_names.CIFAR_10, (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"), "labels", 1
)
CIFAR_100 = Cifar(class_names.CIFAR_100, ("train", "test"), "fine_labels", 2)


def _named_for(title: str) -> str | None:
    match = re.search("cifar[-_]?(100?)", title)
    return f"cifar-{match[1]}" if match else None
