"""Declares all that a site sends in place of its rows, and computes and adds up its statistics."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fewsync.data.encoder import MAX_CLASSES, MAX_FEATURES, Label, chunks

MIN_ROWS = 5
"""A site withholds any category or statistic that covers fewer of its rows than this."""

Count = Annotated[int, Field(ge=0, le=10**12)]
_Unusable = Literal["dates or times", "neither numbers nor text", "row numbers"]


class Message(BaseModel):
    """A part of a site's summary. The server validates each part that it receives."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Moments(Message):
    """The number of values of each feature, with their mean and their sum of squares about it.

    Plain sums of squares would lose the deviation of values with a large mean to rounding.
    """

    counts: list[Count]
    means: list[Annotated[float, Field(ge=-1e150, le=1e150)]]
    squares: list[Annotated[float, Field(ge=0, le=1e300)]]
    withheld: Count = 0
    """How many of the features have values that these statistics leave out."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.counts) == len(self.means) == len(self.squares):
            raise ValueError("its counts, means and squares differ in length")
        return self


class ColumnSummary(Message):
    """What a site sends about one column."""

    kind: Literal["numbers", "text", "empty", "withheld"] | _Unusable
    empty: Count = 0
    """The number of training rows in which the column is empty, or `min_rows` for a few."""
    moments: Moments | None = None
    """The statistics of numbers, or of text such as "70 kg", which may prove to be numbers."""
    unit: str = ""
    whole: bool = False
    """Whether the numbers are all whole, so that they may be codes."""
    unique: bool = False
    """Whether no value repeats."""
    categories: dict[str, Count] = Field(default_factory=dict)
    """The number of training rows in each category that is not withheld."""
    withheld: bool = False
    """Whether any category is withheld."""

    @model_validator(mode="after")
    def _check_moments(self) -> Self:
        if (self.kind == "numbers" or self.moments) and (
            self.moments is None or len(self.moments.counts) != 1
        ):
            raise ValueError("it needs the statistics of exactly one feature")
        return self


class QuantitySummary(Message):
    kind: Literal["quantities"] = "quantities"
    moments: Moments
    unit: str = ""

    @model_validator(mode="after")
    def _check_moments(self) -> Self:
        if len(self.moments.counts) != 1:
            raise ValueError("it needs the statistics of exactly one feature")
        return self


class ClassSummary(Message):
    kind: Literal["classes"] = "classes"
    classes: list[tuple[Label, Count]] = Field(max_length=MAX_CLASSES)
    withheld: bool = False
    withheld_rows: Count = 0
    """The number of examples in withheld classes, rounded down to a multiple of `min_rows`."""
    declared: bool = False
    """Whether the source lists its classes apart from its rows. They then have no counts."""


class TableSummary(Message):
    kind: Literal["a table"] = "a table"
    columns: list[tuple[str, ColumnSummary]]
    ignored: list[str]
    """The names in the option `ignore` that are columns at this site."""
    unnamed: Count
    decimal_mark: Literal[".", ",", ""]


class ArraySummary(Message):
    kind: Literal["arrays", "arrays of pixels", "image files", "LIBSVM"]
    shape: list[Annotated[int, Field(gt=0, le=MAX_FEATURES)]] = Field(min_length=1, max_length=32)
    moments: Moments
    bright: bool = False
    """Whether enough images reach `HALF_BRIGHT` to show that their levels go up to 255."""
    first_index: Literal[0, 1] = 0

    @model_validator(mode="after")
    def _check_moments(self) -> Self:
        features = self.shape[0] if len(self.shape) == 3 else math.prod(self.shape)
        if len(self.moments.counts) != features or math.prod(self.shape) > MAX_FEATURES:
            raise ValueError("its statistics do not fit its shape")
        return self


class TextSummary(Message):
    kind: Literal["text"] = "text"
    window: Annotated[int, Field(gt=0, le=MAX_FEATURES)]


class Summary(Message):
    min_rows: Annotated[int, Field(gt=0)]
    rows: Count
    target_name: str = ""
    target: Annotated[QuantitySummary | ClassSummary, Field(discriminator="kind")]
    inputs: Annotated[TableSummary | ArraySummary | TextSummary, Field(discriminator="kind")]


class Scales(NamedTuple):
    """Each feature's statistics over all the sites. A constant feature has the deviation 0."""

    counts: NDArray[np.float64]
    means: NDArray[np.float64]
    deviations: NDArray[np.float64]


def moments_of(values: NDArray[Any], min_rows: int) -> Moments:
    """Returns what may be sent about `values`, which have the shape [rows, features, values].

    The last axis holds an image's pixels, and otherwise has length 1. If all but a few rows hold
    one and the same value, those few count as that value too, or the sums would give them away.
    """
    rows, features, size = values.shape
    if rows < min_rows:
        nothing: list[Any] = [0] * features
        return Moments(
            counts=nothing, means=nothing, squares=nothing, withheld=features * (rows > 0)
        )
    # A value that fills all but a few rows fills most of the first rows, and so is their median.
    first = np.sort(values[: 2 * min_rows - 1, :, 0], axis=0)
    usual = first[len(first) // 2, :, None]
    others = sum((values[part] != usual).any(2).sum(0) for part in chunks(values))
    mean = values.mean((0, 2), np.float64)
    squares = sum(((values[part] - mean[:, None]) ** 2).sum((0, 2)) for part in chunks(values))
    is_rare = others < min_rows
    counts = np.where(is_rare & (rows - others < min_rows), 0, rows)
    return Moments(
        counts=(counts * size).tolist(),
        means=np.where(is_rare, np.where(counts, usual[:, 0], 0), mean).tolist(),
        squares=np.where(is_rare, 0.0, squares).tolist(),
        withheld=int(np.count_nonzero(is_rare & (others > 0))),
    )


def common(counts: NDArray[Any], min_rows: int) -> list[int]:
    """Returns the counts of some categories, with 0 for each that is too rare to send.

    Subtracting these from the site's number of rows must not give a withheld count. So the last few
    withheld rows count as the commonest category, and all the counts are then rounded down.
    """
    if not (withheld := counts[counts < min_rows].sum()):
        return list(counts.tolist())
    sent = np.where(counts < min_rows, 0, counts)
    sent[sent.argmax()] += withheld % min_rows
    return list((sent // min_rows * min_rows).tolist())


def pooled(parts: Sequence[Moments]) -> Scales:
    """Returns the means and standard deviations of all the sites' values together."""
    counts, means, squares = (
        np.array([getattr(part, key) for part in parts], np.float64)
        for key in ("counts", "means", "squares")
    )
    total = counts.sum(0)
    # Measuring from one site's mean keeps a constant feature exactly constant.
    origin = np.take_along_axis(means, counts.argmax(0)[None], 0)[0]
    mean = origin + (counts * (means - origin)).sum(0) / total.clip(1)
    spread = squares.sum(0) + (counts * (means - mean) ** 2).sum(0)
    return Scales(total, mean, np.sqrt(spread / total.clip(1)))


def padded(moments: Moments, before: int, after: int) -> Moments:
    """Returns `moments` with further features at each end, which are 0 in every row."""

    def pad(values: list[Any], fill: int) -> list[Any]:
        return [fill] * before + values + [fill] * after

    return Moments(
        counts=pad(moments.counts, max(moments.counts)),
        means=pad(moments.means, 0),
        squares=pad(moments.squares, 0),
        withheld=moments.withheld,
    )
