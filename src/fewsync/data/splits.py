"""A data set, ready to train on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fewsync.data.encoder import Encoder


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
