"""Numbers as a model's inputs, scaled by the training examples alone."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.files import check_memory
from fewsync.data.partition import Indices
from fewsync.data.splits import standardised_pixels

MAX_FEATURES = 1_000_000
_SMALLEST_FOR_CNN = 16
_CHUNK_VALUES = 2**22


class Inputs(NamedTuple):
    train: Tensor
    test: Tensor
    model: str
    note: str


MakeInputs = Callable[[Indices, Indices], Inputs]
"""Gives the inputs of these training and test rows. No work is spent on the other rows."""


def from_numbers(values: NDArray[Any]) -> MakeInputs:
    """Images if the shape says so, and otherwise features."""
    if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
        raise InputError(
            f"The inputs must be numbers, a row an example, "
            f"not {values.dtype} of shape {values.shape}."
        )
    check_features(math.prod(values.shape[1:]))
    arranged = _arranged(values)

    def make(train: Indices, test: Indices) -> Inputs:
        check_memory((len(train) + len(test), *arranged.shape[1:]))
        if arranged.ndim == 4:
            return images(arranged[train], arranged[test])
        scaled = standardised(arranged[train], arranged[test], "inputs", over=(0,))
        return Inputs(*scaled, "mlp", f"{_sides(arranged)} features, each standardised.")

    return make


def check_features(count: int) -> None:
    if count > MAX_FEATURES:
        raise InputError(f"{count:,} values an example are past the limit of {MAX_FEATURES:,}.")


def images(train: NDArray[Any], test: NDArray[Any]) -> Inputs:
    scaled = (
        standardised_pixels(train, test)
        if train.dtype == np.uint8
        else standardised(train, test, "inputs", over=(0, 2, 3))
    )
    model = "cnn" if min(train.shape[2:]) >= _SMALLEST_FOR_CNN else "mlp"
    return Inputs(*scaled, model, f"images of {_sides(train)}, each channel standardised.")


def standardised(
    train: NDArray[Any], test: NDArray[Any], what: str, over: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Both as float32, by the training mean and deviation. The work is float64, in chunks."""
    if not all(
        np.isfinite(array[rows]).all() for array in (train, test) for rows in _chunks(array)
    ):
        raise InputError(f"The {what} include NaN or infinity. Fill those in, or leave them out.")
    mean = train.mean(over, np.float64, keepdims=True)
    squares = sum(((train[rows] - mean) ** 2).sum(over, keepdims=True) for rows in _chunks(train))
    # Rounding gives a constant a tiny deviation, which must not be divided by.
    varies = train.min(over, keepdims=True) != train.max(over, keepdims=True)
    deviation = np.where(varies, np.sqrt(squares * (mean.size / train.size)), 1)

    def scaled(array: NDArray[Any]) -> Tensor:
        result = np.empty(array.shape, np.float32)
        for rows in _chunks(array):
            result[rows] = (array[rows] - mean) / deviation
        return torch.from_numpy(result)

    return scaled(train), scaled(test)


def _chunks(array: NDArray[Any]) -> Iterator[slice]:
    step = max(1, _CHUNK_VALUES // math.prod(array.shape[1:]))
    return (slice(start, start + step) for start in range(0, len(array), step))


def _arranged(values: NDArray[Any]) -> NDArray[Any]:
    """Images become NCHW, and a single feature becomes a column."""
    match values.shape[1:]:
        case ():
            return values[:, None]
        case (height, width) if height == width or values.dtype == np.uint8:
            return values[:, None]
        case (first, _, 1 | 3 | 4) if first not in (1, 3):
            return values.transpose(0, 3, 1, 2)
    return values


def _sides(array: NDArray[Any]) -> str:
    return "×".join(map(str, array.shape[1:]))
