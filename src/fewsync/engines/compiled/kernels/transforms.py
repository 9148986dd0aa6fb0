"""The kernel of a `Transform`, which handles one tile and one vector of channels at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from fewsync.engines.compiled.expressions import Constants, dense
from fewsync.engines.compiled.kernels.function import TYPES, Function, Register
from fewsync.engines.compiled.processor import processor
from fewsync.engines.compiled.statements import Builder, Call, Matrix, Transform


def transform_call(transform: Transform) -> Call:
    """Returns the call that computes `transform`."""
    window, reads_images = transform.window, len(transform.source.shape) == 4
    images, tiles = (transform.source, transform.out)[:: 1 if reads_images else -1]
    lanes, channels = processor().lanes(images.dtype), images.shape[3]
    kernel = _TransformKernel(
        TYPES[images.dtype],
        lanes,
        transform.matrix,
        reads_images,
        transform.adds,
        has_edges=window.pads(images),
        is_masked=bool(channels % lanes),
    )
    # A pixel outside the images is read from zeros, or written to a buffer that nothing reads.
    zeros = dense(Constants(np.zeros(channels)), [channels], torch.float64)
    outside = zeros if reads_images else Builder().empty([channels], images.dtype)
    sizes = *images.shape, *window.output_size, *window.stride, *window.padding
    return Call(kernel, (images, tiles, outside), (*sizes, *images.strides[:3], *tiles.strides[:5]))


@dataclass(frozen=True)
class _TransformKernel:
    element: str
    lanes: int
    matrix: Matrix
    reads_images: bool
    adds: bool
    has_edges: bool
    is_masked: bool

    def code(self) -> str:
        f, element = Function(), self.element
        images, tiles, outside = f.address(), f.address(), f.address()
        (count, *size, channels), grid, stride, padding, image_steps, tile_steps = (
            [f.argument() for _ in range(length)] for length in (4, 2, 2, 2, 3, 5)
        )
        sides = len(self.matrix[0]), len(self.matrix)
        reach, points = sides if self.reads_images else sides[::-1]

        def at(start: Register, steps: Sequence[Register], *indices: Register | int) -> Register:
            for step, index in zip(steps, indices, strict=True):
                start = f.offset(start, element, f.mul(step, index))
            return start

        with f.loop(0, count) as image, f.loop(0, grid[0]) as down, f.loop(0, grid[1]) as across:
            top, left = (
                f.binary("sub", f.mul(each.index, stride[n]), padding[n])
                for n, each in enumerate((down, across))
            )
            pixels = {}
            for i, j in product(range(reach), repeat=2):
                row, column = f.add(top, i), f.add(left, j)
                pixels[i, j] = at(images, image_steps, image.index, row, column)
                if self.has_edges:
                    within = f.compare("ult", row, size[0]), f.compare("ult", column, size[1])
                    pixels[i, j] = f.select(f.binary("and", *within), pixels[i, j], outside)
            tile = at(tiles, tile_steps[:3], image.index, down.index, across.index)
            planes = {ij: at(tile, tile_steps[3:], *ij) for ij in product(range(points), repeat=2)}
            with f.loop(0, channels, self.lanes) as channel:
                rest = f.binary("sub", channels, channel.index)
                sources, targets = (pixels, planes) if self.reads_images else (planes, pixels)
                self._tile(
                    f,
                    lambda i, j: f.offset(sources[i, j], element, channel.index),
                    lambda i, j: f.offset(targets[i, j], element, channel.index),
                    f.mask(rest, self.lanes) if self.is_masked else None,
                )
        return f.code()

    def _tile(
        self,
        f: Function,
        source: Callable[[int, int], Register],
        target: Callable[[int, int], Register],
        mask: Register | None,
    ) -> None:
        def load(place: Register) -> Register:
            return f.load(place, self.element, self.lanes, mask)

        side = range(len(self.matrix[0]))
        columns = [_times(f, self.matrix, [load(source(i, j)) for i in side]) for j in side]
        for i, row in enumerate(zip(*columns, strict=True)):
            for j, value in enumerate(_times(f, self.matrix, row)):
                f.store(
                    target(i, j), f.add(value, load(target(i, j))) if self.adds else value, mask
                )


def _times(f: Function, matrix: Matrix, vector: Sequence[Register]) -> list[Register]:
    """Emits the product of a constant matrix and a vector.

    A zero in the matrix costs nothing, and a one costs no multiplication.
    """
    results = []
    for row in matrix:
        terms = sorted(
            ((c, x) for c, x in zip(row, vector, strict=True) if c), key=lambda t: t[0] != 1
        )
        total = None
        for factor, x in terms:
            term = x if factor == 1 else f.mul(x, factor)
            total = term if total is None else f.add(total, term)
        assert total is not None
        results.append(total)
    return results
