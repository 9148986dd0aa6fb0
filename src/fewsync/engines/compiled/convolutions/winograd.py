"""Computes convolutions with small square filters by Winograd's algorithm (Lavin and Gray, 2016).

An image is cut into overlapping tiles d. With a filter g, each gives one tile y of the result:

    y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A

Summed over channels, the elementwise product ⊙ is one matmul for each position in a transformed
tile. The values at one such position form a *plane*. With 4×4 result tiles and 3×3 filters, there
are 36 planes for 16 outputs, which is a quarter of the 16 × 9 multiplications of a direct
convolution. Both gradients use the same transforms, transposed, and save as much.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from fewsync.engines.compiled.convolutions.direct import Part, Store, all_images
from fewsync.engines.compiled.expressions import View
from fewsync.engines.compiled.statements import (
    Builder,
    Convolution,
    ConvolutionGradient,
    Matmul,
    Matrix,
    Transform,
)
from fewsync.engines.compiled.windows import Window

_POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 1, -1, 2), 6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
"""The interpolation points besides infinity, keyed by the side of a transformed tile.

Larger tiles would round too much. The last set rounds less than the usual 0, ±1 and ±2 (Vincent et
al., 2017).
"""
_SIDES, _MAX_PLANES = (2, 4), 81
_TILE_COST, _FILTER_COST = 12, 8
"""The cost of transforming one value of a tile or a filter, in multiplications of a matmul."""
_BLOCK, _CHUNK_TILES = 64, 96
_WHOLE_FILTER_BYTES = 3 << 20
_SKEW = 16
"""The padding after each plane and each long row, in elements.

