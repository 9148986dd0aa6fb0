"""A loaded data set, and how raw pixels become one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.data.encoder import Arrays, Categories, Encoder


@dataclass(frozen=True)
class Splits:
    """Training and test examples, each as `(inputs, targets)`."""

    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    classes: int | None
    """Targets are in `range(classes)`. None means regression, with floats of shape (N, 1)."""
    model: str = "mlp"
    """The name of the model that suits the data."""
    class_names: tuple[str, ...] = ()
    owners: "Owners | None" = None
    """Whose each example is, if the data has natural clients."""
    notes: tuple[str, ...] = ()
    """How the source was read, a line each."""
    encoder: Encoder | None = None
    """How the examples became these tensors, for `fewsync.Predictor`."""


class Owners(NamedTuple):
    """For each example, an index into `names`."""

    names: tuple[str, ...]
    train: NDArray[np.int64]
    test: NDArray[np.int64]


class Images(NamedTuple):
    """Labelled NCHW images as a file stores them."""

    pixels: NDArray[np.uint8]
    labels: NDArray[np.integer]


def check_labels(labels: NDArray[np.number], classes: int) -> None:
    wrong = labels[(labels < 0) | (labels >= classes)]
    if wrong.size:
        raise InputError(f"it has the label {wrong[0]:.0f}, outside 0 to {classes - 1}")


def standardise(train: Images, test: Images, class_names: tuple[str, ...]) -> Splits:
    inputs = pixel_scale(train.pixels)
    target = Categories("", tuple(int(n) if n.isdecimal() else n for n in class_names))
    training, testing = ((inputs.encode(x), target.targets(y)) for x, y in (train, test))
    encoder = Encoder(inputs, target)
    return Splits(training, testing, len(class_names), class_names=class_names, encoder=encoder)


def pixel_scale(train: NDArray[np.uint8]) -> Arrays:
    mean, deviation = zip(*map(_mean_and_std, train.swapaxes(0, 1)), strict=True)
    return Arrays(train.shape[1:], mean, deviation, brightest=int(train.max()))


def _mean_and_std(pixels: NDArray[np.uint8]) -> tuple[float, float]:
    # A histogram needs no float copy of the pixels, and is the same on any number of threads.
    counts = torch.from_numpy(pixels.flatten()).bincount().numpy()
    levels = np.arange(len(counts))
    mean = np.average(levels, weights=counts)
    std = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
    return float(mean), float(std) or 1.0
