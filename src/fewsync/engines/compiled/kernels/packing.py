"""Chooses a matmul's kernel, and copies the operands into the order in which that kernel reads.

Long strides, which are often powers of two, leave most of a cache unused. A large matmul is
therefore computed a block at a time, on a packed copy of that block of `b`. The copy consists of
contiguous *panels*, each of which holds the columns for one tile of registers.
"""

from collections.abc import Iterator
from dataclasses import replace

from fewsync.engines.compiled.expressions import View
from fewsync.engines.compiled.kernels.matmul import dot_call, outer_calls, panel_width
from fewsync.engines.compiled.kernels.sparse import skips_zeros
from fewsync.engines.compiled.statements import Builder, Matmul, Statement

_MANY_ROWS, _MIN_DEPTH, _MAX_DEPTH = 128, 32, 512
_BLOCK_BYTES = 192 << 10
"""The size of a block of `b`, which stays in the L2 cache while every row of `a` uses it."""


def matmul_calls(matmul: Matmul) -> Iterator[Statement]:
    """Yields the kernel calls that compute `matmul`, and the loops that copy its operands."""
    a, b, builder = matmul.a, matmul.b, Builder()
    items, depth, columns = b.shape
    rows, width = matmul.out.size // (items * columns), panel_width(columns, b.dtype)
    is_plain = len(a.shape) == 3
    is_large = items == 1 and rows >= _MANY_ROWS and columns > width and depth >= _MIN_DEPTH
    # Dot products end with a sum across lanes, but a copy of `b` pays only over many rows.
    has_dots = is_plain and a.is_contiguous_along(2) and b.is_contiguous_along(1)
    if has_dots and (columns == 1 or (b.strides[2] != 1 and rows < min(_MANY_ROWS, depth // 3))):
        yield dot_call(matmul)
    elif is_plain and is_large and not skips_zeros(matmul):
        yield from _by_blocks(matmul, width)
    else:
        b = b if b.is_contiguous_along(2) else builder.contiguous(b)
        yield from builder.statements
        yield from outer_calls(replace(matmul, b=b.strided(b.shape, (*b.strides[:2], 1))), width)


def _spans(length: int, max_length: int, unit: int = 1) -> list[tuple[int, int]]:
    """Cuts `length` into nearly equal parts, and returns the start and the length of each.

    Every part but the last is a multiple of `unit`.
    """
    size = -(-length // (-(-length // max_length) * unit)) * unit
    return [(start, min(size, length - start)) for start in range(0, length, size)]


def _by_blocks(matmul: Matmul, width: int) -> Iterator[Statement]:
    builder, (_, rows, depth), dtype = Builder(), matmul.a.shape, matmul.b.dtype
    depths = _spans(depth, _MAX_DEPTH)
    deepest = depths[0][1]
    max_columns = max(1, _BLOCK_BYTES // (deepest * width * dtype.itemsize)) * width
    panels = builder.empty([max_columns // width, deepest, width], dtype)
    a_copy = builder.empty([1, rows, deepest], dtype)
    for top, length in depths:
        a = matmul.a.narrow(2, top, length)
        if a.strides[2] != 1:
            a = builder.assign(a_copy.narrow(2, 0, length), a)
        for left, columns in _spans(matmul.b.shape[2], max_columns, width):
            b = matmul.b.select(0, 0).narrow(0, top, length).narrow(1, left, columns)
            packed = _packed(builder, panels.narrow(1, 0, length), b)
            out, addend = (v and v.narrow(2, left, columns) for v in (matmul.out, matmul.addend))
            assert out is not None
            part = replace(matmul, out=out, a=a, b=packed, addend=addend)
            part = replace(part, addend=out, keep=None) if top else part
            builder.statements += outer_calls(part, width)
    yield from builder.statements


def _packed(builder: Builder, panels: View, b: View) -> View:
    """Copies `b` into `panels`, and returns a view of the copy in the shape of a matmul's `b`.

    The view's strides give the right address only for the first column of each panel. The kernel
    reads the panel's other columns contiguously from there.
    """
    (depth, columns), width = b.shape, panels.shape[2]
    whole, rest = divmod(columns, width)
    by_panel = b.narrow(1, 0, whole * width).split(1, whole, width).permute(1, 0, 2)
    builder.assign(panels.narrow(0, 0, whole), by_panel)
    if rest:
        builder.assign(panels.select(0, whole).narrow(1, 0, rest), b.narrow(1, whole * width, rest))
    return panels.strided((1, depth, columns), (0, width, panels.strides[0] // width))
