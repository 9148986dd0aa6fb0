"""Lowers matrix multiplications."""

from typing import Any

from fewsync.engines.compiled.expressions import View
from fewsync.engines.compiled.lowering.rules import Lowering, number, rule
from fewsync.engines.compiled.statements import Matmul
from fewsync.engines.trace import Unsupported


def matmul(lowering: Lowering, out: View, a: View, b: View, addend: View | None = None) -> None:
    """Emits ``out = a @ b + addend`` for stacks of matrices, each ``[items, rows, columns]``."""
    if not out.dtype.is_floating_point:
        raise Unsupported("integers")
    if not (out.size and a.shape[2]):
        lowering.assign(out, addend or 0)
        return
    if not out.is_contiguous_along(2) or out.overlaps(a) or out.overlaps(b):
        matmul(lowering, whole := lowering.empty(out.shape, out.dtype), a, b, addend)
        lowering.assign(out, whole)
        return
    if addend is not None and not (addend := addend.expand(out.shape)).is_contiguous_along(2):
        addend = lowering.assign(out, addend)
    lowering.emit(Matmul(out, a, b, addend, is_sparse=a.memory in lowering.sparse))


def _added(lowering: Lowering, out: View, a: View, b: View, x: View, beta: Any, alpha: Any) -> None:
    """Emits ``out = alpha * (a @ b) + beta * x``."""
    if beta == 1 and alpha == 1:
        matmul(lowering, out, a, b, x)
        return
    matmul(lowering, whole := lowering.empty(out.shape, out.dtype), a, b)
    scaled = whole * number(alpha, out.dtype)
    lowering.assign(out, scaled if beta == 0 else scaled + x * number(beta, out.dtype))


def _stack(view: View) -> View:
    return view.unsqueeze(0, 3 - len(view.shape))


@rule("mm", "bmm")
def _mm(lowering: Lowering, out: View, x: View, mat2: View) -> None:
    matmul(lowering, _stack(out), _stack(x), _stack(mat2))


@rule("addmm")
def _addmm(
    lowering: Lowering, out: View, x: View, mat1: View, mat2: View, beta: Any, alpha: Any
) -> None:
    _added(lowering, _stack(out), _stack(mat1), _stack(mat2), _stack(x), beta, alpha)


@rule("baddbmm")
def _baddbmm(
    lowering: Lowering, out: View, x: View, batch1: View, batch2: View, beta: Any, alpha: Any
) -> None:
    _added(lowering, out, batch1, batch2, _stack(x), beta, alpha)


@rule("mv")
def _mv(lowering: Lowering, out: View, x: View, vec: View) -> None:
    lowering.assign(out, lowering.sum(x * vec, [1]).select(1, 0))


@rule("dot")
def _dot(lowering: Lowering, out: View, x: View, tensor: View) -> None:
    lowering.assign(out, lowering.sum(x * tensor).reshape())