Without it, strides that are powers of two would map to the same cache sets.
"""


class _Scheme(NamedTuple):
    """The three constant matrices of the formula above."""

    images: Matrix
    """Bᵀ"""
    filters: Matrix
    """G"""
    results: Matrix
    """A"""


def _toom_cook(side: int, taps: int) -> list[np.ndarray]:
    """Returns Bᵀ, G and A for `side` outputs of a filter in one dimension, with a stride of 1."""
    if taps == 1:
        return [np.eye(side), np.ones((side, 1)), np.eye(side)]
    points = np.array(_POINTS[side + taps - 1], float)
    others = [np.delete(points, n) for n in range(len(points))]
    images = [*(np.append(np.poly(each)[::-1], 0) for each in others), np.poly(points)[::-1]]
    scales = [*(np.prod(point - each) for point, each in zip(points, others, strict=True)), 1]
    filters, results = (
        np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (taps, side)
    )
    return [np.array(images), filters / np.array(scales)[:, None], results]


@cache
def _scheme(side: int, taps: int, stride: int) -> _Scheme | None:
    """Returns the matrices for result tiles of `side` pixels, or None if the sizes do not suit.

    A convolution with stride s is a sum of s convolutions with stride 1, each of which reads every
    s-th pixel and tap. Their matrices are stacked.
    """
    if not stride < taps <= (max(_POINTS) + 1 - side) * stride:
        return None
    matrices: list[list[np.ndarray]] = [[], [], []]
    for phase in range(stride):
        images, filters, results = _toom_cook(side, len(range(phase, taps, stride)))
        matrices[0].append(images @ np.eye((side - 1) * stride + taps)[phase::stride])
        matrices[1].append(filters @ np.eye(taps)[phase::stride])
        matrices[2].append(results)
    scheme = _Scheme(*(tuple(map(tuple, np.vstack(each).tolist())) for each in matrices))
    return scheme if len(scheme.images) ** 2 <= _MAX_PLANES else None


def best_tile(window: Window, images: View, outputs: int) -> int | None:
    """Returns the side of the cheapest result tile, or None if a direct convolution is cheaper."""
    taps, stride = window.size[0], window.stride[0]
    if (window.size[1], window.stride[1], window.dilation) != (taps, stride, (1, 1)):
        return None
    count, inputs = images.shape[0], images.shape[3]
    costs: dict[int | None, int] = {
        None: taps**2 * count * math.prod(window.output_size) * inputs * outputs
    }
    for side in _SIDES:
        if scheme := _scheme(side, taps, stride):
            tiles = count * math.prod(-(-length // side) for length in window.output_size)
            transforms = _TILE_COST * tiles * (inputs + outputs) + _FILTER_COST * inputs * outputs
            costs[side] = len(scheme.images) ** 2 * (tiles * inputs * outputs + transforms)
    return min(costs, key=costs.__getitem__)


def _keeps_filters(planes: int, tiles: int, filters: View) -> bool:
    """Returns whether the planes of `filters` are small, or smaller than those of all the tiles."""
    outputs, inputs = filters.shape[0], filters.shape[3]
    is_small = planes * outputs * inputs * filters.dtype.itemsize <= _WHOLE_FILTER_BYTES
    return is_small or outputs * inputs <= tiles * (outputs + inputs)


class Winograd:
    """Builds the statements of a Winograd convolution.

    The planes of the images and those of the filters do not fit in the cache together. If the
    filters' planes are small, they are made once, and the images are processed a few at a time.
    Otherwise the images' planes are made once, and the filters are processed a block at a time.
    """

    def __init__(
        self, builder: Builder, c: Convolution | ConvolutionGradient, side: int, cores: int
    ) -> None:
        taps, stride = c.window.size[0], c.window.stride[0]
        scheme = _scheme(side, taps, stride)
        assert scheme is not None
        self._builder, self._images, self._filters, self._scheme = (
            builder,
            c.images,
            c.filters,
            scheme,
        )
        self._grid = grid = -(-c.window.output_size[0] // side), -(-c.window.output_size[1] // side)
        reach, step = len(scheme.images[0]), side * stride
        self._windows = {
            "images": Window((reach, reach), (step, step), c.window.padding, (1, 1), grid),
            "filters": Window((taps, taps), (taps, taps), (0, 0), (1, 1), (1, 1)),
            "results": Window((side, side), (side, side), (0, 0), (1, 1), grid),
        }
        self._points, self._cores = len(scheme.images), cores
        self._outputs, self._inputs = c.filters.shape[0], c.filters.shape[3]
        self._by_images = _keeps_filters(
            self._points**2, c.images.shape[0] * math.prod(grid), c.filters
        )

    def forward(
        self, place: Callable[[Part], View], bias: View | None
    ) -> Iterator[tuple[Part, View]]:
        """Builds the forward pass, as `Direct.forward` does."""
        filters = self._filters.permute(3, 1, 2, 0)
        planes = self._planes_of("filters", filters) if self._by_images else None
        for part in self._chunks():
            tiles, result = self._planes_of("images", part(self._images)), place(part)
            self._transform_back("results", result, self._multiplied(tiles, filters, planes))
            if bias is not None:
                self._builder.assign(result, result + bias)
            yield part, result

    def backward(
        self, gradient: View, of_images: View | None, of_filters: View | None, store: Store
    ) -> None:
        """Builds the gradients of the images and of the filters, where their views are given."""
        builder, planes, totals = self._builder, None, []
        if of_images and self._by_images:
            planes = self._planes_of("filters", self._filters)
        if of_filters and self._by_images:
            totals = [builder.assign(self._matrices(self._outputs, self._inputs), 0)]
        for part in self._chunks(*totals):
            gradients = self._planes_of("results", part(gradient))
            if of_images:
                tiles = self._multiplied(gradients, self._filters, planes)
                self._transform_back("images", part(of_images), tiles)
            if of_filters:
                a, tiles = gradients.permute(0, 2, 1), self._planes_of("images", part(self._images))
                if totals:
                    builder.statements.append(Matmul(totals[0], a, tiles, totals[0]))
                else:
                    self._filter_gradient_by_blocks(of_filters, a, tiles, store)
        if of_filters and totals:
            self._store(of_filters, totals[0], store)

    def _chunks(self, *totals: View) -> Iterator[Part]:
        """Yields a selector of a few images, inside a `BlockLoop`, and then one for any left over.

        Statements that the caller adds at a yield run for each group of images, and may add to
        `totals`.
        """
        count, max_images = self._images.shape[0], max(1, _CHUNK_TILES // math.prod(self._grid))
        if not self._by_images or count <= max_images:
            yield all_images
            return
        size = -(-count // (-(-count // (max_images * self._cores)) * self._cores))
        chunks, rest = divmod(count, size)
        with self._builder.block_loop(chunks, *totals):
            yield lambda images: images.narrow(0, 0, count - rest).split(0, chunks, size).each()
        if rest:
            yield lambda images: images.narrow(0, count - rest, rest)

    def _matrices(self, rows: int, columns: int) -> View:
        """Returns a new scratch buffer of shape ``[planes, rows, columns]``."""
        row = columns + _SKEW * (columns >= 128)
        planes, plane = self._points**2, rows * row + _SKEW
        memory = self._builder.empty([planes * plane], self._images.dtype)
        return memory.strided((planes, rows, columns), (plane, row, 1))

    def _as_tiles(self, planes: View, window: Window) -> View:
        tiles = planes.split(0, self._points, self._points).permute(2, 0, 1, 3)
        return tiles.split(0, tiles.shape[0] // math.prod(window.output_size), *window.output_size)

    def _planes_of(self, kind: str, source: View) -> View:
        """Transforms `source` into planes, of shape ``[planes, tiles, channels]``.

        `kind` says whether `source` holds "images", "filters" or "results".
        """
        builder, window = self._builder, self._windows[kind]
        if source.strides[3] != 1:
            source = builder.assign(builder.empty(source.shape, source.dtype), source)
        planes = self._matrices(source.shape[0] * math.prod(window.output_size), source.shape[3])
        matrix = getattr(self._scheme, kind)
        builder.statements.append(Transform(self._as_tiles(planes, window), source, matrix, window))
        return planes

    def _transform_back(self, kind: str, out: View, planes: View) -> None:
        """Transforms `planes` into `out`, by the transpose of the map that `_planes_of` applies."""
        builder, window = self._builder, self._windows[kind]
        whole = out if out.strides[3] == 1 else builder.empty(out.shape, out.dtype)
        if adds := window.size != window.stride:
            builder.assign(whole, 0)
        matrix = tuple(zip(*getattr(self._scheme, kind), strict=True))
        tiles = self._as_tiles(planes, window)
        builder.statements.append(Transform(whole, tiles, matrix, window, adds))
        if whole is not out:
            builder.assign(out, whole)

    def _store(self, filters: View, planes: View, store: Store) -> None:
        gradient = self._builder.empty(filters.shape, filters.dtype)
        self._transform_back("filters", gradient, planes)
        store(filters, gradient)

    def _multiplied(self, tiles: View, filters: View, planes: View | None) -> View:
        """Returns the matmul of `tiles` with the `planes` of `filters`.

        If `planes` is None, the filters are transformed here, a block at a time.
        """
        builder, out = self._builder, self._matrices(tiles.shape[1], filters.shape[3])
        if planes is not None:
            builder.statements.append(Matmul(out, tiles, planes))
            return out
        for block in self._blocks(filters.shape[3]):
            for start, depth in _spans(filters.shape[0]):
                b = self._planes_of("filters", block(filters.narrow(0, start, depth)))
                a, part = tiles.narrow(2, start, depth), block(out)
                builder.statements.append(Matmul(part, a, b, part if start else None))
        return out

    def _filter_gradient_by_blocks(self, filters: View, a: View, tiles: View, store: Store) -> None:
        for block in self._blocks(filters.shape[3]):
            for start, rows in _spans(filters.shape[0]):
                planes = self._matrices(rows, block(tiles).shape[2])
                matmul = Matmul(planes, a.narrow(1, start, rows), block(tiles))
                self._builder.statements.append(matmul)
                self._store(block(filters.narrow(0, start, rows)), planes, store)

    def _blocks(self, columns: int) -> Iterator[Part]:
        """Yields a selector of a block of columns, inside a `BlockLoop`, and then one for the rest.

        The columns are a view's last axis. Statements that the caller adds at a yield run for each
        block.
        """
        blocks, rest = divmod(columns, _BLOCK)

        def block(view: View) -> View:
            last = len(view.shape) - 1
            whole = view.narrow(last, 0, columns - rest).split(last, blocks, _BLOCK)
            return whole.permute(last, *range(last), last + 1).each()

        if blocks:
            with self._builder.block_loop(blocks):
                yield block
        if rest:
            yield lambda view: view.narrow(-1, columns - rest, rest)


def _spans(length: int) -> list[tuple[int, int]]:
    return [(start, min(_BLOCK, length - start)) for start in range(0, length, _BLOCK)]
