"""Matrix products, put in a form that a kernel takes."""

from typing import Any

from fewsync.engines.compiled.expressions import View
from fewsync.engines.compiled.lowering.rules import Lowering, number, rule
from fewsync.engines.compiled.statements import Product
from fewsync.engines.trace import NoShortcut


def product(lowering: Lowering, out: View, a: View, b: View, addend: View | None = None) -> None:
    if not out.dtype.is_floating_point:
        raise NoShortcut("integers")
    lowering.emit(Product(out, a, b, addend, is_sparse=a.memory in lowering.sparse))


def _runs(view: View, axis: int) -> bool:
    return view.strides[axis] == 1 or view.shape[axis] == 1


def _stepping(view: View, columns: int) -> View:
    """An axis of one element may have any stride, and kernels go by it."""
    return view.strided(view.shape, (*view.strides[:2], columns)) if view.shape[2] == 1 else view


def matmul(lowering: Lowering, out: View, a: View, b: View, addend: View | None = None) -> None:
    """Of stacks of matrices."""
    (_, rows, depth), columns = a.shape, b.shape[2]
    if not (out.size and depth):
        lowering.assign(out, addend or 0)
        return
    if not _runs(out, 2) or out.overlaps(a) or out.overlaps(b):
        matmul(lowering, whole := lowering.empty(out.shape, out.dtype), a, b, addend)
        lowering.assign(out, whole)
        return
    if addend is not None and not _runs(addend := addend.expand(out.shape), 2):
        addend = lowering.assign(out, addend)
    # Dot products end with a sum across lanes, and packing `b` pays only over many rows.
    takes_dots = _runs(a, 2) and _runs(b, 1) and (columns == 1 or b.strides[2] != 1)
    if takes_dots and (columns == 1 or rows < min(128, depth // 3)):
        b = _stepping(b, 0)
    else:
        b = _stepping(b if _runs(b, 2) else lowering.contiguous(b), 1)
    product(lowering, out, a, b, addend)


def _added(lowering: Lowering, out: View, a: View, b: View, x: View, beta: Any, alpha: Any) -> None:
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
