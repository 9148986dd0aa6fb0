"""The compiler's expressions: views of memory, and elementwise arithmetic on them.

Expressions broadcast as torch's tensors do. A view names its memory by a hashable key, which is a
`ScratchBuffer`, an `Argument`, `Constants`, or any other key that the caller binds to a tensor.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from fewsync.engines.trace import Unsupported

Operand: TypeAlias = "Expression | float"

DTYPES = torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64
"""The supported dtypes, in the order in which they are promoted."""
COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


class ScratchBuffer:
    """Memory for an intermediate result. The planner gives it an offset in the workspace."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


@dataclass(frozen=True)
class Argument:
    """Memory whose address is passed at run time, in this column of a row, as a batch's is."""

    column: int


class Constants:
    """Memory that holds a table of values that are known at compile time."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = np.ascontiguousarray(values)


def _binary(name: str, is_swapped: bool = False) -> Callable[["Expression", Operand], "Expression"]:
    return lambda a, b: apply(name, b, a) if is_swapped else apply(name, a, b)


class Expression:
    """A lazy elementwise computation. Python's operators build larger expressions from it."""

    __slots__ = ()
    dtype: torch.dtype

    __add__, __radd__, __mul__, __rmul__ = (_binary(name) for name in ("add", "add", "mul", "mul"))
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __le__, __gt__, __ge__ = (_binary(name) for name in ("lt", "le", "gt", "ge"))
    __and__, __or__, eq, ne = (_binary(name) for name in ("and", "or", "eq", "ne"))

    __xor__, __rshift__ = _binary("xor"), _binary("ashr")

    def __neg__(self) -> "Expression":
        return self * -1

    def __invert__(self) -> "Expression":
        return self.eq(0)

    def to(self, dtype: torch.dtype) -> "Expression":
        return self if dtype == self.dtype else Apply("cast", (self,), dtype)

    def views(self) -> Iterator["View"]:
        """Yields every view that the expression reads."""
        return iter(())

    def map(self, change: Callable[["View"], "View"]) -> "Expression":
        """Returns the expression with `change` applied to each of its views."""
        return self


@dataclass(frozen=True, slots=True)
class Constant(Expression):
    value: float
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Apply(Expression):
    """The elementwise function called `name`, such as "add" or "exp", applied to `operands`."""

    name: str
    operands: tuple[Expression, ...]
    dtype: torch.dtype

    def views(self) -> Iterator["View"]:
        for operand in self.operands:
            yield from operand.views()

    def map(self, change: Callable[["View"], "View"]) -> "Apply":
        return Apply(self.name, tuple(each.map(change) for each in self.operands), self.dtype)


class Index(NamedTuple):
    """An indirect lookup, which adds ``positions * stride`` to a view's offset.

    A position outside [0, `bound`) is reported as a fault at run time.
    """

    positions: "View"
    stride: int
    bound: int


@dataclass(frozen=True, slots=True)
class View(Expression):
    """A strided view of memory, like a tensor. The offset and the strides count elements."""

    memory: Hashable
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    indices: tuple[Index, ...] = ()
    step: int = 0
    """The number of elements that each iteration of a `BlockLoop` adds to the offset."""

    def views(self) -> Iterator["View"]:
        yield self
        for index in self.indices:
            yield index.positions

    def map(self, change: Callable[["View"], "View"]) -> "View":
        view = change(self)
        if not self.indices:
            return view
        return view.at(*(i._replace(positions=change(i.positions)) for i in self.indices))

    def at(self, *indices: Index) -> "View":
        """Returns this view with `indices` as its indirect lookups."""
        return View(
            self.memory, self.offset, self.shape, self.strides, self.dtype, indices, self.step
        )

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        """Returns a view of the same memory with a new layout, starting `skip` elements later."""
        place = self.memory, self.offset + skip
        return View(*place, tuple(shape), tuple(strides), self.dtype, self.indices, self.step)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        triples = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in triples)

    def is_contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def expand(self, shape: Sequence[int]) -> "View":
        own = (stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self.strided(shape, (0,) * (len(shape) - len(self.shape)) + tuple(own))

    def permute(self, *axes: int) -> "View":
        return self.strided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis])

    def select(self, axis: int, position: int) -> "View":
        others = (a for a in range(len(self.shape)) if a != axis % len(self.shape))
        return self.narrow(axis, position, 1).permute(*others)

    def split(self, axis: int, *sizes: int) -> "View":
        """Returns this view with `axis` split into several axes of the given `sizes`."""
        strides = tuple(self.strides[axis] * stride for stride in dense_strides(sizes))
        return self.strided(
            self.shape[:axis] + sizes + self.shape[axis + 1 :],
            self.strides[:axis] + strides + self.strides[axis + 1 :],
        )

    def unsqueeze(self, axis: int, count: int = 1) -> "View":
        axis %= len(self.shape) + 1
        return self.strided(
            self.shape[:axis] + (1,) * count + self.shape[axis:],
            self.strides[:axis] + (0,) * count + self.strides[axis:],
        )

    def reshape(self, *shape: int) -> "View":
        assert self.is_contiguous
        assert math.prod(shape) == self.size
        return self.strided(shape, dense_strides(shape))

    def each(self) -> "View":
        """Returns the current iteration's slice, inside a `BlockLoop` over the first axis."""
        return View(
            self.memory,
            self.offset,
            self.shape[1:],
            self.strides[1:],
            self.dtype,
            (),
            self.strides[0],
        )

    def overlaps(self, other: "View") -> bool:
        """Returns whether the two views may share an element. When in doubt, it returns True."""
        if self.memory != other.memory:
            return False
        if self.indices or other.indices or self.step or other.step or self.dtype != other.dtype:
            return True
        return self.offset < other._end() and other.offset < self._end()

    def _end(self) -> int:
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + 1


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dense(memory: Hashable, shape: Sequence[int], dtype: torch.dtype, offset: int = 0) -> View:
    """Returns a contiguous view of `memory`."""
    return View(memory, offset, tuple(shape), dense_strides(shape), checked(dtype))


