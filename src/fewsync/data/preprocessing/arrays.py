"""Turns features and images into a model's inputs, scaled by the training examples alone."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.encoder import Arrays, check_features, chunks
from fewsync.data.files import check_memory
from fewsync.data.splits import Indices


def take_rows(values: NDArray[Any], train: Indices, test: Indices) -> list[NDArray[Any]]:
    """Returns the training and the test examples, with images as NCHW."""
    if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
        raise InputError(
            f"The inputs must be numbers, with one row per example, "
            f"not {values.dtype} of shape {values.shape}."
        )
    check_features(math.prod(values.shape[1:]))
    rows = arranged(values)
    check_memory((len(train) + len(test), *rows.shape[1:]))
    # Consecutive rows can be a view, which saves a copy.
    return [
        rows[at[0] : at[-1] + 1] if rows.flags.c_contiguous and _is_a_run(at) else rows[at]
        for at in (train, test)
    ]


def _is_a_run(rows: Indices) -> bool:
    return bool(len(rows) and np.ptp(rows) < len(rows))


def as_taken_by(known: Arrays, values: NDArray[Any]) -> NDArray[Any]:
    """Returns `values` in the shape of `known`, or raises an error if they do not fit it."""
    if values.dtype.kind in "biuf" and values.ndim and len(values):
        is_grey = len(known.shape) == 3 and known.shape[0] == 1
        if is_grey and values.shape[1:] in (known.shape[1:], (math.prod(known.shape),)):
            values = values.reshape(-1, *known.shape)
        elif arranged(values).shape[1:] == known.shape:
            values = arranged(values)
    if values.dtype.kind not in "biuf" or values.shape[1:] != known.shape or not len(values):
        raise InputError(
            f"The model takes a batch of numbers, each example of shape {known.shape}, "
            f"not {values.dtype} of shape {values.shape}."
        )
    check_finite(values)
    if known.brightest is not None and (values != values.astype(np.uint8)).any():
        raise InputError(
            f"The model was trained on whole levels from 0 to {known.brightest}. Give those, "
            "not scaled: they are standardised as the training pixels were."
        )
    return values


def scale_of(train: NDArray[Any], test: NDArray[Any]) -> Arrays:
    """Returns the training examples' mean and deviation, after checking that all data is finite."""
    if train.ndim == 4 and train.dtype == np.uint8:
        means, deviations = zip(*map(_mean_and_std, train.swapaxes(0, 1)), strict=True)
        return Arrays(train.shape[1:], means, deviations, brightest=int(train.max()))
    check_finite(train)
    check_finite(test)
    over = (0, 2, 3) if train.ndim == 4 else (0,)
    mean = train.mean(over, np.float64, keepdims=True)
    squares = sum(((train[rows] - mean) ** 2).sum(over, keepdims=True) for rows in chunks(train))
    # Rounding can give a constant feature a tiny deviation, and dividing by it would be wrong.
    varies = train.min(over, keepdims=True) != train.max(over, keepdims=True)
    deviation = np.where(varies, np.sqrt(squares * (mean.size / train.size)), 1)
    return Arrays(train.shape[1:], tuple(mean.ravel().tolist()), tuple(deviation.ravel().tolist()))


def check_finite(array: NDArray[Any]) -> None:
    if not all(np.isfinite(array[rows]).all() for rows in chunks(array)):
        raise InputError("The inputs include NaN or infinity. Fill those in, or leave them out.")


def arranged(values: NDArray[Any]) -> NDArray[Any]:
    """Returns images as NCHW, and a single feature as a column."""
    match values.shape[1:]:
        case ():
            return values[:, None]
        case (height, width) if height == width or values.dtype == np.uint8:
            return values[:, None]
        case (first, _, 1 | 3 | 4) if first not in (1, 3):
            return values.transpose(0, 3, 1, 2)
    return values


def _mean_and_std(pixels: NDArray[np.uint8]) -> tuple[float, float]:
    # A histogram needs no float copy of the pixels, and is the same on any number of threads.
    counts = torch.from_numpy(pixels.flatten()).bincount().numpy()
    levels = np.arange(len(counts))
    mean = np.average(levels, weights=counts)
    std = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
    return float(mean), float(std) or 1.0
