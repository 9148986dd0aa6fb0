"""Writes the code for each elementwise function. NaN propagates through them, as in torch."""

import math
from collections.abc import Sequence

from fewsync.engines.compiled.kernels.function import Function, Register

_BITS = {"i1": 1, "i8": 8, "i32": 32, "i64": 64}
_UNSIGNED = "i1", "i8"
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "round": "roundeven"}
_INTRINSICS |= {name: name for name in ("floor", "ceil", "trunc")}
LIBM = "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow"


def compute(f: Function, name: str, operands: Sequence[Register], element: str) -> Register:
    """Emits the function `name` of `operands`. For a "cast", `element` is the type to cast to."""
    a = operands[0]
    if name == "cast":
        return _cast(f, a, element)
    if name == "where":
        return f.select(*operands)
    if name in ("eq", "ne", "lt", "le", "gt", "ge"):
        return _compare(f, name, *operands)
    if name in ("max", "min"):
        wins = _compare(f, "gt" if name == "max" else "lt", *operands)
        return f.select(f.binary("or", wins, _compare(f, "ne", a, a)), *operands)
    if name in _INTRINSICS:
        return f.call(f"llvm.{_INTRINSICS[name]}.{a.suffix}", a, a)
    if name in OWN and a.element == "float" and a.lanes:
        return OWN[name](f, a)
    return _libm(f, name, operands) if name in LIBM else f.binary(name, *operands)


def _compare(f: Function, name: str, a: Register, b: Register) -> Register:
    if a.is_float:
        return f.compare(("u" if name == "ne" else "o") + name, a, b)
    sign = "" if name in ("eq", "ne") else "u" if a.element in _UNSIGNED else "s"
    return f.compare(sign + name, a, b)


def _cast(f: Function, value: Register, element: str) -> Register:
    is_unsigned = value.element in _UNSIGNED
    if element == value.element:
        return value
    if element == "i1":
        return _compare(f, "ne", value, value.constant(0))
    if value.is_float and element in _BITS:
        whole = Register("", "i64", value.lanes)
        name = f"llvm.fptosi.sat.{whole.suffix}.{value.suffix}"
        return _cast(f, f.call(name, whole, value), element)
    if value.is_float:
        return f.convert("fpext" if element == "double" else "fptrunc", value, element)
    if element not in _BITS:
        return f.convert("uitofp" if is_unsigned else "sitofp", value, element)
    if _BITS[element] < _BITS[value.element]:
        return f.convert("trunc", value, element)
    return f.convert("zext" if is_unsigned else "sext", value, element)


def _libm(f: Function, name: str, operands: Sequence[Register]) -> Register:
    """Emits a call of the C library's function `name`, once for each lane."""
    result = operands[0]
    if not result.lanes:
        return f.call(name + "f" * (result.element == "float"), result, *operands)
    for lane in range(result.lanes):
        each = [f.emit(f"extractelement {x}, i32 {lane}", x.element) for x in operands]
        instruction = f"insertelement {result}, {_libm(f, name, each)}, i32 {lane}"
        result = f.emit(instruction, result.element, result.lanes)
    return result


def _polynomial(f: Function, x: Register, coefficients: Sequence[float]) -> Register:
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = f.add(f.mul(total, x), coefficient)
    return total


def _exp(f: Function, x: Register) -> Register:
    """Emits exp(x) in float32, as 2ⁿ·eʳ with |r| ≤ ln 2 / 2.

    In that range, eight terms of the Taylor series of eʳ reach float32's precision.
    """
    for predicate, limit in (("olt", -104), ("ogt", 89)):
        x = f.select(f.compare(predicate, x, limit), x.constant(limit), x)
    # Adding 1.5·2²³ rounds to a whole number, and leaves that in the low bits.
    shifted = f.add(f.mul(x, 1 / math.log(2)), 1.5 * 2**23)
    n, coarse = f.add(shifted, -1.5 * 2**23), 355 / 512
    r = f.add(f.mul(n, coarse - math.log(2)), f.add(f.mul(n, -coarse), x))
    result = _polynomial(f, r, [1 / math.factorial(k) for k in range(8)])
    whole = f.add(f.convert("bitcast", shifted, "i32"), -0x4B400000)
    half = f.binary("ashr", whole, 1)
    for part in (half, f.binary("sub", whole, half)):  # 2ⁿ itself may be out of range.
        power = f.binary("shl", f.add(part, 127), 23)
        result = f.mul(result, f.convert("bitcast", power, "float"))
    return result


def _tanh(f: Function, x: Register) -> Register:
    square = f.mul(x, x)
    taylor = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
    small = f.mul(_polynomial(f, square, taylor), x)
    large = f.add(f.binary("div", x.constant(-2), f.add(_exp(f, f.add(x, x)), 1)), 1)
    return f.select(f.compare("olt", square, 0.12), small, large)


def _erf(f: Function, x: Register) -> Register:
    """Emits erf(x) in float32, as x·P(x²)/Q(x²).

    P and Q are a minimax fit for |x| up to 3.92, beyond which float32 rounds erf to ±1. The
    relative error is 2e-8 in exact arithmetic, and 4e-7 with rounding.
    """
    square = f.mul(x, x)
    above = [1.12837915, 0.190407392, 0.0527488504, 0.0037656582, 2.84883915e-4, 2.05008344e-6]
    below = [1, 0.502076899, 0.114109499, 0.0149692986, 0.00116254602, 3.80917378e-5]
    ratio = f.binary("div", f.mul(_polynomial(f, square, above), x), _polynomial(f, square, below))
    sign = f.call(f"llvm.copysign.{x.suffix}", x, x.constant(1), x)
    return f.select(f.compare("ogt", square, 3.92**2), sign, ratio)


OWN = {"exp": _exp, "tanh": _tanh, "erf": _erf}
"""The functions that have a vectorised float32 version here, instead of calling the C library."""
