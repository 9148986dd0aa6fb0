"""The matmul kernels, which compute one tile of the result at a time in registers.

They read the operands in place. If the rows of `b` are contiguous, a tile is a sum of outer
products. If its columns are contiguous, as for a linear layer's weight in the forward pass, each
element of a tile is a dot product.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fewsync.engines.compiled.expressions import View, offsets
from fewsync.engines.compiled.kernels.function import TYPES, Function, Register, integer
from fewsync.engines.compiled.kernels.sparse import skips_zeros, sparse_calls
from fewsync.engines.compiled.processor import processor
from fewsync.engines.compiled.statements import Call, Matmul

_DOT_COLUMNS = 4
_MAX_PREFETCHES = 16
_BLOCK_BYTES = 32 << 10
"""The size of a block of `b`, which stays in the L1 cache while every row of `a` uses it."""


def dot_call(matmul: Matmul) -> Call:
    """Returns a call that computes `matmul` by dot products.

    The rows of `a` and the columns of `b` must be contiguous.
    """
    return _call(matmul, 0, matmul.b.shape[2], 6 if processor().registers == 32 else 3, 0)


def panel_width(columns: int, dtype: torch.dtype) -> int:
    """Returns how many of a matmul's columns one tile covers."""
    cpu = processor()
    widths = [n * cpu.lanes(dtype) for n in ((4, 3) if cpu.registers == 32 else (2,))]
    return next((width for width in widths if columns % width == 0), widths[0])


