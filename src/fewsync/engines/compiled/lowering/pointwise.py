"""Lowers elementwise operations: arithmetic, activations and their gradients, and fills."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from fewsync.engines.compiled.expressions import (
    COMPARISONS,
    DTYPES,
    Constant,
    Expression,
    View,
    apply,
    positions,
    where,
)
from fewsync.engines.compiled.lowering.rules import Lowering, number, rule
from fewsync.engines.trace import Unsupported

E = Expression
_AS_GIVEN = "condition", "mask", "exponent", "self_is_result"


def _formula(names: str, formula: Callable[..., E]) -> None:
    """Registers `formula` as the rule for each operation in the space-separated `names`.

    The formula's parameters are named as a rule's are, so the operation's `self` is `x`. It
    receives its operands in the dtype that torch would compute in, and returns an expression.
    """

    def lower(lowering: Lowering, out: View, **given: Any) -> None:
        operands = {
            name: value
            for name, value in given.items()
            if name not in _AS_GIVEN and isinstance(value, E | int | float)
        }
        dtype = _common(list(operands.values())) if out.dtype == torch.bool else out.dtype
        cast = {name: number(value, dtype) for name, value in operands.items()}
        lowering.assign(out, formula(**given | cast))

    first = list(inspect.signature(lower).parameters.values())[:2]
    own = inspect.signature(formula).parameters.values()
    lower.__signature__ = inspect.Signature([*first, *own])  # type: ignore[attr-defined]
    rule(*names.split())(lower)


def _common(operands: list[Any]) -> torch.dtype:
    """Returns the dtype in which torch would compare `operands`.

    A scalar can promote a tensor to a higher kind, as from integer to float, but cannot widen it.
    """
    tensors = [each for each in operands if isinstance(each, E)]
    sized = [each for each in tensors if isinstance(each, View) and each.shape]
    plain = {bool: torch.bool, int: torch.int64, float: torch.float64}
    every = [each.dtype if isinstance(each, E) else plain[type(each)] for each in operands]
    own = max((each.dtype for each in sized or tensors), key=DTYPES.index)
    widest = max(every, key=DTYPES.index)
    if not sized and torch.float32 in every:
        return torch.float32
    is_raised = own == torch.bool or (widest.is_floating_point and not own.is_floating_point)
    return widest if is_raised else own


def _scaled(x: E, alpha: E) -> E:
    return x if alpha == Constant(1, alpha.dtype) else x * alpha


def _abs(x: E) -> E:
    return apply("abs", x) if x.dtype.is_floating_point else apply("max", x, -x)


def _sign(x: E) -> E:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _clamp(x: E, min: E | None = None, max: E | None = None) -> E:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


def _power(x: E, exponent: Any) -> E:
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if not x.dtype.is_floating_point:
        raise Unsupported("integers")
    if exponent in (0.5, -0.5, -1, -2):
        base = apply("sqrt", x) if abs(exponent) == 0.5 else _power(x, -exponent)
        return base if exponent > 0 else 1 / base
    return apply("pow", x, number(exponent, x.dtype))


def _divide(x: E, other: E, rounding_mode: str | None = None) -> E:
    if rounding_mode is not None:
        raise Unsupported("rounding")
    return x / other


def _lerp(x: E, end: E, weight: E) -> E:
    return where(_abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


def _invert(x: E) -> E:
    return ~x if x.dtype == torch.bool else -1 - x


def sigmoid(x: E) -> E:
    return 1 / (apply("exp", -x) + 1)


def softplus(x: E) -> E:
    return apply("max", x, 0) + apply("log1p", apply("exp", -_abs(x)))


def _gate(x: E, approximate: str) -> E:
    """Returns the standard normal distribution function of `x`, or GELU's approximation of it."""
    if approximate == "tanh":
        return apply("tanh", (x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)) * 0.5 + 0.5
    return apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5


def _gelu_backward(grad: E, x: E, approximate: str) -> E:
    gate = _gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (x * x * (3 * 0.044715) + 1) * math.sqrt(8 / math.pi)
    else:
        slope = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (gate + x * slope)


def _elu_backward(
    grad: E, alpha: E, scale: E, input_scale: E, is_result: E, self_or_result: E
) -> E:
    x = self_or_result
    below = where(is_result, x + alpha * scale, alpha * scale * apply("exp", x * input_scale))
    return grad * where(x <= 0, below * input_scale, scale)


def _function(name: str) -> Callable[..., E]:
    return lambda x: apply(name, x)


def _operator(name: str) -> Callable[..., E]:
    return lambda x, other: apply(name, x, other)


def _rounding(name: str) -> Callable[..., E]:
    return lambda x: apply(name, x) if x.dtype.is_floating_point else x


