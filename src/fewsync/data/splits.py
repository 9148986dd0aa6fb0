"""A data set that is ready to train on, and the types that select its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fewsync.data.encoder import Encoder

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Splits:
    """The training and test sets that `load` and `read` return.

    Images are NCHW. Inputs and regression targets are standardised for each channel or feature. The
    means and standard deviations come from the training examples alone, or from a schema.

    To save memory, two kinds of input are not converted to floats. CelebA stays as uint8 pixels.
    Text is stored as indices into `class_names`, in the narrowest signed integer type. The built-in
    models convert both kinds, but your own model must apply `x / 255` or `x.long()`.

    Attributes:
        train: The training set is an `(inputs, targets)` pair. Targets are int64 class indices, or
            float32 values of shape (N, 1) for regression.
        test: The test set has the same form as `train`.
        classes: This is the number of classes, or None for regression.
        model: This names a built-in model that suits the data.
        class_names: `class_names[i]` is the name of class `i`.
        owners: This is None unless the data says which client owns each example. Then
            `owners.names` lists these natural clients, and `owners.train` and `owners.test` give
            each example's index into that list.
        notes: Each note is one line about how the source was read.
        encoder: This records how the examples became tensors, so that `fewsync.Predictor` can
            encode new examples in the same way.
        left_out: This maps each table column that could not be a feature to the reason.
        warnings: These are the notes that may call for a correction. `read` also logs them.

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
    """The natural clients' names, and each training and test example's index into those names."""

    names: tuple[str, ...]
    train: Indices
    test: Indices
