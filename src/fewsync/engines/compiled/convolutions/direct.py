"""Computes convolutions as matmuls over patches of the images, with the channels last."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from fewsync.engines.compiled.expressions import View
from fewsync.engines.compiled.processor import processor
from fewsync.engines.compiled.statements import Builder, Convolution, ConvolutionGradient, Matmul

Part: TypeAlias = Callable[[View], View]
"""A function that takes a view of a whole batch, and selects the images now being worked on."""
Store: TypeAlias = Callable[[View, View], None]
"""``store(destination, values)`` receives the gradient of some of the filters."""

_LARGE_FILTERS = 1 << 20


def all_images(images: View) -> View:
    return images


def one_image(images: View) -> View:
    """Returns the current image, as a batch of one, inside a `BlockLoop` over a batch."""
    return images.each().unsqueeze(0)


def _in_parts(view: View, parts: int) -> View:
    """Splits the last axis: ``[..., columns]`` becomes ``[parts, ..., columns / parts]``."""
    last = len(view.shape) - 1
    return view.split(last, parts, view.shape[last] // parts).permute(last, *range(last), last + 1)


def _in_rows(patches: View) -> View:
    """Merges each patch's columns and channels into one axis. They must be contiguous."""
    *outer, columns, channels = patches.shape
    return patches.strided([*outer, 1, columns * channels], [*patches.strides[:-2], 0, 1])


