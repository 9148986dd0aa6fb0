"""Lowers sums, extremes and norms along some axes, and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fewsync.engines.compiled.expressions import Expression, View, apply, positions, where
from fewsync.engines.compiled.lowering.rules import Lowering, axes_of, kept, number, rule
from fewsync.engines.trace import Unsupported

Axes = int | Sequence[int] | None


def count(x: View, axes: Sequence[int]) -> int:
    """Returns how many elements of `x` a reduction over `axes` combines into each result."""
    return math.prod(x.shape[axis] for axis in axes)


def mean(lowering: Lowering, value: Expression, x: View, axes: Sequence[int]) -> View:
    """Returns the mean over `axes` of `value`, which has the shape of `x`."""
    return lowering.new(lowering.sum(value, axes) / count(x, axes))


def _reduction(combine: str) -> Callable[..., None]:
    def lower(
        lowering: Lowering, out: View, x: View, dim: Axes = None, keepdim: bool = False
    ) -> None:
        if isinstance(out, tuple):
            _extreme(lowering, combine, out[0], out[1], x, dim)
        else:
            axes = axes_of(dim, x)
            lowering.assign(kept(out, x, axes), lowering.reduce(combine, x.to(out.dtype), axes))

    return lower


rule("sum")(_reduction("add"))
rule("amax", "max")(_reduction("max"))
rule("amin", "min")(_reduction("min"))


def _truth(combine: str) -> Callable[..., None]:
    def lower(
        lowering: Lowering, out: View, x: View, dim: Axes = None, keepdim: bool = False
    ) -> None:
        if dim == ():
            raise Unsupported("an empty list of axes")
        axes = axes_of(dim, x)
        lowering.assign(
            kept(out, x, axes), lowering.reduce(combine, x.ne(0).to(torch.int32), axes) > 0
        )

    return lower


rule("any")(_truth("max"))
rule("all")(_truth("min"))


def _extreme(
    lowering: Lowering, combine: str, values: View | None, indices: View, x: View, dim: Axes
) -> None:
    """Emits the maxima or minima along `dim`, and their indices. In a tie, the first index wins."""
    if len(axes := axes_of(dim, x)) != 1:
        raise Unsupported("a whole tensor")
    size, best = x.shape[axes[0]], lowering.reduce(combine, x, axes)
    places = positions(size).unsqueeze(1, len(x.shape) - axes[0] - 1)
    first = lowering.reduce("min", where(x.eq(best) | x.ne(x), places, size), axes)
    lowering.assign(kept(indices, x, axes), first)
    if values is not None:
        lowering.assign(kept(values, x, axes), best)


@rule("argmax")
def _argmax(lowering: Lowering, out: View, x: View, dim: Axes, keepdim: bool) -> None:
    _extreme(lowering, "max", None, out, x, dim)


@rule("argmin")
def _argmin(lowering: Lowering, out: View, x: View, dim: Axes, keepdim: bool) -> None:
    _extreme(lowering, "min", None, out, x, dim)


@rule("mean")
def _mean(lowering: Lowering, out: View, x: View, dim: Axes = None, keepdim: bool = False) -> None:
    axes = axes_of(dim, x)
    lowering.assign(kept(out, x, axes), mean(lowering, x.to(out.dtype), x, axes))


def _variance(lowering: Lowering, x: View, axes: Sequence[int], correction: Any) -> Expression:
    centred = x - mean(lowering, x, x, axes)
    freedom = count(x, axes) - number(1 if correction is None else correction, x.dtype)
    return lowering.sum(centred * centred, axes) / apply("max", freedom, 0)


@rule("var")
def _var(lowering: Lowering, out: View, x: View, dim: Axes, correction: Any, keepdim: bool) -> None:
    axes = axes_of(dim, x)
    lowering.assign(kept(out, x, axes), _variance(lowering, x, axes, correction))


@rule("std")
def _std(lowering: Lowering, out: View, x: View, dim: Axes, correction: Any, keepdim: bool) -> None:
    axes = axes_of(dim, x)
    lowering.assign(kept(out, x, axes), apply("sqrt", _variance(lowering, x, axes, correction)))


@rule("linalg_vector_norm")
def _norm(lowering: Lowering, out: View, x: View, ord: float, dim: Axes, keepdim: bool) -> None:
    axes, value = axes_of(dim, x), x.to(out.dtype)
    norm: Expression
    if ord == 2:
        norm = apply("sqrt", lowering.sum(value * value, axes))
    elif ord in (1, math.inf):
        norm = lowering.reduce("add" if ord == 1 else "max", apply("abs", value), axes)
    else:
        raise Unsupported(f"the {ord}-norm")
    lowering.assign(kept(out, x, axes), norm)


@rule("cumsum")
def _cumsum(lowering: Lowering, out: View, x: View, dim: int) -> None:
    if not x.shape or x.shape[dim] > 512:
        raise Unsupported("so long an axis")
    axis = dim % len(x.shape)
    earlier = positions(x.shape[axis]).unsqueeze(1, len(x.shape) - axis - 1)
    terms = where(earlier <= earlier.unsqueeze(1), x.unsqueeze(axis).to(out.dtype), 0)
    lowering.assign(out, lowering.sum(terms, [axis + 1]).select(axis + 1, 0))


def _exponentials(lowering: Lowering, x: View, dim: int) -> tuple[View, View, View]:
    """Returns the maximum m of `x` along `dim`, exp(x − m), and the sum of exp(x − m)."""
    axes = axes_of(dim, x)
    top = lowering.reduce("max", x, axes)
    powers = lowering.new(apply("exp", x - top))
    return top, powers, lowering.sum(powers, axes)


@rule("_softmax")
def _softmax(lowering: Lowering, out: View, x: View, dim: int, half_to_float: bool) -> None:
    _, powers, total = _exponentials(lowering, x, dim)
    lowering.assign(out, powers / total)


@rule("_safe_softmax")
def _safe_softmax(lowering: Lowering, out: View, x: View, dim: int) -> None:
    top, powers, total = _exponentials(lowering, x, dim)
    lowering.assign(out, where(top.eq(-math.inf), 0, powers / total))


@rule("_log_softmax")
def _log_softmax(lowering: Lowering, out: View, x: View, dim: int, half_to_float: bool) -> None:
    top, _, total = _exponentials(lowering, x, dim)
    lowering.assign(out, x - top - lowering.new(apply("log", total)))


@rule("_softmax_backward_data")
def _softmax_backward(
    lowering: Lowering, out: View, grad: View, output: View, dim: int, input_dtype: torch.dtype
) -> None:
    lowering.assign(out, output * (grad - lowering.sum(grad * output, axes_of(dim, grad))))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(
    lowering: Lowering, out: View, grad: View, output: View, dim: int, input_dtype: torch.dtype
) -> None:
    lowering.assign(out, grad - apply("exp", output) * lowering.sum(grad, axes_of(dim, grad)))
