"""Numbers as a model's inputs, scaled by the training examples alone."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.encoder import Arrays, Characters, chunks
from fewsync.data.files import check_memory
from fewsync.data.partition import Indices
from fewsync.data.splits import pixel_scale

MAX_FEATURES = 1_000_000
_SMALLEST_FOR_CNN = 16


class Inputs(NamedTuple):
    train: Tensor
    test: Tensor
    model: str
    note: str
    encoding: Arrays | Characters


MakeInputs = Callable[[Indices, Indices], Inputs]
"""Gives the inputs of these training and test rows. No work is spent on the other rows."""


def from_numbers(values: NDArray[Any], first_index: int | None = None) -> MakeInputs:
    """Images if the shape says so, and otherwise features."""
    if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
        raise InputError(
            f"The inputs must be numbers, a row an example, "
            f"not {values.dtype} of shape {values.shape}."
        )
    check_features(math.prod(values.shape[1:]))
    rows = arranged(values)

    def make(train: Indices, test: Indices) -> Inputs:
        check_memory((len(train) + len(test), *rows.shape[1:]))
        training, testing = rows[train], rows[test]
        if rows.ndim == 4:
            return images(training, testing)
        scale = replace(scale_of(training, testing, "inputs"), first_index=first_index)
        note = f"{_sides(rows)} features, each standardised."
        return Inputs(scale.encode(training), scale.encode(testing), "mlp", note, scale)

    return make


def check_features(count: int) -> None:
    if count > MAX_FEATURES:
        raise InputError(f"{count:,} values an example are past the limit of {MAX_FEATURES:,}.")


def images(train: NDArray[Any], test: NDArray[Any]) -> Inputs:
    scale = pixel_scale(train) if train.dtype == np.uint8 else scale_of(train, test, "inputs")
    model = "cnn" if min(train.shape[2:]) >= _SMALLEST_FOR_CNN else "mlp"
    note = f"images of {_sides(train)}, each channel standardised."
    return Inputs(scale.encode(train), scale.encode(test), model, note, scale)


def scale_of(train: NDArray[Any], test: NDArray[Any], what: str) -> Arrays:
    """The training mean and deviation, once both are known to be finite."""
    check_finite(train, what)
    check_finite(test, what)
    over = (0, 2, 3) if train.ndim == 4 else (0,)
    mean = train.mean(over, np.float64, keepdims=True)
    squares = sum(((train[rows] - mean) ** 2).sum(over, keepdims=True) for rows in chunks(train))
    # Rounding gives a constant a tiny deviation, which must not be divided by.
    varies = train.min(over, keepdims=True) != train.max(over, keepdims=True)
    deviation = np.where(varies, np.sqrt(squares * (mean.size / train.size)), 1)
    return Arrays(train.shape[1:], tuple(mean.ravel().tolist()), tuple(deviation.ravel().tolist()))


def check_finite(array: NDArray[Any], what: str) -> None:
    if not all(np.isfinite(array[rows]).all() for rows in chunks(array)):
        raise InputError(f"The {what} include NaN or infinity. Fill those in, or leave them out.")


def arranged(values: NDArray[Any]) -> NDArray[Any]:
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
