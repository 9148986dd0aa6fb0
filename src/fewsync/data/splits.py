"""A loaded data set, and how raw pixels become one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError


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
    inputs = standardised_pixels(train.pixels, test.pixels)
    labels = (torch.from_numpy(images.labels.astype(np.int64)) for images in (train, test))
    training, testing = zip(inputs, labels, strict=True)
    return Splits(training, testing, len(class_names), class_names=class_names)


def standardised_pixels(train: NDArray[np.uint8], test: NDArray[np.uint8]) -> tuple[Tensor, Tensor]:
    """Scale each channel of both splits by the mean and deviation of the training split."""
    moments = torch.tensor([_mean_and_std(channel) for channel in train.swapaxes(0, 1)])
    mean, std = moments.T[..., None, None]

    def convert(pixels: NDArray[np.uint8]) -> Tensor:
        return torch.from_numpy(pixels.astype(np.float32, order="C")).sub_(mean).div_(std)

    return convert(train), convert(test)


def _mean_and_std(pixels: NDArray[np.uint8]) -> tuple[float, float]:
    # A histogram needs no float copy of the pixels, and is the same on any number of threads.
    counts = torch.from_numpy(pixels.flatten()).bincount().numpy()
    levels = np.arange(len(counts))
    mean = np.average(levels, weights=counts)
    std = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
    return float(mean), float(std) or 1.0