class Direct:
    """Builds the statements for any convolution, one image at a time."""

    def __init__(self, builder: Builder, c: Convolution | ConvolutionGradient) -> None:
        self._builder, self._images, self._filters = builder, c.images, c.filters
        self._window, self._groups, self._count = c.window, c.groups, c.images.shape[0]

    def forward(
        self, place: Callable[[Part], View], bias: View | None
    ) -> Iterator[tuple[Part, View]]:
        """Builds the forward pass, and yields each group of images with the view of its results.

        `place` chooses that view. Statements that the caller adds at a yield run for each group.
        """
        builder, filters, parts = self._builder, self._filters, self._panels() * self._groups
        packed = filters.split(0, parts, filters.shape[0] // parts).permute(0, 2, 3, 4, 1)
        depth = filters.size // filters.shape[0]
        packed = builder.contiguous(packed).reshape(parts, depth, packed.shape[4])
        with builder.block_loop(self._count):
            result, patches = place(one_image), self._patches(self._padded_image())
            if parts > self._groups:  # Every panel of filters is multiplied by the same patches.
                patches = patches.strided((parts, *patches.shape[1:]), (0, *patches.strides[1:]))
            image = result.select(0, 0)
            addend = bias and _in_parts(bias.expand(image.shape), parts)
            builder.statements.append(Matmul(_in_parts(image, parts), patches, packed, addend))
            yield one_image, result

    def backward(
        self, gradient: View, of_images: View | None, of_filters: View | None, store: Store
    ) -> None:
        """Builds the gradients of the images and of the filters, where their views are given."""
        window = self._window
        margins = window.size[0] - 1 - window.padding[0], window.size[1] - 1 - window.padding[1]
        is_plain = window.stride == window.dilation == (1, 1) and self._groups == 1
        if of_images and is_plain and min(margins) >= 0:
            self._reverse(gradient, of_images, margins)
        elif of_images:
            self._scatter(gradient, of_images)
        if of_filters:
            store(of_filters, self._filter_gradient(gradient))

    def _padded_image(self) -> View:
        padded = self._builder.padded(self._window, one_image(self._images), 0)
        return self._builder.contiguous(padded).select(0, 0)

    def _panels(self) -> int:
        """Returns how many panels to cut large filters into, so that each is read contiguously."""
        filters, cpu = self._filters, processor()
        width = cpu.lanes(filters.dtype) * cpu.registers // 8  # the width of a matmul's tile
        is_large = self._groups == 1 and filters.size * filters.dtype.itemsize >= _LARGE_FILTERS
        return filters.shape[0] // width if is_large and filters.shape[0] % width == 0 else 1

    def _patches(self, image: View) -> View:
        """Returns the patches as ``[groups, *output_size, rows, runs, run]``.

        A run is a contiguous range of elements within one row of a patch.
        """
        patches = _in_parts(self._window.patches(image), self._groups)
        return _in_rows(patches) if self._groups == self._window.dilation[1] == 1 else patches

    def _reverse(self, gradient: View, images: View, margins: tuple[int, int]) -> None:
        """Computes the images' gradient as a convolution with the flipped filters.

        This is only valid for a stride of 1.
        """
        builder, (_, rows, columns, channels) = self._builder, images.shape
        window = replace(self._window, padding=margins, output_size=(rows, columns))
        flipped = builder.empty([*window.size, self._filters.shape[0], channels], images.dtype)
        filters = builder.contiguous(self._filters)
        for (row, column), opposite in zip(window.taps, reversed(window.taps), strict=True):
            tap = filters.select(1, opposite[0]).select(1, opposite[1])
            builder.assign(flipped.select(0, row).select(0, column), tap)
        packed = flipped.reshape(1, flipped.size // channels, channels)
        with builder.block_loop(self._count):
            patches = _in_rows(window.patches(builder.padded(window, one_image(gradient), 0)))
            image = one_image(images)
            result = image if image.is_contiguous else builder.empty(image.shape, image.dtype)
            builder.statements.append(Matmul(result, patches, packed))
            if result is not image:
                builder.assign(image, result)

    def _scatter(self, gradient: View, images: View) -> None:
        """Computes the images' gradient by adding each output pixel's share to its patch."""
        builder, window, image = self._builder, self._window, one_image(images)
        padded = builder.empty(window.padded_shape(image), image.dtype)
        patches, a = self._patches(padded.select(0, 0)), _in_parts(gradient.each(), self._groups)
        filters = builder.contiguous(self._filters)
        filters = filters.reshape(self._groups, a.shape[-1], *patches.shape[3:])
        with builder.block_loop(self._count):
            builder.assign(padded, 0)
            for row, run in np.ndindex(patches.shape[3:5]):
                part = patches.select(3, row).select(3, run)
                b = filters.select(2, row).select(2, run)
                builder.statements.append(Matmul(part, a, b, part))
            builder.assign(image, window.interior(padded, image))

    def _filter_gradient(self, gradient: View) -> View:
        builder, (_, rows, columns, channels) = self._builder, gradient.shape
        b = _in_parts(gradient.reshape(self._count, rows * columns, channels).each(), self._groups)
        sums = builder.assign(builder.empty([*self._filters.shape[1:], channels], b.dtype), 0)
        with builder.block_loop(self._count, sums):
            patches = self._patches(self._padded_image()).permute(0, 3, 4, 5, 1, 2)
            by_run = _in_parts(sums.reshape(*patches.shape[1:4], channels), self._groups)
            builder.statements.append(Matmul(by_run, patches, b, by_run))
        return sums.permute(3, 0, 1, 2)


class Pointwise:
    """Builds a convolution with 1×1 filters and no padding, as one matmul for a whole batch."""

    def __init__(self, builder: Builder, c: Convolution | ConvolutionGradient) -> None:
        self._builder, self._images, self._window = builder, c.images, c.window
        self._filters = _as_matrix(builder.contiguous(c.filters))

    def forward(
        self, place: Callable[[Part], View], bias: View | None
    ) -> Iterator[tuple[Part, View]]:
        out = _as_matrix(result := place(all_images))
        matmul = Matmul(out, self._pixels(), self._filters.permute(0, 2, 1))
        self._builder.statements.append(replace(matmul, addend=bias and bias.expand(out.shape)))
        yield all_images, result

    def backward(
        self, gradient: View, of_images: View | None, of_filters: View | None, store: Store
    ) -> None:
        builder, a = self._builder, _as_matrix(gradient)
        if of_images:
            read = self._window.tap(of_images, (0, 0))
            changes = read if read.is_contiguous else builder.empty(read.shape, read.dtype)
            if read.size < of_images.size:
                builder.assign(of_images, 0)
            builder.statements.append(Matmul(_as_matrix(changes), a, self._filters))
            if changes is not read:
                builder.assign(read, changes)
        if of_filters:
            sums = builder.empty(of_filters.shape, of_filters.dtype)
            builder.statements.append(Matmul(_as_matrix(sums), a.permute(0, 2, 1), self._pixels()))
            store(of_filters, sums)

    def _pixels(self) -> View:
        return _as_matrix(self._builder.contiguous(self._window.tap(self._images, (0, 0))))


def _as_matrix(images: View) -> View:
    return images.reshape(1, images.size // images.shape[3], images.shape[3])
