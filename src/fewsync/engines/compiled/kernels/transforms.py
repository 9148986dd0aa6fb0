"""The kernel of a `Transform`: one tile in registers, for a vector of channels at a time."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from fewsync.engines.compiled.kernels.function import TYPES, Function, Register, processor
from fewsync.engines.compiled.statements import Call, Matrix, Transform


def transform_call(transform: Transform) -> Call:
    out, source = transform.out, transform.source
    lanes, channels = processor().lanes(out.dtype), out.shape[-1]
    kernel = _TransformKernel(
        TYPES[out.dtype],
        lanes,
        len(out.shape) - 3,
        transform.matrix,
        transform.adds,
        is_masked=bool(channels % lanes),
    )
    sizes = *out.shape[:-3], channels, *out.strides[:-1], *source.strides[:-1]
    return Call(kernel, (out, source), sizes)


@dataclass(frozen=True)
class _TransformKernel:
    element: str
    lanes: int
    outer_axes: int
    matrix: Matrix
    adds: bool
    is_masked: bool

    def code(self) -> str:
        f, element = Function(), self.element
        starts = [f.address(), f.address()]
        *shape, channels = (f.argument() for _ in range(self.outer_axes + 1))
        strides = [[f.argument() for _ in range(self.outer_axes + 2)] for _ in starts]
        with ExitStack() as loops:
            for axis, size in enumerate(shape):
                index = loops.enter_context(f.loop(0, size)).index
                pairs = zip(starts, strides, strict=True)
                starts = [f.offset(at, element, f.mul(index, steps[axis])) for at, steps in pairs]
            channel = loops.enter_context(f.loop(0, channels, self.lanes)).index
            mask = (
                f.mask(f.binary("sub", channels, channel), self.lanes) if self.is_masked else None
            )

            def place(operand: int, row: int, column: int) -> Register:
                down, across = strides[operand][-2:]
                within = f.add(f.mul(down, row), f.mul(across, column))
                return f.offset(f.offset(starts[operand], element, channel), element, within)

            side = range(len(self.matrix[0]))
            columns = [
                _times(
                    f,
                    self.matrix,
                    [f.load(place(1, i, j), element, self.lanes, mask) for i in side],
                )
                for j in side
            ]
            for i, row in enumerate(zip(*columns, strict=True)):
                for j, value in enumerate(_times(f, self.matrix, row)):
                    if self.adds:
                        value = f.add(value, f.load(place(0, i, j), element, self.lanes, mask))
                    f.store(place(0, i, j), value, mask)
        return f.code()


def _times(f: Function, matrix: Matrix, vector: Sequence[Register]) -> list[Register]:
    """Multiplies by a constant matrix. Its zeros cost nothing, and its ones no multiplication."""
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
