"""Lowers the losses that torch implements as single operations."""

import math
from typing import Any

import torch

from fewsync.engines.compiled.expressions import (
    Expression,
    Index,
    View,
    apply,
    positions,
    shape_of,
    where,
)
from fewsync.engines.compiled.lowering.pointwise import sigmoid, softplus
from fewsync.engines.compiled.lowering.rules import Lowering, number, rule

_NONE, _MEAN = 0, 1


def _reduce(lowering: Lowering, out: View, terms: Expression, reduction: int, count: Any) -> None:
    if reduction != _NONE:
        total = lowering.sum(terms).reshape()
        terms = total / count if reduction == _MEAN else total
    lowering.assign(out, terms)


def _share(grad: View, reduction: int, count: Any) -> Expression:
    """Returns the gradient that reaches each of a loss's `count` terms."""
    return grad / count if reduction == _MEAN else grad


def _at_labels(
    lowering: Lowering, x: View, target: View, weight: View | None, ignored: int
) -> tuple[View, Expression]:
    """Returns a view of each example's score for its label, and each example's weight.

    An example whose label is `ignored` has a weight of 0.
    """
    axis, counts = min(1, len(x.shape) - 1), target.ne(ignored)
    labels, classes = lowering.new(where(counts, target, 0)), x.shape[axis]
    scores = x.select(axis, 0).at(Index(labels, x.strides[axis], classes))
    if weight is None:
        return scores, counts.to(x.dtype)
    own = weight.select(0, 0).at(Index(labels, weight.strides[0], classes))
    return scores, lowering.new(where(counts, own, 0))


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll(
    lowering: Lowering,
    out: tuple[View, View],
    x: View,
    target: View,
    weight: View | None,
    reduction: int,
    ignore_index: int,
) -> None:
    scores, weights = _at_labels(lowering, x, target, weight, ignore_index)
    total = lowering.assign(out[1], lowering.sum(weights).reshape())
    _reduce(
        lowering, out[0], where(target.ne(ignore_index), -scores * weights, 0), reduction, total
    )


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(
    lowering: Lowering,
    out: View,
    grad: View,
    x: View,
    target: View,
    weight: View | None,
    reduction: int,
    ignore_index: int,
    total_weight: View,
) -> None:
    places, weights = _at_labels(lowering, lowering.assign(out, 0), target, weight, ignore_index)
    slopes = -_share(grad, reduction, total_weight) * weights
    lowering.assign(places, where(target.ne(ignore_index), slopes, 0))


@rule("mse_loss")
def _mse(lowering: Lowering, out: View, x: View, target: View, reduction: int) -> None:
    _reduce(lowering, out, (x - target) * (x - target), reduction, math.prod(shape_of(x + target)))


@rule("mse_loss_backward")
def _mse_backward(
    lowering: Lowering, out: View, grad: View, x: View, target: View, reduction: int
) -> None:
    lowering.assign(out, (x - target) * (_share(grad, reduction, out.size) * 2))


@rule("huber_loss", "smooth_l1_loss")
def _huber(
    lowering: Lowering,
    out: View,
    x: View,
    target: View,
    reduction: int,
    delta: Any = None,
    beta: Any = None,
) -> None:
    knee, gap = number(delta if beta is None else beta, x.dtype), apply("abs", x - target)
    terms = where(gap < knee, gap * gap * 0.5 / knee, gap - knee * 0.5)
    _reduce(
        lowering,
        out,
        terms * knee if beta is None else terms,
        reduction,
        math.prod(shape_of(x + target)),
    )


@rule("huber_loss_backward", "smooth_l1_loss_backward")
def _huber_backward(
    lowering: Lowering,
    out: View,
    grad: View,
    x: View,
    target: View,
    reduction: int,
    delta: Any = None,
    beta: Any = None,
) -> None:
    knee, gap = number(delta if beta is None else beta, x.dtype), x - target
    slopes = where(gap <= -knee, -1, where(gap >= knee, 1, gap / knee))
    lowering.assign(
        out, (slopes * knee if beta is None else slopes) * _share(grad, reduction, out.size)
    )


@rule("binary_cross_entropy_with_logits")
def _bce_with_logits(
    lowering: Lowering,
    out: View,
    x: View,
    target: View,
    weight: View | None,
    pos_weight: View | None,
    reduction: int,
) -> None:
    miss = softplus(-x) if pos_weight is None else softplus(-x) * ((pos_weight - 1) * target + 1)
    terms = (1 - target) * x + miss
    _reduce(lowering, out, terms if weight is None else terms * weight, reduction, x.size)


@rule("binary_cross_entropy")
def _bce(
    lowering: Lowering, out: View, x: View, target: View, weight: View | None, reduction: int
) -> None:
    # torch refuses values outside [0, 1]. To do the same, they cause an index out of range.
    is_wrong = where((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), 0, 1).to(torch.int64)
    zero = positions(1).select(0, 0).at(Index(lowering.new(is_wrong), 0, 1))
    yes, no = (apply("max", log, -100) for log in (apply("log", x), apply("log1p", -x)))
    terms = (target - 1) * no - target * yes + zero
    _reduce(lowering, out, terms if weight is None else terms * weight, reduction, x.size)


@rule("binary_cross_entropy_backward")
def _bce_backward(
    lowering: Lowering,
    out: View,
    grad: View,
    x: View,
    target: View,
    weight: View | None,
    reduction: int,
) -> None:
    slopes = (x - target) / apply("max", (1 - x) * x, 1e-12) * _share(grad, reduction, x.size)
    lowering.assign(out, slopes if weight is None else slopes * weight)


@rule("log_sigmoid_forward")
def _log_sigmoid(lowering: Lowering, out: tuple[View, View], x: View) -> None:
    lowering.assign(out[0], -softplus(-x))


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(lowering: Lowering, out: View, grad: View, x: View, buffer: View) -> None:
    lowering.assign(out, grad * sigmoid(-x))
