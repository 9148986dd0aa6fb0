"""The small handwritten digits that ship with scikit-learn."""

import numpy as np

from fewsync.data.published.class_names import DIGITS
from fewsync.data.splits import Images, Splits, standardise


def read_digits() -> Splits:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    pixels, labels = digits.images[:, None].astype(np.uint8), digits.target
    train, test = train_test_split(
        np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=0
    )
    return standardise(
        Images(pixels[train], labels[train]), Images(pixels[test], labels[test]), DIGITS
    )
