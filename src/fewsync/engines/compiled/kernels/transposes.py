"""The kernel for a transposing copy, which transposes 8×8 squares in registers."""

from contextlib import ExitStack
from dataclasses import dataclass

from fewsync.engines.compiled.expressions import View
from fewsync.engines.compiled.kernels.function import TYPES, Function, integer
from fewsync.engines.compiled.statements import Call, ElementLoop, collapsed

_SIDE = 8


def transpose_call(loop: ElementLoop) -> Call | None:
    """Returns a call that runs `loop` if it is a transposing copy of floats, and otherwise None.

    Both of the transposed axes must have at least 8 elements.
    """
    (out, source, combine, _), *others = collapsed(loop).assignments
    if others or combine or not isinstance(source, View) or out.indices or source.indices:
        return None
    if not (out.dtype.is_floating_point and 1 in out.strides and 1 in source.strides):
        return None
    square = source.strides.index(1), out.strides.index(1)
    if square[0] == square[1] or min(out.shape[axis] for axis in square) < _SIDE:
        return None
    axes = *(axis for axis in range(len(out.shape)) if axis not in square), *square
    out, source = out.permute(*axes), source.permute(*axes)
    kernel = _TransposeKernel(TYPES[out.dtype], len(axes))
    return Call(kernel, (out, source), (*out.shape, *out.strides, *source.strides))


@dataclass(frozen=True)
class _TransposeKernel:
    element: str
    rank: int

    def code(self) -> str:
        f, element = Function(), self.element
        out, source = f.address(), f.address()
        shape, to, of = ([f.argument() for _ in range(self.rank)] for _ in range(3))
        with ExitStack() as loops:
            for axis, size in enumerate(shape):
                step = _SIDE if axis >= self.rank - 2 else 1
                # The last square overlaps the one before it, and so needs no mask.
                at = f.minimum(loops.enter_context(f.loop(0, size, step)).index, f.add(size, -step))
                out = f.offset(out, element, f.mul(at, to[axis]))
                source = f.offset(source, element, f.mul(at, of[axis]))
            lines = [integer(n) for n in range(_SIDE)]
            rows = [
                f.load(f.offset(source, element, f.mul(n, of[-1])), element, _SIDE) for n in lines
            ]
            half = _SIDE // 2
            zips = [[at + n // 2 + n % 2 * _SIDE for n in range(_SIDE)] for at in (0, half)]
            for _ in range(half.bit_length()):
                rows = [f.shuffle(rows[n], rows[n + half], z) for n in range(half) for z in zips]
            for line, row in zip(lines, rows, strict=True):
                f.store(f.offset(out, element, f.mul(line, to[-2])), row)
        return f.code()
