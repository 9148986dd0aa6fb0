"""Records how examples became tensors. A run stores this, to encode new examples the same way."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewsync.core.errors import InputError

Label = bool | int | float | str
Aliases = tuple[tuple[str, str], ...]

MAX_CLASSES = 100_000
MAX_FEATURES = 1_000_000
# A distance from the training mean, in standard deviations. If most of a column is further out than
# this, the column is probably in another unit.
FAR = 10
_CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class Quantity:
    """The encoding of a numeric column, or of a regression target: (x − mean) / deviation."""

    name: str
    mean: float
    deviation: float
    """The standard deviation. It is 0 if the column only informs by being empty or not."""
    marked: bool = False
    """Whether a second feature is 1 where the cell is empty."""
    unit: str = ""
    kind: Literal["number"] = "number"

    @property
    def width(self) -> int:
        """The number of features that the column becomes."""
        return bool(self.deviation) + self.marked

    def scaled(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Standardises `values`. An empty cell, given as NaN, becomes 0, as the mean does."""
        standard = (values.astype(np.float64) - self.mean) / self.deviation
        return np.where(np.isnan(standard), 0, standard).astype(np.float32)

    def targets(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(self.scaled(values))[:, None]

    def decode(self, outputs: Tensor) -> NDArray[np.float64]:
        """Converts a model's outputs back to the target's original scale."""
        return np.asarray(outputs[:, 0], np.float64) * self.deviation + self.mean


@dataclass(frozen=True)
class Categories:
    """The encoding of a categorical column as one-hot features, or of a target as classes."""

    name: str
    labels: tuple[Label | None, ...]
    """The values as the source wrote them. None stands for an empty cell."""
    aliases: Aliases = ()
    """Pairs of another spelling and the label that it is read as.

    A spelling that is paired with itself is prevented from matching any label.
    """
    partial: bool = False
    """Whether the data may hold other labels, because sites withheld their rare ones.

    An unlisted label is then never an error. An example of an unlisted class is left out.
    """
    kind: Literal["categories"] = "categories"

    @property
    def width(self) -> int:
        return len(self.labels)

    def targets(self, indices: NDArray[Any]) -> Tensor:
        return torch.from_numpy(indices.astype(np.int64))

    def decode(self, outputs: Tensor) -> list[Label | None]:
        """Returns the label with the highest score in each row of a model's outputs."""
        return [self.labels[index] for index in outputs.argmax(1).tolist()]


@dataclass(frozen=True)
class Columns:
    """The encodings of a table's columns, in the order of their features."""

    columns: tuple[Quantity | Categories, ...]
    unnamed: int = 0
    """How many columns the table had, if it had no header."""
    decimal_mark: Literal[".", ",", ""] = ""
    """The decimal mark of the training table, or "" if the table did not show one."""
    kind: Literal["columns"] = "columns"

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)


@dataclass(frozen=True)
class Arrays:
    """The encoding of numeric arrays, which standardises each image channel or each feature."""

    shape: tuple[int, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    """`mean` and `deviation` are both empty if the inputs are pixels that stay as uint8."""
    brightest: int | None = None
    """The highest pixel value in the training data, if the inputs were uint8 pixels."""
    first_index: int | None = None
    """The index of the first feature, 0 or 1, if the inputs came from a LIBSVM file."""
    kind: Literal["arrays"] = "arrays"

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.deviation) in (0, math.prod(self._scaled_over)):
            raise ValueError(f"its means and deviations do not fit the shape {self.shape}")

    @property
    def _scaled_over(self) -> tuple[int, ...]:
        return (self.shape[0], 1, 1) if len(self.shape) == 3 else self.shape

    def moments(self) -> NDArray[np.float64]:
        """Returns the mean and the deviation, each in a shape that broadcasts over a batch."""
        return np.reshape([self.mean, self.deviation], (2, *self._scaled_over))

    def encode(self, values: NDArray[Any]) -> Tensor:
        if not self.mean:
            return torch.from_numpy(values.astype(np.uint8, copy=False))
        if self.brightest is not None:
            pixels = torch.from_numpy(values.astype(np.float32, order="C"))
            moments = torch.from_numpy(self.moments()).float()
            return pixels.sub_(moments[0]).div_(moments[1])
        result, (mean, deviation) = np.empty(values.shape, np.float32), self.moments()
        for rows in chunks(values):
            result[rows] = (values[rows] - mean) / deviation
        return torch.from_numpy(result)


@dataclass(frozen=True)
class Characters:
    """The encoding of text windows. Each character becomes its index in the target's classes."""

    shape: tuple[int, ...]
    kind: Literal["characters"] = "characters"


@dataclass(frozen=True)
class Encoder:
    """The encodings of a data set's inputs and of its target."""

    inputs: Columns | Arrays | Characters
    target: Quantity | Categories

    @property
    def outputs(self) -> int:
        """The number of outputs that a model needs for each example."""
        return self.target.width


def check_features(count: int) -> None:
    if count > MAX_FEATURES:
        raise InputError(f"{count:,} values per example are past the limit of {MAX_FEATURES:,}.")


def chunks(array: NDArray[Any]) -> Iterator[slice]:
    """Yields slices of rows that are small enough to convert to float64 one at a time."""
    step = max(1, _CHUNK_VALUES // math.prod(array.shape[1:]))
    return (slice(start, start + step) for start in range(0, len(array), step))
