"""Reads labelled images that come as arrays: MNIST, CIFAR and scikit-learn's digits."""

import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.cache import Decoded, cached
from fewsync.data.raw import Labels, Numbers, RawData

DIGITS = tuple(string.digits)


class ImageBatch(NamedTuple):
    pixels: NDArray[np.uint8]
    """The images, in NCHW order."""
    labels: NDArray[np.integer]


def from_batches(batches: Sequence[ImageBatch], class_names: tuple[str, ...]) -> RawData:
    """Joins the batches into one data set, whose test set is the last batch."""
    pixels, labels = map(np.concatenate, zip(*batches, strict=True))
    values = tuple(int(name) if name.isdecimal() else name for name in class_names)
    is_test = np.arange(len(labels)) >= len(labels) - len(batches[-1].labels)
    return RawData(Numbers(pixels), Labels(class_names, labels, values=values), is_test)


def check_labels(labels: NDArray[np.number], classes: int) -> None:
    wrong = labels[(labels < 0) | (labels >= classes)]
    if wrong.size:
        raise InputError(f"it has the label {wrong[0]:.0f}, outside 0 to {classes - 1}")


def read_digits() -> RawData:
    # The digits are cached because importing scikit-learn takes longer than a small run does.
    arrays = cached("digits", [], _decode_digits)
    parts = arrays["train"], arrays["test"]
    return from_batches(
        [ImageBatch(arrays["pixels"][at], arrays["labels"][at]) for at in parts], DIGITS
    )


def _decode_digits() -> Decoded:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    pixels, labels = digits.images[:, None].astype(np.uint8), digits.target
    train, test = train_test_split(
        np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=0
    )
    return {"pixels": pixels, "labels": labels, "train": train, "test": test}
