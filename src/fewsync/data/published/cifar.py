"""Reads CIFAR-10 and CIFAR-100, in their binary and Python versions."""

import io
import math
import operator
import pickle
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.files import File, reading
from fewsync.data.published.image_arrays import ImageBatch, check_labels, from_batches
from fewsync.data.published.locate import FileSet, locate
from fewsync.data.raw import RawData

_SHAPE = (3, 32, 32)
_PIXELS = math.prod(_SHAPE)

# The class names, in label order.
_CIFAR_10_NAMES = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR_100_NAMES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle
    bowl boy bridge bus butterfly camel can castle caterpillar cattle
    chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
    dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard
    lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain
    mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree
    plain plate poppy porcupine possum rabbit raccoon ray road rocket
    rose sea seal shark shrew skunk skyscraper snail snake spider
    squirrel streetcar sunflower sweet_pepper table tank telephone television tiger
    tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""

# The unpickler allocates a table as long as the largest index that the file mentions.
_MAX_MEMO_INDEX = 10_000_000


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

    def _read_batch(self, file: File) -> ImageBatch:
        parse = self._parse_binary if file.path.suffix == ".bin" else self._parse_python
        with reading(file.path):
            images = parse(file.read())
            if not len(images.labels):
                raise InputError("it holds no examples")
            check_labels(images.labels, len(self.classes))
        return images

    def _parse_binary(self, content: bytes) -> ImageBatch:
        width = self.label_bytes + _PIXELS
        if len(content) % width:
            raise InputError(
                f"it is truncated or corrupt: {len(content):,} bytes "
                f"are not a whole number of {width:,}-byte records"
            )
        records = np.frombuffer(content, np.uint8).reshape(-1, width)
        pixels = records[:, self.label_bytes :].reshape(-1, *_SHAPE)
        return ImageBatch(pixels, records[:, self.label_bytes - 1])

    def _parse_python(self, content: bytes) -> ImageBatch:
        batch = _unpickle_dict(content)
        rows = batch.get("data")
        if not isinstance(rows, np.ndarray) or (rows.dtype, rows.shape[1:]) != ("u1", (_PIXELS,)):
            raise InputError(f"its 'data' is not an array with rows of {_PIXELS:,} bytes")
        try:
            labels = np.fromiter(map(operator.index, batch[self.label_key]), np.int64)
        except (KeyError, OverflowError, TypeError):
            raise InputError(f"its {self.label_key!r} is not a list of integers") from None
        if len(rows) != len(labels):
            raise InputError(f"it has {len(rows):,} images but {len(labels):,} labels")
        return ImageBatch(rows.reshape(-1, *_SHAPE), labels)


CIFAR_10 = Cifar(
    tuple(_CIFAR_10_NAMES.split()),
    (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"),
    "labels",
    1,
)
CIFAR_100 = Cifar(tuple(_CIFAR_100_NAMES.split()), ("train", "test"), "fine_labels", 2)


def _named_for(title: str) -> str | None:
    match = re.search("cifar[-_]?(100?)", title)
    return f"cifar-{match[1]}" if match else None


def _unpickle_dict(content: bytes) -> dict[str, Any]:
    """Reads a pickled dict of lists and integer arrays, without running any code that it names.

    NumPy's own constructors are unsafe here: an attacker who chooses the bytes of an object array
    chooses its pointers. The pickle gets stand-ins instead, which only ever view bytes as integers.
    """
    try:
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and argument not in range(_MAX_MEMO_INDEX):
                raise InputError(f"it numbers its objects past the limit of {_MAX_MEMO_INDEX:,}")
        # Python 2 wrote the official files, and its strings hold the pixels: keep them as bytes.
        loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {
            _text(key): value.array if isinstance(value, _Array) else value
            for key, value in loaded.items()
        }
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"it is truncated, corrupt or not a pickled dict ({error})") from error


class _Dtype:
    def __init__(self, code: str | bytes, *_flags: object) -> None:
        self.dtype = np.dtype(_text(code))
        if self.dtype.kind not in "iu":
            raise InputError(f"it holds an array of {self.dtype}, and only integers are allowed")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_placeholders: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, fortran, content = state
        self.array = _view(content, dtype, shape, "F" if fortran else "C")


def _view(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


def _text(string: str | bytes) -> str:
    return string.decode("latin-1") if isinstance(string, bytes) else string


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, content: _view(content, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _view,
    # How Python 3 spells bytes in the protocols that Python 2 can read.
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        # NumPy 2 renamed its `core` package.
        stand_in = _STAND_INS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            raise InputError(f"its pickle asks for {module}.{name}, and only arrays are allowed")
        return stand_in
