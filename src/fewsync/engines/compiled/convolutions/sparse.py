"""Computes the gradients of a convolution whose result was max-pooled.

The gradient of that result is zero except at the maxima. Each nonzero entry adds a multiple of one
patch to a filter's gradient, and a multiple of one filter to a patch's gradient.
"""

from collections.abc import Sequence

import numpy as np

from fewsync.engines.compiled.convolutions.direct import Store, one_image
from fewsync.engines.compiled.expressions import View, offsets
from fewsync.engines.compiled.kernels.function import TYPES
from fewsync.engines.compiled.kernels.sparse import (
    PoolListKernel,
    SparseKernel,
    empty_lists,
    sweep_vectors,
)
from fewsync.engines.compiled.processor import processor
from fewsync.engines.compiled.statements import Builder, Call, ConvolutionGradient


class Sparse:
    """Builds the backward pass of a pooled convolution, visiting only the nonzero entries."""

    def __init__(self, builder: Builder, c: ConvolutionGradient) -> None:
        assert c.pool is not None
        assert c.winners is not None
        self._builder, self._images, self._filters = builder, c.images, c.filters
        self._window, self._pool, self._winners = c.window, c.pool, builder.contiguous(c.winners)
        self._lanes = processor().lanes(c.images.dtype)
        self._run = c.filters.shape[2] * c.filters.shape[3]
        self._width = -(-self._run // self._lanes) * self._lanes

    def backward(
        self, gradient: View, of_images: View | None, of_filters: View | None, store: Store
    ) -> None:
        builder, window, count = self._builder, self._window, gradient.shape[0]
        image = one_image(self._images)
        shape = window.padded_shape(image)
        # An image gets a buffer of its own, since the kernel's last vector runs past its end.
        if of_images:
            packed, filters = self._blank_filters()
            builder.assign(filters, self._filters)
            with builder.block_loop(count):
                padded = builder.assign(builder.empty(shape, image.dtype), 0)
                self._visit(gradient, padded.select(0, 0), packed, by_channel=False)
                builder.assign(one_image(of_images), window.interior(padded, image))
        if of_filters:
            packed, filters = self._blank_filters()
            with builder.block_loop(count, packed):
                padded = builder.empty(shape, image.dtype)
                if window.pads(image):
                    builder.assign(padded, 0)
                builder.assign(window.interior(padded, image), image)
                self._visit(gradient, padded.select(0, 0), packed, by_channel=True)
            store(of_filters, filters)

    def _blank_filters(self) -> tuple[View, View]:
        """Returns a buffer of zeros for the filters, and the view of the filters within it.

        Each row of the buffer is padded to a whole number of vectors.
        """
        builder, shape = self._builder, self._filters.shape
        blank = builder.assign(builder.empty([*shape[:2], self._width], self._filters.dtype), 0)
        return blank, blank.narrow(2, 0, self._run).split(2, *shape[2:])

    def _visit(self, gradient: View, image: View, packed: View, by_channel: bool) -> None:
        """Builds the calls that list one image's nonzero entries, and then visit them.

        If `by_channel` is true, they add patches of `image` to the filters in `packed`. Otherwise
        they add filters to patches.
        """
        window, lanes, element = self._window, self._lanes, TYPES[image.dtype]
        windows, channels = self._pool.output_size[0] * self._pool.output_size[1], packed.shape[0]
        pooled = self._pool.patches(window.patches(image).select(2, 0).select(2, 0))
        starts = offsets(pooled.shape[:4], pooled.strides[:4])
        filter_starts = offsets(packed.shape[:1], packed.strides[:1])
        row_step = image.strides[0] * window.dilation[0]
        within = list(np.ndindex(window.size[0], self._width // lanes))
        in_image = [row * row_step + vector * lanes for row, vector in within]
        in_filter = [row * self._width + vector * lanes for row, vector in within]
        sides = [(packed, filter_starts, in_filter), (image, starts, in_image)]
        (out, rows, out_vectors), (b, places, b_vectors) = sides if by_channel else sides[::-1]
        room = windows if by_channel else channels
        lists = empty_lists(rows.size, room, image.dtype)
        sweeps = -(-len(within) // sweep_vectors(1 if by_channel else room))
        chunk, statements = -(-len(within) // sweeps), self._builder.statements
        operands = gradient.each(), self._winners.each(), places, *lists
        lister = PoolListKernel(element, len(self._pool.taps), by_channel)
        statements.append(Call(lister, operands, (windows, channels), lists))
        for at in range(0, len(within), chunk):
            ours, theirs = (vectors[at : at + chunk] for vectors in (out_vectors, b_vectors))
            kernel = SparseKernel(element, lanes, _from_first(ours), _from_first(theirs))
            pair = _skipped(out, ours[0]), _skipped(b, theirs[0])
            statements.append(Call(kernel, (*pair, rows, *lists), (rows.size, room, 1, 1), [out]))


def _from_first(vectors: Sequence[int]) -> tuple[int, ...]:
    return tuple(each - vectors[0] for each in vectors)


def _skipped(view: View, count: int) -> View:
    return view.strided(view.shape, view.strides, count)