def checked(dtype: torch.dtype) -> torch.dtype:
    """Returns `dtype`, or raises `Unsupported` if there are no kernels for it."""
    if dtype not in DTYPES:
        raise Unsupported(f"there are no kernels for {dtype}")
    return dtype


@lru_cache(maxsize=4096)
def offsets(shape: tuple[int, ...], strides: tuple[int, ...], padding: int = 0) -> View:
    """Returns a constant table of each element's offset, with the last repeated `padding` times."""
    places = np.zeros((), np.int64)
    for size, stride in zip(shape, strides, strict=True):
        places = places[..., None] + np.arange(size) * stride
    values = np.concatenate([places.ravel(), places.ravel()[-1:].repeat(padding)])
    return dense(Constants(values), values.shape, torch.int64)


@lru_cache(maxsize=1024)
def positions(count: int, dtype: torch.dtype = torch.int64) -> View:
    """Returns a constant table of the numbers from 0 to `count` − 1."""
    return dense(Constants(np.arange(count, dtype=f"i{dtype.itemsize}")), [count], dtype)


def _alike(operands: Sequence[Any]) -> tuple[Expression, ...]:
    """Returns `operands` as expressions of one common dtype."""
    dtypes = [each.dtype for each in operands if isinstance(each, Expression)]
    dtype = max(dtypes, key=DTYPES.index, default=torch.bool)
    if not dtype.is_floating_point:  # A Python number may need a wider dtype.
        plain = [each for each in operands if not isinstance(each, Expression)]
        if any(isinstance(each, float) for each in plain):
            dtype = torch.float32
        elif any(
            each not in (range(-(2**31), 2**31) if dtype == torch.int32 else (0, 1))
            for each in plain
        ):
            dtype = torch.int64
    return tuple(x.to(dtype) if isinstance(x, Expression) else Constant(x, dtype) for x in operands)


def apply(name: str, *operands: Operand) -> Expression:
    """Returns the function `name` of `operands`, after promoting them to a common dtype."""
    alike = _alike(operands)
    dtype = alike[0].dtype
    if name == "div" and not dtype.is_floating_point:
        return apply(name, *(each.to(torch.float32) for each in alike))
    if dtype == torch.bool:
        name = {"add": "or", "mul": "and", "max": "or", "min": "and"}.get(name, name)
    return Apply(name, alike, torch.bool if name in COMPARISONS else dtype)


def where(condition: Expression, yes: Operand, no: Operand) -> Expression:
    alike = _alike((yes, no))
    return Apply("where", (condition.to(torch.bool), *alike), alike[0].dtype)


def shape_of(expression: Expression) -> tuple[int, ...]:
    """Returns the shape that the views in `expression` broadcast to."""

    def both(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
        a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
        return tuple(n if m == 1 else m for m, n in zip(a, b, strict=True))

    return reduce(both, (view.shape for view in expression.views()), ())
