"""A data set, ready to train on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fewsync.data.encoder import Encoder


@dataclass(frozen=True)
class Splits:
    """A data set, as `load` and `read` give it.

    Images are NCHW. Inputs and regression targets are standardised by the training examples alone,
    or by a schema, for each channel or feature.

    Two kinds stay small: CelebA is uint8 pixels, and text is indices
    into `class_names`, of the narrowest signed type. The built-in models convert both; yours needs
    `x / 255` or `x.long()`.

    Attributes:
        train: `(inputs, targets)`. Targets are int64 classes, or float32 of shape (N, 1).
        test: Likewise.
        classes: How many there are, or None for regression.
        model: The name of a built-in model that suits the data.
        class_names: In the order of the classes.
        owners: None, or the natural clients' `names`, and each `train` and `test` example's index
            into them.
        notes: How the source was read, a line each.
        encoder: How the examples became these tensors, for `fewsync.Predictor`.
        left_out: The columns of a table that could not be features, each with the reason.
        warnings: The notes that `read` also logs, since they may call for a correction.

    Examples:
        >>> import fewsync
        >>> digits = fewsync.data.load("digits")
        >>> inputs, targets = digits.train
        >>> inputs.shape, digits.classes
        (torch.Size([1437, 1, 8, 8]), 10)
    """

    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    classes: int | None
    model: str = "mlp"
    class_names: tuple[str, ...] = ()
    owners: "Owners | None" = None
    notes: tuple[str, ...] = ()
    encoder: Encoder | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


class Owners(NamedTuple):
    """For each example, an index into `names`."""

    names: tuple[str, ...]
    train: NDArray[np.int64]
    test: NDArray[np.int64]
