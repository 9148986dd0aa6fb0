"""Reads a pickled dict of lists and integer arrays, without running any code that it names.

NumPy's own constructors are unsafe here: an attacker who chooses the bytes of an object array
chooses its pointers. The pickle gets stand-ins instead, which only ever view bytes as integers.
"""

import io
import pickle
import pickletools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError

# The unpickler allocates a table as long as the largest index that the file mentions.
_MAX_MEMO_INDEX = 10_000_000


def unpickle_dict(content: bytes) -> dict[str, Any]:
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
