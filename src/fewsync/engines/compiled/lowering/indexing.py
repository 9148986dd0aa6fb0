"""Lowers the operations that move elements: joining, padding, lookups, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from fewsync.engines.compiled.expressions import Index, View, positions, where
from fewsync.engines.compiled.lowering.rules import Lowering, rule
from fewsync.engines.trace import Unsupported


@rule("cat")
def _cat(lowering: Lowering, out: View, tensors: Sequence[View], dim: int) -> None:
    start = 0
    for part in tensors:
        if part.size:
            lowering.assign(out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


@rule("stack")
def _stack(lowering: Lowering, out: View, tensors: Sequence[View], dim: int) -> None:
    for position, part in enumerate(tensors):
        lowering.assign(out.select(dim, position), part)


@rule("repeat")
def _repeat(lowering: Lowering, out: View, x: View, repeats: Sequence[int]) -> None:
    x = x.unsqueeze(0, len(repeats) - len(x.shape))
    for axis in reversed(range(len(repeats))):
        out, x = out.split(axis, repeats[axis], x.shape[axis]), x.unsqueeze(axis)
    lowering.assign(out, x)


@rule("flip")
def _flip(lowering: Lowering, out: View, x: View, dims: Sequence[int]) -> None:
    for axis in dims if x.shape else ():
        places = lowering.new(x.shape[axis] - 1 - positions(x.shape[axis]))
        x = lowering.new(_along(x, axis, places))
    lowering.assign(out, x)


@rule("roll")
def _roll(
    lowering: Lowering, out: View, x: View, shifts: Sequence[int], dims: Sequence[int]
) -> None:
    if not (dims and x.size):
        raise Unsupported("a whole tensor")
    for shift, axis in zip(shifts, dims, strict=True):
        last = shift % x.shape[axis]
        rest = x.shape[axis] - last
        parts, x = (x.narrow(axis, rest, last), x.narrow(axis, 0, rest)), lowering.empty_like(x)
        _cat(lowering, x, parts, axis)
    lowering.assign(out, x)


@rule("select_backward")
def _select_backward(
    lowering: Lowering, out: View, grad: View, input_sizes: Any, dim: int, index: int
) -> None:
    lowering.assign(lowering.assign(out, 0).select(dim, index % out.shape[dim]), grad)


@rule("slice_backward")
def _slice_backward(
    lowering: Lowering,
    out: View,
    grad: View,
    input_sizes: Any,
    dim: int,
    start: int,
    end: int,
    step: int,
) -> None:
    part = range(out.shape[dim])[start:end:step]
    lowering.assign(lowering.assign(out, 0).narrow(dim, part.start, len(part), step), grad)


@rule("constant_pad_nd")
def _pad(lowering: Lowering, out: View, x: View, pad: Sequence[int], value: Any) -> None:
    lowering.assign(out, value)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        length = max(0, x.shape[-axis] + min(0, before) + min(0, after))
        x, out = x.narrow(-axis, max(0, -before), length), out.narrow(-axis, max(0, before), length)
    lowering.assign(out, x)


def _along(x: View, dim: int, index: View) -> View:
    """Returns a view of `x` indexed by `index` along `dim`. The axes of `index` replace `dim`."""
    if not x.shape or not x.shape[dim]:
        raise Unsupported("a scalar or an empty tensor")
    axis = dim % len(x.shape)
    places = index.unsqueeze(len(index.shape), len(x.shape) - axis - 1)
    rest = x.select(axis, 0).unsqueeze(axis, len(index.shape))
    return rest.at(Index(places, x.strides[axis], x.shape[axis]))


def _vector(index: View) -> View:
    return index if index.shape else index.unsqueeze(0)


@rule("embedding")
def _embedding(
    lowering: Lowering,
    out: View,
    weight: View,
    indices: View,
    padding_idx: int,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> None:
    lowering.assign(out, _along(weight, 0, indices))


@rule("embedding_dense_backward")
def _embedding_backward(
    lowering: Lowering,
    out: View,
    grad: View,
    indices: View,
    num_weights: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> None:
    if scale_grad_by_freq:
        raise Unsupported("scale_grad_by_freq")
    is_padding = indices.unsqueeze(len(indices.shape)).eq(padding_idx)
    rows = _along(lowering.assign(out, 0), 0, indices)
    lowering.assign(rows, grad if padding_idx < 0 else where(is_padding, 0, grad), "add")


@rule("index_select")
def _index_select(lowering: Lowering, out: View, x: View, dim: int, index: View) -> None:
    lowering.assign(out, _along(x, dim, _vector(index)))


def _started_as(lowering: Lowering, out: View, x: View) -> View:
    """Copies `x` to `out`, unless the operation is in place, and returns `out`."""
    return out if out == x else lowering.assign(out, x)


@rule("index_add")
def _index_add(
    lowering: Lowering, out: View, x: View, dim: int, index: View, source: View, alpha: Any
) -> None:
    rows = _along(_started_as(lowering, out, x), dim, _vector(index))
    lowering.assign(rows, source if alpha == 1 else source * alpha, "add")


def _by_element(x: View, dim: int, index: View) -> View:
    """Returns the view of `x` that ``torch.gather(x, dim, index)`` would read."""
    if not x.shape or len(x.shape) != len(index.shape) or not x.shape[dim]:
        raise Unsupported("a scalar or an empty tensor")
    strides = [0 if axis == dim % len(x.shape) else s for axis, s in enumerate(x.strides)]
    return x.strided(index.shape, strides).at(Index(index, x.strides[dim], x.shape[dim]))


@rule("gather")
def _gather(
    lowering: Lowering, out: View, x: View, dim: int, index: View, sparse_grad: bool
) -> None:
    lowering.assign(out, _by_element(x, dim, index))


@rule("scatter")
def _scatter(
    lowering: Lowering,
    out: View,
    x: View,
    dim: int,
    index: View,
    src: View | None = None,
    value: Any = None,
) -> None:
    places = _by_element(_started_as(lowering, out, x), dim, index)
    lowering.assign(places, value if src is None else src.strided(index.shape, src.strides))


@rule("scatter_add")
def _scatter_add(lowering: Lowering, out: View, x: View, dim: int, index: View, src: View) -> None:
    places = _by_element(_started_as(lowering, out, x), dim, index)
    lowering.assign(places, src.strided(index.shape, src.strides), "add")


def _indexed(lowering: Lowering, x: View, indices: Sequence[View | None]) -> View:
    """Returns the view ``x[indices]``, by NumPy's rules for advanced indexing.

    If the indexed axes are adjacent, the indices' axes replace them. Otherwise they come first.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not x.size or any(each.dtype in (torch.bool, torch.uint8) for each in given.values()):
        raise Unsupported("a mask or an empty tensor")
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    rest = x.permute(*(axis for axis in range(len(x.shape)) if axis not in given))
    lookups = []
    for axis, index in given.items():
        wrapped = lowering.new(where(index < 0, index + x.shape[axis], index))
        places = wrapped.unsqueeze(len(index.shape), len(rest.shape) - first)
        lookups.append(Index(places, x.strides[axis], x.shape[axis]))
    return rest.unsqueeze(first, max(len(each.shape) for each in given.values())).at(*lookups)


@rule("index", "_unsafe_index")
def _index(lowering: Lowering, out: View, x: View, indices: Sequence[View | None]) -> None:
    lowering.assign(out, _indexed(lowering, x, indices))


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    lowering: Lowering,
    out: View,
    x: View,
    indices: Sequence[View | None],
    values: View,
    accumulate: bool,
    unsafe: bool = False,
) -> None:
    _started_as(lowering, out, x)
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype == torch.bool and values.size == 1:
        chosen = mask.unsqueeze(len(mask.shape), len(x.shape) - len(mask.shape))
        value = values.strided((), ())
        lowering.assign(out, where(chosen, out + value if accumulate else value, out))
    else:
        lowering.assign(_indexed(lowering, out, indices), values, "add" if accumulate else None)
