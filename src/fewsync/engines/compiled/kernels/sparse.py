"""Matmuls with a gradient that has many zeros, such as the gradient behind a max-pool or a ReLU.

One kernel lists the nonzero entries of each row, and a second kernel visits only those entries. The
second works in *sweeps*, each of which covers a few vectors of every row of the result.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fewsync.engines.compiled.expressions import View, offsets
from fewsync.engines.compiled.kernels.function import TYPES, Function, Register
from fewsync.engines.compiled.processor import processor
from fewsync.engines.compiled.statements import Builder, Call, Matmul

_CACHED_BYTES = 32 << 10
"""The most bytes of `b` that one sweep may read, so that they stay in the L1 cache."""
_MIN_VECTORS = 16
"""With fewer vectors than this in a row of the result, listing costs more than it saves."""


class Lists(NamedTuple):
    """Lists of nonzero entries, stored one after another with the same capacity for each.

    An entry has a value, and in `places` the offset of the row of `b` that it multiplies. `ends`
    holds where each list ends, counted from the start of the first list.
    """

    ends: View
    places: View
    values: View


def empty_lists(count: int, room: int, dtype: torch.dtype) -> Lists:
    """Returns scratch buffers for `count` lists of up to `room` entries each."""
    sizes = (count, torch.int64), (count * room + 1, torch.int32), (count * room + 1, dtype)
    return Lists(*(Builder().empty([size], kind) for size, kind in sizes))


def sweep_vectors(sources: int) -> int:
    """Returns how many vectors one sweep covers, if the lists refer to `sources` rows of `b`."""
    cpu = processor()
    return max(8, min(cpu.registers - 4, _CACHED_BYTES // (sources * cpu.vector_bytes)))


def skips_zeros(matmul: Matmul) -> bool:
    """Returns whether the sparse kernels can compute `matmul`, and are likely to be faster."""
    b, vector_bytes = matmul.b, processor().vector_bytes
    is_plain = len(matmul.a.shape) == 3 and b.shape[0] == b.strides[2] == 1 and matmul.keep is None
    return (
        matmul.is_sparse
        and is_plain
        and matmul.addend in (None, matmul.out)
        and b.shape[1] * 8 * vector_bytes <= _CACHED_BYTES
        and b.shape[2] * b.dtype.itemsize >= _MIN_VECTORS * vector_bytes
        and b.shape[1] * b.strides[1] < 2**31
    )


def sparse_calls(matmul: Matmul, vectors: int) -> Iterator[Call]:
    """Yields the calls that compute the first `vectors` vectors of each row of the result."""
    out, a, b = matmul.out, matmul.a, matmul.b
    (_, rows, depth), element, lanes = a.shape, TYPES[a.dtype], processor().lanes(a.dtype)
    lists, scale = empty_lists(rows, depth, a.dtype), [matmul.scale] if matmul.scale else []
    sizes = rows, depth, *a.strides[1:], b.strides[1]
    yield Call(_RowListKernel(element, bool(scale)), (a, *lists, *scale), sizes)
    starts, sweeps = offsets((rows,), out.strides[1:2]), -(-vectors // sweep_vectors(depth))
    width, wider = divmod(vectors, sweeps)
    for first, count, own in ((0, wider, width + 1), (wider * (width + 1), sweeps - wider, width)):
        if count:
            within = tuple(range(0, own * lanes, lanes))
            kernel = SparseKernel(element, lanes, within, within, matmul.addend is not None)
            parts = (view.narrow(2, first * lanes, count * own * lanes) for view in (out, b))
            yield Call(kernel, (*parts, starts, *lists), (rows, depth, count, own * lanes))


def _at(f: Function, start: Register, element: str, number: Register | int) -> Register:
    return f.load(f.offset(start, element, number), element)


class _Appender:
    def __init__(self, f: Function) -> None:
        self._f = f
        self._ends, self._places, self._values = (f.address() for _ in range(3))

    def end_of(self, number: Register) -> Register:
        return self._f.offset(self._ends, "i64", number)

    def __call__(self, value: Register, place: Register, end: Register) -> Register:
        """Appends an entry at `end` unless its value is 0, and returns the list's new end.

        To avoid a branch, the entry is always written, and the end advances only for a nonzero
        value.
        """
        f = self._f
        f.store(f.offset(self._values, value.element, end), value)
        f.store(f.offset(self._places, "i32", end), f.convert("trunc", place, "i32"))
        return f.add(end, f.convert("zext", f.compare("une", value, 0), "i64"))


@dataclass(frozen=True)
class _RowListKernel:
    """Lists the nonzero entries of each row of `a`, multiplied by the scale if there is one."""

    element: str
    has_scale: bool

    def code(self) -> str:
        f = Function()
        a, append = f.address(), _Appender(f)
        scale = f.load(f.address(), "double") if self.has_scale else None
        if scale is not None and self.element == "float":
            scale = f.convert("fptrunc", scale, "float")
        rows, depth, row_step, step, b_step = (f.argument() for _ in range(5))
        with f.loop(0, rows) as row:
            start = f.offset(a, self.element, f.mul(row.index, row_step))
            with f.loop(0, depth, 1, [f.mul(row.index, depth)]) as entry:
                value = _at(f, start, self.element, f.mul(entry.index, step))
                value = value if scale is None else f.mul(value, scale)
                entry.values = [append(value, f.mul(entry.index, b_step), *entry.values)]
            f.store(append.end_of(row.index), *entry.values)
        return f.code()


@dataclass(frozen=True)
class PoolListKernel:
    """Lists the nonzero entries of the gradient behind a max-pool.

    It reads the pool's gradient, ``[windows, channels]``, and which of the `taps` held each
    maximum. If `by_channel` is true, each channel gets a list, whose entries refer to
    ``places[window, tap]``. Otherwise each pair of a window and a tap gets a list, whose entries
    refer to ``places[channel]``.
    """

    element: str
    taps: int
    by_channel: bool

    def code(self) -> str:
        f = Function()
        gradient, winners, places = (f.address() for _ in range(3))
        append, windows, channels = _Appender(f), f.argument(), f.argument()

        def visit(window: Register, channel: Register) -> None:
            source = f.add(f.mul(window, channels), channel)
            winner = f.convert("zext", _at(f, winners, "i32", source), "i64")
            tap = f.add(f.mul(window, self.taps), winner)
            number, place = (channel, tap) if self.by_channel else (tap, channel)
            value, end = _at(f, gradient, self.element, source), append.end_of(number)
            f.store(end, append(value, _at(f, places, "i64", place), f.load(end, "i64")))

        count, room = (
            (channels, windows) if self.by_channel else (f.mul(windows, self.taps), channels)
        )
        with f.loop(0, count) as row:
            f.store(append.end_of(row.index), f.mul(row.index, room))
        # In these orders, consecutive entries go to different lists, so neither waits for the
        # other.
        if self.by_channel:
            with f.loop(0, windows) as window, f.loop(0, channels) as channel:
                visit(window.index, channel.index)
        else:
            with f.loop(0, windows, 8) as block, f.loop(0, channels) as channel:
                stop = f.minimum(f.add(block.index, 8), windows)
                with f.loop(block.index, stop) as window:
                    visit(window.index, channel.index)
        return f.code()


@dataclass(frozen=True)
class SparseKernel:
    """Multiplies the listed entries by rows of `b`.

    For each list r, it computes ``out[starts[r] + i] = Σ value * b[place + j]`` over the list's
    entries. Here i and j run through the vectors at `out_vectors` and `b_vectors`. If `adds` is
    true, the sum is added to `out`. Each further sweep does the same, a fixed step further along
    the rows.
    """

    element: str
    lanes: int
    out_vectors: tuple[int, ...]
    b_vectors: tuple[int, ...]
    adds: bool = True

    def code(self) -> str:
        f, element, lanes = Function(), self.element, self.lanes
        out, b, starts, ends, listed, values = (f.address() for _ in range(6))
        lists, room, sweeps, step = (f.argument() for _ in range(4))
        with f.loop(0, f.mul(sweeps, step), step) as sweep, f.loop(0, lists) as row:
            begin, end = f.mul(row.index, room), _at(f, ends, "i64", row.index)
            with f.only_if(f.compare("slt", begin, end)) if self.adds else nullcontext():
                start = f.offset(out, element, f.add(_at(f, starts, "i64", row.index), sweep.index))
                places = [f.offset(start, element, n) for n in self.out_vectors]
                sums = [Register("zeroinitializer", element, lanes)] * len(places)
                with f.loop(begin, end, 1, sums) as entry:
                    value = f.splat(_at(f, values, element, entry.index), lanes)
                    place = f.convert("zext", _at(f, listed, "i32", entry.index), "i64")
                    source = f.offset(b, element, f.add(place, sweep.index))
                    sources = (f.offset(source, element, n) for n in self.b_vectors)
                    entry.values = [
                        f.add(f.mul(f.load(each, element, lanes), value), total)
                        for each, total in zip(sources, entry.values, strict=True)
                    ]
                for place, total in zip(places, entry.values, strict=True):
                    f.store(
                        place, f.add(f.load(place, element, lanes), total) if self.adds else total
                    )
        return f.code()
