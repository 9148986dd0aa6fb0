"""The small handwritten digits that ship with scikit-learn."""

import numpy as np

from fewsync.data.cache import Arrays, cached
from fewsync.data.published.class_names import DIGITS
from fewsync.data.splits import Images, Splits, standardise


def read_digits() -> Splits:
    # Importing scikit-learn takes longer than a small run does.
    arrays = cached("digits", [], _decode)
    train, test = (
        Images(arrays["pixels"][arrays[s]], arrays["labels"][arrays[s]]) for s in ("train", "test")
    )
    return standardise(train, test, DIGITS)


def _decode() -> Arrays:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    pixels, labels = digits.images[:, None].astype(np.uint8), digits.target
    train, test = train_test_split(
        np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=0
    )
    return {"pixels": pixels, "labels": labels, "train": train, "test": test}
