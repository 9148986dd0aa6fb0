"""Convolutions with 3×3 filters and stride 1, by Winograd's algorithm (Lavin and Gray, 2016).

An image is cut into overlapping tiles d, each of which gives one tile y of the result:

    y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A        for a filter g

Summed over channels, the ⊙ is one matrix product for each position in a tile. F(4×4, 3×3) has 36
such *planes* for 16 outputs, and so needs a quarter of the multiplications of a direct convolution.
Both gradients come from the same transforms, transposed, and save as much.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fewsync.engines.compiled.expressions import View
from fewsync.engines.compiled.lowering.rules import Lowering
from fewsync.engines.compiled.lowering.windows import Window
from fewsync.engines.compiled.statements import Matrix, Product, Transform


class _Scheme(NamedTuple):
    images: Matrix
    """Bᵀ"""
    filters: Matrix
    """G"""
    results: Matrix
    """Aᵀ"""


_SCHEMES = {
    2: _Scheme(
        ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
        ((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    4: _Scheme(
        (
            *((4, 0, -5, 0, 1, 0), (0, -4, -4, 1, 1, 0), (0, 4, -4, -1, 1, 0)),
            *((0, -2, -1, 2, 1, 0), (0, 2, -1, -2, 1, 0), (0, 4, 0, -5, 0, 1)),
        ),
        (
            *((1 / 4, 0, 0), (-1 / 6, -1 / 6, -1 / 6), (-1 / 6, 1 / 6, -1 / 6)),
            *((1 / 24, 1 / 12, 1 / 6), (1 / 24, -1 / 12, 1 / 6), (0, 0, 1)),
        ),
        ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
    ),
}
"""By the side of a tile of the result."""

_TILE_COST, _FILTER_COST = 12, 8
"""What transforming one value of a plane costs, counted in multiplications of a matrix product."""
_BLOCK, _CHUNK_TILES = 64, 48
_WHOLE_FILTER_BYTES = 3 << 20
_SKEW = 16
"""Elements after each row and plane, or strides that are powers of two would share cache sets."""


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(1, most) + 1) if number % n == 0)


def best_tile(window: Window, images: View, outputs: int) -> int | None:
    """Returns the side of the cheapest tile, or None if a direct convolution is cheaper."""
    if window.size != (3, 3) or window.stride != (1, 1) or window.dilation != (1, 1):
        return None
    count, inputs = images.shape[0], images.shape[3]

    def cost(side: int) -> int:
        tiles = count * math.prod(-(-length // side) for length in window.places)
        transforms = _TILE_COST * tiles * (inputs + outputs) + _FILTER_COST * inputs * outputs
        return (side + 2) ** 2 * (tiles * inputs * outputs + transforms)

    side = min(_SCHEMES, key=cost)
    return side if cost(side) < 9 * count * math.prod(window.places) * inputs * outputs else None


class Winograd:
    """One convolution of `images`, by `filters` that are ``[outputs, rows, columns, inputs]``.

    The planes of tiles and of filters are too large for the cache together. If the filters' are
    small, they are made once, and a few images pass at a time. Otherwise all the images' are made
    once, and a block of the filters passes at a time.
    """

    def __init__(
        self, lowering: Lowering, window: Window, images: View, filters: View, side: int
    ) -> None:
        self._lowering, self._images, self._filters = lowering, images, filters
        self._side, self._scheme = side, _SCHEMES[side]
        self._grid = -(-window.places[0] // side), -(-window.places[1] // side)
        self._window = Window((side + 2,) * 2, (side,) * 2, window.padding, (1, 1), self._grid)
        self._results = Window((side,) * 2, (side,) * 2, (0, 0), (1, 1), self._grid)
        self._outputs, self._inputs = filters.shape[0], filters.shape[3]
        count, plane_bytes = images.shape[0], self._outputs * self._inputs * images.dtype.itemsize
        self._by_images = (side + 2) ** 2 * plane_bytes <= _WHOLE_FILTER_BYTES
        most = _CHUNK_TILES // math.prod(self._grid) if self._by_images else count
        self._chunk = _largest_divisor(count, most * 2 if most < count else count)

    def forward(self, result: View) -> None:
        lowering, shape = self._lowering, self._results.padded_shape(result)
        is_whole = result.shape == shape and result.strides[3] == 1
        whole = result if is_whole else lowering.empty(shape, result.dtype)
        padded = self._padded(self._window, self._images)
        tiles, sums = self._planes(self._inputs), self._planes(self._outputs)
        filters = self._filters.permute(3, 1, 2, 0)
        planes = self._of_filters(filters) if self._by_images else None
        for _ in self._chunks():
            self._transform(self._spread(tiles), self._tiles(self._window, padded), "images")
            self._multiply(sums, tiles, filters, planes)
            self._transform(self._tiles(self._results, whole), self._spread(sums), "results")
        if not is_whole:
            lowering.assign(result, self._results.interior(whole, result))

    def backward(self, gradient: View, of_images: View | None, of_filters: View | None) -> None:
        lowering, dtype = self._lowering, gradient.dtype
        gradient = self._padded(self._results, gradient)
        tiles, gradients = self._planes(self._inputs), self._planes(self._outputs)
        planes = totals = None
        if of_images is not None:
            changes = lowering.assign(
                lowering.empty(self._window.padded_shape(of_images), dtype), 0
            )
            planes = self._of_filters(self._filters) if self._by_images else None
        if of_filters is not None:
            padded = self._padded(self._window, self._images)
            if self._by_images:
                totals = lowering.assign(self._matrices(self._outputs, self._inputs), 0)
        for _ in self._chunks():
            source = self._tiles(self._results, gradient)
            self._transform(self._spread(gradients), source, "results", transposed=True)
            if of_filters is not None:
                self._transform(self._spread(tiles), self._tiles(self._window, padded), "images")
                if totals is None:
                    self._filter_gradient_by_blocks(of_filters, gradients, tiles)
                else:
                    self._product(totals, gradients.permute(0, 2, 1), tiles, totals)
            if of_images is not None:
                self._multiply(tiles, gradients, self._filters, planes)
                target = self._tiles(self._window, changes)
                self._transform(target, self._spread(tiles), "images", transposed=True, adds=True)
        if of_filters is not None and totals is not None:
            self._to_filters(of_filters, totals)
        if of_images is not None:
            lowering.assign(of_images, self._window.interior(changes, of_images))

    def _chunks(self) -> Iterator[None]:
        """The caller's statements are repeated for each chunk of images."""
        if self._by_images:
            with self._lowering.repeat(self._images.shape[0] // self._chunk):
                yield
        else:
            yield

    def _padded(self, window: Window, images: View) -> View:
        padded = window.padded(self._lowering, images, 0)
        return padded if padded.strides[3] == 1 else self._lowering.contiguous(padded)

    def _tiles(self, window: Window, images: View) -> View:
        """Returns ``[images of a chunk, *grid, *tile, channels]``."""
        if self._by_images:
            images = images.split(0, images.shape[0] // self._chunk, self._chunk).each()
        return window.patches(images)

    def _matrices(self, rows: int, columns: int) -> View:
        """Returns a new buffer ``[planes, rows, columns]``."""
        row = columns + _SKEW * (columns >= 128)
        planes, plane = (self._side + 2) ** 2, rows * row + _SKEW
        memory = self._lowering.empty([planes * plane], self._images.dtype)
        return memory.strided((planes, rows, columns), (plane, row, 1))

    def _planes(self, channels: int) -> View:
        return self._matrices(self._chunk * math.prod(self._grid), channels)

    def _spread(self, planes: View) -> View:
        """Returns the planes of a chunk in the shape of its tiles."""
        return self._as_tiles(planes).split(0, self._chunk, *self._grid)

    def _as_tiles(self, planes: View) -> View:
        return planes.split(0, self._side + 2, self._side + 2).permute(2, 0, 1, 3)

    def _transform(
        self, out: View, source: View, part: str, transposed: bool = False, adds: bool = False
    ) -> None:
        matrix = getattr(self._scheme, part)
        self._lowering.wrote(out)
        statement = Transform(out, source, _transposed(matrix) if transposed else matrix, adds)
        self._lowering.statements.append(statement)

    def _product(self, out: View, a: View, b: View, addend: View | None = None) -> None:
        self._lowering.statements.append(Product(out, a, b, addend))

    def _of_filters(self, filters: View) -> View:
        """From ``[depth, 3, 3, columns]``, returns the planes ``[planes, depth, columns]``."""
        lowering, planes = self._lowering, self._matrices(filters.shape[0], filters.shape[3])
        packed = lowering.assign(lowering.empty(filters.shape, filters.dtype), filters)
        self._transform(self._as_tiles(planes), packed, "filters")
        return planes

    def _to_filters(self, filters: View, planes: View) -> None:
        packed = self._lowering.empty(filters.shape, filters.dtype)
        self._transform(packed, self._as_tiles(planes), "filters", transposed=True)
        self._lowering.assign(filters, packed)

    def _multiply(self, out: View, tiles: View, filters: View, planes: View | None) -> None:
        """Multiplies `tiles` by the `planes` of `filters`, or makes those in blocks if None."""
        if planes is not None:
            self._product(out, tiles, planes)
            return
        for start, depth, width in self._blocks(filters):
            with self._lowering.repeat(filters.shape[3] // width):
                block = self._of_filters(_each_block(filters.narrow(0, start, depth), 3, width))
                part = _each_block(out, 2, width)
                self._product(part, tiles.narrow(2, start, depth), block, part if start else None)

    def _filter_gradient_by_blocks(self, filters: View, gradients: View, tiles: View) -> None:
        for start, rows, width in self._blocks(filters):
            with self._lowering.repeat(filters.shape[3] // width):
                block, a = self._matrices(rows, width), gradients.narrow(2, start, rows)
                self._product(block, a.permute(0, 2, 1), _each_block(tiles, 2, width))
                self._to_filters(_each_block(filters.narrow(0, start, rows), 3, width), block)

    def _blocks(self, filters: View) -> Iterator[tuple[int, int, int]]:
        """Yields each block's start and length on the first axis, and its width on the last."""
        width = _largest_divisor(filters.shape[3], _BLOCK)
        width = width if width > _BLOCK // 4 else filters.shape[3]
        for start in range(0, filters.shape[0], _BLOCK):
            yield start, min(_BLOCK, filters.shape[0] - start), width


def _each_block(view: View, axis: int, width: int) -> View:
    """Within a `Repeat` over blocks of `axis`: this turn's block."""
    split = view.split(axis, view.shape[axis] // width, width)
    return split.permute(axis, *(a for a in range(len(split.shape)) if a != axis)).each()