_FUNCTIONS = "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"
_FORMULAS: dict[str, Callable[..., E]] = {
    **{name: _function(name) for name in _FUNCTIONS},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "round")},
    **{name: _operator(name) for name in ("mul", *COMPARISONS)},
    "add": lambda x, other, alpha: x + _scaled(other, alpha),
    "sub": lambda x, other, alpha: x - _scaled(other, alpha),
    "rsub": lambda x, other, alpha: other - _scaled(x, alpha),
    "div": _divide,
    "neg": lambda x: -x,
    "abs": _abs,
    "sign sgn": _sign,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "pow": _power,
    "addcmul": lambda x, tensor1, tensor2, value: x + _scaled(tensor1, value) * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, value: x + _scaled(tensor1, value) / tensor2,
    "lerp": _lerp,
    "maximum": _operator("max"),
    "minimum": _operator("min"),
    "clamp clamp_min clamp_max": _clamp,
    "where": lambda condition, x, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.to(torch.float64).eq(math.inf) | x.to(torch.float64).eq(-math.inf),
    "isneginf": lambda x: x.to(torch.float64).eq(-math.inf),
    "bitwise_and": _operator("and"),
    "bitwise_or": _operator("or"),
    "bitwise_not": _invert,
    "logical_and": lambda x, other: x.ne(0) & other.ne(0),
    "logical_or": lambda x, other: x.ne(0) | other.ne(0),
    "logical_not": lambda x: ~x,
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardtanh": lambda x, min_val, max_val: _clamp(x, min_val, max_val),
    "hardtanh_backward": lambda grad, x, min_val, max_val: where(
        (x <= min_val) | (x >= max_val), 0, grad
    ),
    "leaky_relu": lambda x, negative_slope: where(x > 0, x, x * negative_slope),
    "leaky_relu_backward": lambda grad, x, negative_slope, self_is_result: where(
        x > 0, grad, grad * negative_slope
    ),
    "elu": lambda x, alpha, scale, input_scale: (
        scale * where(x <= 0, alpha * apply("expm1", x * input_scale), x)
    ),
    "elu_backward": _elu_backward,
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda grad, output: grad * (1 - output) * output,
    "tanh_backward": lambda grad, output: grad * (1 - output * output),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": lambda grad, x: grad * sigmoid(x) * (x * (1 - sigmoid(x)) + 1),
    "gelu": lambda x, approximate: x * _gate(x, approximate),
    "gelu_backward": _gelu_backward,
}
for _names, _each in _FORMULAS.items():
    _formula(_names, _each)


@rule("relu")
def _relu(lowering: Lowering, out: View, x: View) -> None:
    lowering.assign(out, where(x < 0, 0, x))


@rule("threshold_backward")
def _threshold_backward(lowering: Lowering, out: View, grad: View, x: View, threshold: Any) -> None:
    threshold = number(threshold, x.dtype)
    lowering.sparse.add(lowering.assign(out, where(x <= threshold, 0, grad)).memory)


@rule("clone", "_to_copy")
def _clone(lowering: Lowering, out: View, x: View) -> None:
    lowering.copy(out, x)


@rule("copy")
def _copy(lowering: Lowering, out: View, x: View, src: Any) -> None:
    if isinstance(src, View):
        lowering.copy(out, src)
    else:
        lowering.assign(out, src)


@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
def _empty(lowering: Lowering, out: View, x: View | None = None, stride: Any = None) -> None:
    """Emits nothing, since an empty tensor's values are written before they are read."""


@rule("zero", "zeros", "zeros_like", "new_zeros")
def _zeros(lowering: Lowering, out: View, x: View | None = None) -> None:
    lowering.assign(out, 0)


@rule("ones", "ones_like", "new_ones")
def _ones(lowering: Lowering, out: View, x: View | None = None) -> None:
    lowering.assign(out, 1)


@rule("fill", "full", "full_like", "new_full", "scalar_tensor")
def _fill(
    lowering: Lowering,
    out: View,
    x: View | None = None,
    value: Any = None,
    fill_value: Any = None,
    s: Any = None,
) -> None:
    lowering.assign(out, next(each for each in (value, fill_value, s) if each is not None))


@rule("arange")
def _arange(lowering: Lowering, out: View, end: Any, start: Any = 0, step: Any = 1) -> None:
    wide = torch.float64 if out.dtype.is_floating_point else torch.int64
    lowering.assign(out, positions(out.size) * number(step, wide) + number(start, wide))


@rule("tril")
def _tril(lowering: Lowering, out: View, x: View, diagonal: int) -> None:
    lowering.assign(out, where(_diagonals(x) <= diagonal, x, 0))


@rule("triu")
def _triu(lowering: Lowering, out: View, x: View, diagonal: int) -> None:
    lowering.assign(out, where(_diagonals(x) >= diagonal, x, 0))


def _diagonals(x: View) -> E:
    return positions(x.shape[-1]) - positions(x.shape[-2]).unsqueeze(1)
