"""The geometry of a window that slides over images, as in a convolution or a pool.

Images have the shape ``[images, rows, columns, channels]``. A *patch* is the part of an image that
the window covers at one position, and a *tap* is one position within the window.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

from fewsync.engines.compiled.expressions import View
from fewsync.engines.trace import Unsupported

Pair = tuple[int, int]


def as_images(view: View) -> View:
    """Returns a view in torch's order of axes with its channels last.

    A sequence becomes an image with one row.
    """
    if len(view.shape) not in (3, 4):
        raise Unsupported("volumes")
    return view.unsqueeze(2, 4 - len(view.shape)).permute(0, 2, 3, 1)


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field is a pair, for the rows and for the columns."""

    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    output_size: Pair
    """The number of rows and columns of the result."""

    @classmethod
    def of(cls, result: View, *settings: Sequence[int]) -> Self:
        """Returns the window that produces `result`, from torch's size, stride, padding and
        dilation."""
        size, stride, padding, dilation = ((each[0], each[-1]) for each in settings)
        return cls(size, stride, padding, dilation, (result.shape[1], result.shape[2]))

    @property
    def taps(self) -> list[Pair]:
        return list(product(range(self.size[0]), range(self.size[1])))

    def padded_shape(self, images: View) -> tuple[int, ...]:
        """Returns the shape of `images` with enough padding to hold every patch."""

        def length(n: int) -> int:
            last_start = (self.output_size[n] - 1) * self.stride[n]
            reach = last_start + (self.size[n] - 1) * self.dilation[n]
            return max(reach + 1, images.shape[n + 1] + self.padding[n])

        return images.shape[0], length(0), length(1), images.shape[3]

    def interior(self, padded: View, images: View) -> View:
        """Returns the part of `padded` that corresponds to `images`."""
        rows = padded.narrow(1, self.padding[0], images.shape[1])
        return rows.narrow(2, self.padding[1], images.shape[2])

    def pads(self, images: View) -> bool:
        """Returns whether some patch reaches outside `images`."""
        return self.padded_shape(images) != images.shape

    def patches(self, padded: View) -> View:
        """Returns a view of all patches, which may overlap:
        ``[..., *output_size, *size, channels]``."""
        *outer, row, column, channel = padded.strides
        moves = row * self.stride[0], column * self.stride[1]
        within = row * self.dilation[0], column * self.dilation[1]
        shape = *padded.shape[:-3], *self.output_size, *self.size, padded.shape[-1]
        return padded.strided(shape, (*outer, *moves, *within, channel))

    def tap(self, padded: View, tap: Pair) -> View:
        """Returns a view of the pixel at position `tap` of every patch."""
        return self.patches(padded).select(-3, tap[0]).select(-2, tap[1])
