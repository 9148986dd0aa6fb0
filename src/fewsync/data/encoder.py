"""How examples became tensors. A run stores this, so that new examples are treated alike."""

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
# In deviations from the training mean. Most of a column that is further out is in another unit.
FAR = 10
_CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class Quantity:
    """A table's column of numbers, or the target of a regression."""

    name: str
    mean: float
    deviation: float
    """0 for a column that only tells by being empty or not."""
    marked: bool = False
    """Whether a second feature is 1 where the cell is empty."""
    unit: str = ""
    kind: Literal["number"] = "number"

    @property
    def width(self) -> int:
        return bool(self.deviation) + self.marked

    def scaled(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """NaN, for an empty cell, takes the mean."""
        standard = (values.astype(np.float64) - self.mean) / self.deviation
        return np.where(np.isnan(standard), 0, standard).astype(np.float32)

    def targets(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(self.scaled(values))[:, None]

    def decode(self, outputs: Tensor) -> NDArray[np.float64]:
        return np.asarray(outputs[:, 0], np.float64) * self.deviation + self.mean


@dataclass(frozen=True)
class Categories:
    """Values as they were written: a feature each in a table's column, or the target's classes."""

    name: str
    labels: tuple[Label | None, ...]
    """None stands for an empty cell."""
    aliases: Aliases = ()
    """Other spellings, each with the name that it is read as. One may name itself, to stay apart
    from the labels."""
    kind: Literal["categories"] = "categories"

    @property
    def width(self) -> int:
        return len(self.labels)

    def targets(self, indices: NDArray[Any]) -> Tensor:
        return torch.from_numpy(indices.astype(np.int64))

    def decode(self, outputs: Tensor) -> list[Label | None]:
        return [self.labels[index] for index in outputs.argmax(1).tolist()]


@dataclass(frozen=True)
class Columns:
    """A table's columns, in the order of their features."""

    columns: tuple[Quantity | Categories, ...]
    unnamed: int = 0
    """How many columns the table had, if it had no header."""
    decimal_mark: Literal[".", ",", ""] = ""
    """The one that the training table was written with, if it showed one."""
    kind: Literal["columns"] = "columns"

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)


@dataclass(frozen=True)
class Arrays:
    """Numbers, with a mean and a deviation for each channel of an image, or else for each value."""

    shape: tuple[int, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    """Both are empty for pixels that stay bytes."""
    brightest: int | None = None
    """The highest level in training, if the numbers were pixels of one byte."""
    first_index: int | None = None
    """That of the first feature, if they came from a LIBSVM file."""
    kind: Literal["arrays"] = "arrays"

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.deviation) in (0, math.prod(self._scaled_over)):
            raise ValueError(f"its means and deviations do not fit the shape {self.shape}")

    @property
    def _scaled_over(self) -> tuple[int, ...]:
        return (self.shape[0], 1, 1) if len(self.shape) == 3 else self.shape

    def moments(self) -> NDArray[np.float64]:
        """The mean and the deviation, each in a shape that broadcasts over a batch."""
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
    """Windows of text. Each character becomes its index among the classes."""

    shape: tuple[int, ...]
    kind: Literal["characters"] = "characters"


@dataclass(frozen=True)
class Encoder:
    inputs: Columns | Arrays | Characters
    target: Quantity | Categories

    @property
    def outputs(self) -> int:
        """How many a model needs for each example."""
        return self.target.width


def check_features(count: int) -> None:
    if count > MAX_FEATURES:
        raise InputError(f"{count:,} values an example are past the limit of {MAX_FEATURES:,}.")


def chunks(array: NDArray[Any]) -> Iterator[slice]:
    """Rows few enough to work on in float64."""
    step = max(1, _CHUNK_VALUES // math.prod(array.shape[1:]))
    return (slice(start, start + step) for start in range(0, len(array), step))