def outer_calls(matmul: Matmul, width: int) -> Iterator[Call]:
    """Yields calls that compute `matmul` by outer products.

    The rows of `b` must be contiguous within each panel of `width` columns.
    """
    b, cpu = matmul.b, processor()
    lanes, columns = cpu.lanes(b.dtype), b.shape[2]
    if skips_zeros(matmul):
        start = columns - columns % lanes
        yield from sparse_calls(matmul, start // lanes)
    elif start := columns - columns % width:
        yield _call(matmul, 0, start, 8 if width == 3 * lanes else 6, width // lanes)
    if rest := -(-(columns - start) // lanes):
        yield _call(matmul, start, columns - start, 8 if rest < cpu.registers // 8 else 6, rest)


def _call(matmul: Matmul, start: int, columns: int, max_rows: int, vectors: int) -> Call:
    """Returns the call that computes `columns` columns of the result, from column `start`.

    A tile has up to `max_rows` rows of `vectors` vectors. If `vectors` is 0, it uses dot products.
    """
    a, b, out = matmul.a, matmul.b.narrow(2, start, columns), matmul.out
    split, lanes = len(out.shape) - 1, processor().lanes(b.dtype)
    count = math.prod(out.shape[1:-1])
    # Pick the cheapest height of a tile. Each tile has an overhead of about half a row.
    rows = min(range(1, max_rows + 1), key=lambda n: -(-count // n) * (n + 0.5 + 4 * (n < 4)))
    rows = min(rows, count)
    results = [v.narrow(split, start, columns) for v in (out, matmul.addend) if v is not None]
    kernel = (_OuterKernel if vectors else _DotKernel)(
        TYPES[b.dtype],
        lanes,
        rows,
        vectors,
        is_masked=bool((columns if vectors else b.shape[1]) % lanes),
        has_addend=matmul.addend is not None,
        has_scale=matmul.scale is not None,
        has_keep=matmul.keep is not None,
        prefetches=_prefetches(
            matmul, -(-count // rows) * -(-columns // (max(1, vectors) * lanes))
        ),
    )

    def row_table(view: View) -> View:
        return offsets(view.shape[1:split], view.strides[1:split], rows)

    runs = offsets(a.shape[split:-1], a.strides[split:-1])
    factors = [factor for factor in (matmul.scale, matmul.keep) if factor is not None]
    operands = [b, runs, *(v for view in (a, *results) for v in (view, row_table(view))), *factors]
    panel = max(1, vectors) * lanes
    block = max(1, _BLOCK_BYTES // (b.shape[1] * panel * b.dtype.itemsize)) * panel
    if b.strides[2] != 1:  # Packed panels stream from the L2 cache as fast as they are used.
        block = columns
    sizes = [out.shape[0], count, columns, runs.size, a.shape[-1], a.strides[-1]]
    steps = [*b.strides[1:], block, *(view.strides[0] for view in (b, a, *results))]
    return Call(kernel, operands, sizes + steps)


def _prefetches(matmul: Matmul, tiles: int) -> tuple[int, ...]:
    """Returns how many cache lines of the next item's b, a and out to prefetch during each tile.

    A small matrix is finished before the CPU's own prefetcher has learnt where it lies.
    """

    def lines(view: View) -> int:
        reach = 1 + sum(
            (n - 1) * step for n, step in zip(view.shape[1:], view.strides[1:], strict=True)
        )
        is_compact = view.strides[0] and reach <= 3 * math.prod(view.shape[1:])
        each = -(-reach * view.dtype.itemsize // (64 * tiles))
        return min(_MAX_PREFETCHES, 2 * -(-each // 2)) if is_compact and view.shape[0] > 1 else 0

    return lines(matmul.b), lines(matmul.a), lines(matmul.out)


class _Rows(NamedTuple):
    """A matrix given by its address, and by a table of the offsets of its rows."""

    start: Register
    table: Register


@dataclass(frozen=True)
class _MatmulKernel:
    element: str
    lanes: int
    rows: int
    vectors: int
    is_masked: bool
    has_addend: bool
    has_scale: bool
    has_keep: bool
    prefetches: tuple[int, ...]

    def code(self) -> str:
        w = _Writer(self)
        with w.f.loop(0, w.items) as item:
            w.select(item.index)
            self.write(w)
        return w.f.code()

    def write(self, w: "_Writer") -> None:
        raise NotImplementedError


class _Writer:
    def __init__(self, kernel: _MatmulKernel) -> None:
        self.kernel, self.f = kernel, (f := Function())
        self.b, self.runs = f.address(), f.address()
        self.matrices = [_Rows(f.address(), f.address()) for _ in range(2 + kernel.has_addend)]
        self.scale, self.keep = (
            self._factor() if is_given else None for is_given in (kernel.has_scale, kernel.has_keep)
        )
        self.items, self.count, self.columns = (f.argument() for _ in range(3))
        self.run_count, self.run_length, self.a_step = (f.argument() for _ in range(3))
        self.b_step, self.column_step, self.block = (f.argument() for _ in range(3))
        self.item_steps = [f.argument() for _ in range(1 + len(self.matrices))]
        self.zero = Register("zeroinitializer", kernel.element, kernel.lanes)

    def _factor(self) -> Register:
        value = self.f.load(self.f.address(), "double")
        return (
            value if self.kernel.element == "double" else self.f.convert("fptrunc", value, "float")
        )

    def select(self, item: Register) -> None:
        self.b = self.offset(self.b, self.f.mul(item, self.item_steps[0]))
        self.matrices = [
            rows._replace(start=self.offset(rows.start, self.f.mul(item, step)))
            for rows, step in zip(self.matrices, self.item_steps[1:], strict=True)
        ]

    def offset(self, pointer: Register, count: Register | int) -> Register:
        return self.f.offset(pointer, self.kernel.element, count)

    def entry(self, table: Register, number: Register) -> Register:
        return self.f.load(self.f.offset(table, "i64", number), "i64")

    def row(self, matrix: int, number: Register) -> Register:
        start, table = self.matrices[matrix]
        return self.offset(start, self.entry(table, number))

    def finish(
        self, row: Register, column: Register, sums: list[Register], mask: Register | None
    ) -> None:
        """Scales one row of a tile, adds the addend, and stores the row.

        Each row is read and written before the next. Rows that overlap in memory, as in the
        gradient of a convolution, therefore add up correctly.
        """
        f = self.f
        with f.only_if(f.compare("slt", row, self.count)):
            starts = [self.offset(self.row(n, row), column) for n in range(1, len(self.matrices))]
            for number, value in enumerate(sums):
                out, *addend = (self.offset(start, number * value.lanes) for start in starts)
                own = mask if number == len(sums) - 1 else None
                if self.scale is not None:
                    value = f.mul(value, f.splat(self.scale, value.lanes))
                if addend:
                    other = f.load(addend[0], value.element, value.lanes, own)
                    if self.keep is not None:
                        other = f.mul(other, f.splat(self.keep, value.lanes))
                    value = f.add(value, other)
                f.store(out, value, own)


class _OuterKernel(_MatmulKernel):
    def write(self, w: _Writer) -> None:
        f = w.f
        mask = None
        if self.is_masked:
            mask = f.mask(f.binary("and", w.columns, self.lanes - 1), self.lanes)
        starts = w.b, *(each.start for each in w.matrices[:2])
        ahead = [w.offset(start, step) for start, step in zip(starts, w.item_steps, strict=False)]
        with f.loop(0, w.columns, w.block, [integer(0)]) as block:
            with f.loop(0, w.count, self.rows, block.values) as tile:
                rows = [f.add(tile.index, n) for n in range(self.rows)]
                end = f.minimum(f.add(block.index, w.block), w.columns)
                with f.loop(block.index, end, self.vectors * self.lanes, tile.values) as panel:
                    (done,) = panel.values
                    for start, lines in zip(ahead, self.prefetches, strict=True):
                        first = f.offset(start, "i8", f.mul(done, 64 * lines))
                        for line in range(lines):
                            f.prefetch(f.offset(first, "i8", 64 * line))
                    sums = self._tile(w, [w.row(0, row) for row in rows], panel.index, mask)
                    for n, row in enumerate(rows):
                        w.finish(row, panel.index, sums[n * self.vectors :][: self.vectors], mask)
                    panel.values = [f.add(done, 1)]
                tile.values = panel.values
            block.values = tile.values

    def _tile(
        self, w: _Writer, rows: list[Register], column: Register, mask: Register | None
    ) -> list[Register]:
        f, masks = w.f, [None] * (self.vectors - 1) + [mask]
        start = [
            w.offset(w.b, f.mul(column, w.column_step)),
            *[w.zero] * (self.rows * self.vectors),
        ]
        with f.loop(0, w.run_count, 1, start) as run:
            first = w.entry(w.runs, run.index)
            with f.loop(0, w.run_length, 1, [first, *run.values]) as iteration:
                at, b, *before = iteration.values
                vectors = [
                    f.load(w.offset(b, n * self.lanes), self.element, self.lanes, own)
                    for n, own in enumerate(masks)
                ]
                sums: list[Register] = []
                for row in rows:
                    a = f.splat(f.load(w.offset(row, at), self.element), self.lanes)
                    for vector in vectors:
                        sums.append(f.add(f.mul(a, vector), before[len(sums)]))
                iteration.values = [f.add(at, w.a_step), w.offset(b, w.b_step), *sums]
            run.values = iteration.values[1:]
        return run.values[1:]


class _DotKernel(_MatmulKernel):
    def write(self, w: _Writer) -> None:
        f, last = w.f, w.f.add(w.columns, -1)
        whole = f.binary("and", w.run_length, -self.lanes)
        tail = f.mask(f.binary("sub", w.run_length, whole), self.lanes)
        with f.loop(0, w.columns, _DOT_COLUMNS) as panel:
            numbers = [f.minimum(f.add(panel.index, n), last) for n in range(_DOT_COLUMNS)]
            columns = [w.offset(w.b, f.mul(number, w.column_step)) for number in numbers]
            mask = f.mask(f.binary("sub", w.columns, panel.index), _DOT_COLUMNS)
            with f.loop(0, w.count, self.rows) as tile:
                rows = [f.add(tile.index, n) for n in range(self.rows)]
                starts = [w.row(0, row) for row in rows]
                with f.loop(
                    0, whole, self.lanes, [w.zero] * (self.rows * _DOT_COLUMNS)
                ) as iteration:
                    iteration.values = self._step(
                        w, starts, columns, iteration.index, iteration.values, None
                    )
                sums = iteration.values
                if self.is_masked:
                    sums = self._step(w, starts, columns, whole, sums, tail)
                for n, row in enumerate(rows):
                    totals = _totals(f, sums[n * _DOT_COLUMNS :][:_DOT_COLUMNS])
                    w.finish(row, panel.index, [totals], mask)

    def _step(
        self,
        w: _Writer,
        rows: list[Register],
        columns: list[Register],
        at: Register,
        before: list[Register],
        mask: Register | None,
    ) -> list[Register]:
        def vectors(starts: list[Register]) -> list[Register]:
            return [w.f.load(w.offset(each, at), self.element, self.lanes, mask) for each in starts]

        # Loading one column at a time lets the sums and the operands fit in 16 registers.
        a, sums = vectors(rows), list(before)
        for n, column in enumerate(columns):
            (b,) = vectors([column])
            for at_sum, row in zip(range(n, len(sums), len(columns)), a, strict=True):
                sums[at_sum] = w.f.add(w.f.mul(row, b), sums[at_sum])
        return sums


def _totals(f: Function, vectors: list[Register]) -> Register:
    """Returns one vector whose lane n is the sum of all the lanes of ``vectors[n]``.

    Each round of shuffles halves the number of lanes that hold a part of each sum.
    """
    width = vectors[0].lanes
    while width > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        lanes, width = vectors[0].lanes * min(2, len(vectors)), width // 2
        low = [lane for lane in range(lanes) if lane // width % 2 == 0]
        high = [lane + width for lane in low]
        vectors = [f.add(f.shuffle(*pair, low), f.shuffle(*pair, high)) for pair in pairs]
    return vectors[0]
