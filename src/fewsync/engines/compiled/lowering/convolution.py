"""Convolutions as products over patches, channels last and an image at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fewsync.engines.compiled.expressions import Temporary, View, offsets
from fewsync.engines.compiled.kernels.function import TYPES, processor
from fewsync.engines.compiled.kernels.sparse import (
    PoolListKernel,
    SparseKernel,
    empty_lists,
    sweep_vectors,
)
from fewsync.engines.compiled.lowering.pooling import Convolved, Unpooled
from fewsync.engines.compiled.lowering.products import product
from fewsync.engines.compiled.lowering.rules import Lowering, rule
from fewsync.engines.compiled.lowering.windows import Window, as_images
from fewsync.engines.compiled.lowering.winograd import Winograd, best_tile
from fewsync.engines.compiled.statements import Call
from fewsync.engines.trace import NoShortcut

_LARGE_FILTERS = 1 << 20


def _in_parts(view: View, parts: int) -> View:
    """From ``[..., columns]`` to ``[parts, ..., columns of a part]``."""
    last = len(view.shape) - 1
    return view.split(last, parts, view.shape[last] // parts).permute(last, *range(last), last + 1)


def _in_rows(patches: View) -> View:
    *outer, columns, channels = patches.shape
    return patches.strided([*outer, 1, columns * channels], [*patches.strides[:-2], 0, 1])


class _Convolution:
    def __init__(
        self,
        lowering: Lowering,
        x: View,
        weight: View,
        result: View,
        settings: Sequence[Sequence[int]],
        transposed: bool,
        groups: int,
    ) -> None:
        if transposed or not x.size:
            raise NoShortcut("a transposed convolution")
        self.lowering, self.groups, self.dtype = lowering, groups, x.dtype
        self.images, self.filters = as_images(x), as_images(weight)
        if len(x.shape) == 3:
            settings = [(first, each[0]) for first, each in zip((1, 0, 1), settings, strict=True)]
        self.window = Window.of(result, self.filters.shape[1:3], *settings)
        self.count = self.images.shape[0]
        self.has_rows = groups == 1 and self.window.dilation[1] == 1
        """Whether each row of a patch is one run of memory."""
        side = best_tile(self.window, self.images, self.filters.shape[0]) if groups == 1 else None
        self.winograd = None
        if side is not None:
            self.winograd = Winograd(lowering, self.window, self.images, self.filters, side)

    def padded(self) -> View:
        """In a temporary, past whose end the sparse kernel may read."""
        padded = self.window.padded(self.lowering, self.images, 0)
        if isinstance(padded.memory, Temporary):
            return self.lowering.contiguous(padded)
        return self.lowering.assign(self.lowering.empty(padded.shape, self.dtype), padded)

    def by_group(self, view: View) -> View:
        """From ``[..., channels]`` to ``[groups, ..., channels of a group]``."""
        return _in_parts(view, self.groups)

    def panels(self) -> int:
        """Returns into how many panels to cut large filters, so that each is read in one run."""
        columns = self.filters.shape[0]
        width = processor().lanes(self.dtype) * processor().registers // 8  # of a product's tile
        is_large = self.groups == 1 and self.filters.size * self.dtype.itemsize >= _LARGE_FILTERS
        return columns // width if is_large and columns % width == 0 else 1

    def patches(self, image: View) -> View:
        """``[groups, *places, rows, runs, run]``"""
        patches = self.by_group(self.window.patches(image))
        return _in_rows(patches) if self.has_rows else patches

    def filters_by_group(self, filters: View) -> View:
        return filters.split(0, self.groups, filters.shape[0] // self.groups)


@rule("convolution")
def _forward(
    lowering: Lowering,
    out: View,
    x: View,
    weight: View,
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> None:
    result = as_images(out)
    c = _Convolution(lowering, x, weight, result, (stride, padding, dilation), transposed, groups)
    if c.winograd is not None:
        c.winograd.forward(result)
        if bias is not None:
            lowering.assign(result, result + bias)
        return
    padded = c.padded()
    parts = c.panels() * groups
    packed = c.filters.split(0, parts, weight.shape[0] // parts).permute(0, 2, 3, 4, 1)
    packed = lowering.contiguous(packed).reshape(
        parts, weight.size // weight.shape[0], packed.shape[4]
    )
    bias = bias and lowering.contiguous(bias)

    def into(image: View) -> None:
        addend, patches = (
            bias and _in_parts(bias.expand(image.shape), parts),
            c.patches(padded.each()),
        )
        if parts > groups:  # Every panel meets the same patches.
            patches = patches.strided((parts, *patches.shape[1:]), (0, *patches.strides[1:]))
        product(lowering, _in_parts(image, parts), patches, packed, addend)

    whole = result if result.is_contiguous else lowering.empty(result.shape, out.dtype)
    with lowering.repeat(c.count):
        into(whole.each())
    if whole is not result:
        lowering.assign(result, whole)
    sources = [padded, packed, *([bias] if bias else [])]
    lowering.remember(out, Convolved(into, sources), *sources)


@rule("convolution_backward")
def _backward(
    lowering: Lowering,
    out: Sequence[View | None],
    grad: View,
    x: View,
    weight: View,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Any,
    groups: int,
    output_mask: Sequence[bool],
) -> None:
    gradient = as_images(grad)
    c = _Convolution(lowering, x, weight, gradient, (stride, padding, dilation), transposed, groups)
    of_images, of_filters, of_bias = (
        o if on else None for o, on in zip(out, output_mask, strict=True)
    )
    way: _Dense | _Sparse
    unpooled = lowering.recall(grad, Unpooled) if len(x.shape) == 4 and c.has_rows else None
    if unpooled and unpooled.maxima.window.padded_shape(gradient) == gradient.shape:
        way = _Sparse(c, unpooled)
    else:
        way = _Dense(c, lowering.contiguous(gradient))
    if c.winograd is not None and isinstance(way, _Dense):
        c.winograd.backward(way.gradient, *(v and as_images(v) for v in (of_images, of_filters)))
        of_images = of_filters = None
    if of_images and isinstance(way, _Dense) and way.is_reversible:
        way.reverse_into(as_images(of_images))
    elif of_images:
        images, shape = as_images(of_images), c.window.padded_shape(c.images)
        is_fit = images.shape == shape and images.is_contiguous
        is_fit &= isinstance(images.memory, Temporary)
        padded = images if is_fit else lowering.empty(shape, c.dtype)
        way.add_to_images(lowering.assign(padded, 0))
        if not is_fit:
            lowering.assign(images, c.window.interior(padded, images))
    if of_filters:
        filters = way.of_filters()
        if len(x.shape) == 3:
            lowering.copy(of_filters, filters.select(1, 0).permute(0, 2, 1))
        else:
            lowering.copy(of_filters, filters.permute(0, 3, 1, 2))
    if of_bias:
        lowering.assign(of_bias, lowering.sum(way.gradient, [0, 1, 2]).reshape(of_bias.size))


class _Dense:
    def __init__(self, c: _Convolution, gradient: View) -> None:
        self.c, self.gradient, window = c, gradient, c.window
        self._margins = (
            window.size[0] - 1 - window.padding[0],
            window.size[1] - 1 - window.padding[1],
        )
        is_plain = window.stride == window.dilation == (1, 1) and c.groups == 1
        self.is_reversible = is_plain and min(self._margins) >= 0

    def reverse_into(self, images: View) -> None:
        """The images' gradient is then a convolution too, with the filters turned round."""
        c, lowering, (_, rows, columns, channels) = self.c, self.c.lowering, images.shape
        window = replace(c.window, padding=self._margins, places=(rows, columns))
        turned = lowering.empty([*window.size, c.filters.shape[0], channels], c.dtype)
        filters = lowering.contiguous(c.filters)
        for (row, column), opposite in zip(window.taps, reversed(window.taps), strict=True):
            tap = filters.select(1, opposite[0]).select(1, opposite[1])
            lowering.assign(turned.select(0, row).select(0, column), tap)
        patches = _in_rows(window.patches(window.padded(lowering, self.gradient, 0).each()))
        whole = images if images.is_contiguous else lowering.empty(images.shape, c.dtype)
        with lowering.repeat(c.count):
            packed = turned.reshape(1, turned.size // channels, channels)
            product(lowering, whole.each().unsqueeze(0), patches.unsqueeze(0), packed)
        if whole is not images:
            lowering.assign(images, whole)

    def add_to_images(self, padded: View) -> None:
        c, lowering = self.c, self.c.lowering
        patches, gradient = c.patches(padded.each()), c.by_group(self.gradient.each())
        filters = c.filters_by_group(lowering.contiguous(c.filters))
        filters = filters.reshape(*filters.shape[:2], *patches.shape[3:])
        with lowering.repeat(c.count):
            for row, run in np.ndindex(patches.shape[3:5]):
                part = patches.select(3, row).select(3, run)
                product(lowering, part, gradient, filters.select(2, row).select(2, run), part)

    def of_filters(self) -> View:
        c, lowering = self.c, self.c.lowering
        patches = c.patches(c.padded().each()).permute(0, 3, 4, 5, 1, 2)
        _, rows, columns, channels = self.gradient.shape
        gradient = c.by_group(self.gradient.reshape(c.count, rows * columns, channels).each())
        sums = lowering.assign(lowering.empty([*c.filters.shape[1:], channels], c.dtype), 0)
        by_run = c.by_group(sums.reshape(*patches.shape[1:4], channels))
        with lowering.repeat(c.count):
            product(lowering, by_run, patches, gradient, by_run)
        return sums.permute(3, 0, 1, 2)


class _Sparse:
    """Each entry of the gradient that is not zero adds a patch to a filter, and the reverse."""

    def __init__(self, c: _Convolution, unpooled: Unpooled) -> None:
        lowering, self.c, self._pool = c.lowering, c, unpooled.maxima.window
        self.gradient = lowering.contiguous(unpooled.gradient)
        self._winners = lowering.contiguous(unpooled.maxima.winners)
        self._lanes, self._channels = processor().lanes(c.dtype), c.filters.shape[0]
        self._windows = self._pool.places[0] * self._pool.places[1]
        self._run = c.filters.shape[2] * c.filters.shape[3]
        self._width = -(-self._run // self._lanes) * self._lanes

    def _blank_filters(self) -> tuple[View, View]:
        """Zeros, with each row filled up to whole vectors; and the part that is the filters."""
        lowering, shape = self.c.lowering, self.c.filters.shape
        blank = lowering.assign(lowering.empty([*shape[:2], self._width], self.c.dtype), 0)
        return blank, blank.narrow(2, 0, self._run).split(2, *shape[2:])

    def add_to_images(self, padded: View) -> None:
        packed, filters = self._blank_filters()
        self.c.lowering.assign(filters, self.c.filters)
        self._visit(padded, packed, by_channel=False)

    def of_filters(self) -> View:
        packed, filters = self._blank_filters()
        self._visit(self.c.padded(), packed, by_channel=True)
        return filters

    def _visit(self, padded: View, packed: View, by_channel: bool) -> None:
        c, lowering, lanes = self.c, self.c.lowering, self._lanes
        image, element, taps = padded.each(), TYPES[c.dtype], len(self._pool.taps)
        corners = c.window.patches(image).select(2, 0).select(2, 0)
        pooled = self._pool.patches(corners)
        starts = offsets(pooled.shape[:4], pooled.strides[:4])
        filter_starts = offsets(packed.shape[:1], packed.strides[:1])
        row_step = image.strides[0] * c.window.dilation[0]
        within = list(np.ndindex(c.window.size[0], self._width // lanes))
        in_image = [row * row_step + vector * lanes for row, vector in within]
        in_filter = [row * self._width + vector * lanes for row, vector in within]
        sides = [(packed, filter_starts, in_filter), (image, starts, in_image)]
        (out, rows, out_vectors), (b, places, b_vectors) = sides if by_channel else sides[::-1]
        room = self._windows if by_channel else self._channels
        lists, most = (
            empty_lists(rows.size, room, c.dtype),
            sweep_vectors(1 if by_channel else room),
        )
        chunk = -(-len(within) // -(-len(within) // most))
        with lowering.repeat(c.count):
            operands = self.gradient.each(), self._winners.each(), places, *lists
            sizes = self._windows, self._channels
            lowering.statements.append(
                Call(PoolListKernel(element, taps, by_channel), operands, sizes, lists)
            )
            for at in range(0, len(within), chunk):
                ours, theirs = (vectors[at : at + chunk] for vectors in (out_vectors, b_vectors))
                kernel = SparseKernel(element, lanes, _from_first(ours), _from_first(theirs))
                pair = _skipped(out, ours[0]), _skipped(b, theirs[0])
                lowering.statements.append(
                    Call(kernel, (*pair, rows, *lists), (rows.size, room, 1, 1), [out])
                )


def _from_first(vectors: Sequence[int]) -> tuple[int, ...]:
    return tuple(each - vectors[0] for each in vectors)


def _skipped(view: View, count: int) -> View:
    return view.strided(view.shape, view.strides, count)
