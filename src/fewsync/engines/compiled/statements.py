"""The statements that operations are lowered to, and a builder of lists of statements.

Convolutions and max-pools start as single statements, so that a pass can fuse them. They are then
expanded into the statements that have kernels: element loops, matmuls, transforms and calls. Every
statement lists the views that it `reads` and `writes`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import torch

from fewsync.engines.compiled.expressions import (
    Constant,
    Expression,
    Operand,
    ScratchBuffer,
    View,
    apply,
    dense,
    shape_of,
)
from fewsync.engines.compiled.windows import Window


class Assignment(NamedTuple):
    """One elementwise assignment, ``target = value``, within an `ElementLoop`."""

    target: View
    value: Expression
    combine: str | None = None
    """How `value` is combined with the target's old value: "add", "max" or "min".

    None overwrites the target. Combining into a target that is broadcast makes a reduction.
    """
    is_stored: bool = True
    """Whether the result is written to memory. If not, only its own loop reads it."""

    def map(self, change: Callable[[View], View]) -> "Assignment":
        return self._replace(target=self.target.map(change), value=self.value.map(change))

    def reads(self) -> list[View]:
        target, *indices = self.target.views()
        return [*self.value.views(), *indices, *([target] if self.combine else [])]


@dataclass(frozen=True)
class ElementLoop:
    """A nest of loops that runs the assignments, in order, for each element of `shape`.

    Every view in the assignments has that shape.
    """

    shape: tuple[int, ...]
    assignments: tuple[Assignment, ...]

    @cached_property
    def reads(self) -> list[View]:
        return [view for each in self.assignments for view in each.reads()]

    @cached_property
    def writes(self) -> list[View]:
        return [each.target for each in self.assignments]

    def map(self, change: Callable[[View], View]) -> "ElementLoop":
        assignments = tuple(each.map(change) for each in self.assignments)
        return ElementLoop(assignments[0].target.shape, assignments)


def collapsed(loop: ElementLoop) -> ElementLoop:
    """Returns `loop` with neighbouring axes merged wherever the strides of every view allow it."""
    every = {view.strides for view in (*loop.reads, *loop.writes)}
    shape: list[int] = []
    axes: list[int] = []
    for axis, size in enumerate(loop.shape):
        if axes and all(strides[axes[-1]] == strides[axis] * size for strides in every):
            shape[-1], axes[-1] = shape[-1] * size, axis
        else:
            shape, axes = [*shape, size], [*axes, axis]
    if len(shape) == len(loop.shape):
        return loop
    return loop.map(lambda view: view.strided(shape, [view.strides[a] for a in axes]))


def is_vector(loop: ElementLoop) -> bool:
    """Returns whether the loop's last axis can be vectorised.

    Along that axis, each view must be contiguous or broadcast, and its lookups must not vary.
    """
    views = (*loop.reads, *loop.writes)
    return bool(loop.shape) and all(
        view.strides[-1] in (0, 1) and not any(i.positions.strides[-1] for i in view.indices)
        for view in views
    )


@dataclass(frozen=True)
class _OnViews:
    """A base for statements whose operands are their fields of type `View`.

    The statement writes the fields that `results` names, and reads the others.
    """

    results: ClassVar[tuple[str, ...]] = ("out",)

    def _views(self) -> dict[str, View]:
        return {name: value for name, value in vars(self).items() if isinstance(value, View)}

    @property
    def reads(self) -> list[View]:
        return [view for name, view in self._views().items() if name not in self.results]

    @property
    def writes(self) -> list[View]:
        return [view for name, view in self._views().items() if name in self.results]

    def map(self, change: Callable[[View], View]) -> Self:
        changed: dict[str, Any] = {name: change(view) for name, view in self._views().items()}
        return replace(self, **changed)


@dataclass(frozen=True)
class Convolution(_OnViews):
    """Convolves `images` with `filters`, which have the shape ``[outputs, rows, columns, inputs]``.

    If there is a `pool`, the result is max-pooled without being stored whole, and `out` and
    `winners` are as in `MaxPool`. If `rectifies` is also true, a ReLU comes before the pool.
    """

    results = ("out", "winners")
    out: View
    images: View
    filters: View
    bias: View | None
    window: Window
    groups: int
    pool: Window | None = None
    winners: View | None = None
    rectifies: bool = False


@dataclass(frozen=True)
class ConvolutionGradient(_OnViews):
    """Computes the gradients of a `Convolution` from the `gradient` of its result.

    If there is a `pool`, then `gradient` and `winners` are as in `Unpool`. If there is a `scale`,
    the statement takes a step of SGD instead of storing the filters' gradient g:
    ``of_filters = keep * filters + scale * g``.
    """

    results = ("of_images", "of_filters", "of_bias")
    of_images: View | None
    of_filters: View | None
    of_bias: View | None
    gradient: View
    images: View
    filters: View
    window: Window
    groups: int
    pool: Window | None = None
    winners: View | None = None
    scale: View | None = None
    keep: View | None = None


@dataclass(frozen=True)
class MaxPool(_OnViews):
    """Writes each window's maximum to `out`, and the number of its tap to `winners`."""

    results = ("out", "winners")
    out: View
    winners: View
    images: View
    window: Window


@dataclass(frozen=True)
class Unpool(_OnViews):
    """Computes a `MaxPool`'s gradient, which is `gradient` at the `winners` and 0 elsewhere."""

    out: View
    gradient: View
    winners: View
    window: Window


@dataclass(frozen=True)
class Matmul(_OnViews):
    """Computes ``out = scale * (a @ b) + keep * addend`` for each item of the first axis.

    `out` and `addend` are ``[items, *rows, columns]``, `a` is ``[items, *rows, *depth]``, and `b`
    is ``[items, depth, columns]``. With several axes of rows and of depth, `a` can be a view of an
    image's patches, and the matmul is then a convolution.
    """

    out: View
    a: View
    b: View
    addend: View | None = None
    scale: View | None = None
    keep: View | None = None
    is_sparse: bool = False
    """Whether much of `a` is likely to be zero, as a ReLU's gradient is."""


Matrix: TypeAlias = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Transform(_OnViews):
    """Computes out = T · source · Tᵀ on each small square tile, where T is the constant `matrix`.

    One of `out` and `source` holds images, in which `window` marks the tiles. Pixels outside the
    images are read as zeros, and are not written. The other view holds the tiles, as
    ``[images, *window.output_size, rows, columns, channels]``. Both have contiguous channels. If
    `adds` is true, the results are added to `out`, whose tiles may then overlap.
    """

    out: View
    source: View
    matrix: Matrix
    window: Window
    adds: bool = False

    @property
    def reads(self) -> list[View]:
        return [self.source, self.out] if self.adds else [self.source]


class Kernel(Protocol):
    """A hashable description of a function, whose `code` method returns its LLVM IR."""

    def code(self) -> str: ...


@dataclass(frozen=True)
class Call:
    """Calls a kernel with the addresses of `operands`, followed by `integers`."""

    kernel: Kernel
    operands: Sequence[View]
    integers: Sequence[int]
    writes: Sequence[View] = ()

    @property
    def reads(self) -> Sequence[View]:
        return self.operands

    def map(self, change: Callable[[View], View]) -> "Call":
        operands, writes = (tuple(map(change, each)) for each in (self.operands, self.writes))
        return replace(self, operands=operands, writes=writes)


@dataclass(frozen=True)
class BlockLoop:
    """Runs `body` `count` times, on one image or block after another, so its data stays in cache.

    The iterations are independent, so cores can share them. The body may write only to the current
    iteration's slice of a view (see `View.each`), to scratch buffers that nothing outside the loop
    reads, and to `totals`.
    """

    count: int
    totals: tuple[View, ...] = ()
    """The scratch buffers that every iteration adds to. Each view covers its whole buffer."""
    body: list["Statement"] = field(default_factory=list)

    @property
    def reads(self) -> list[View]:
        return [view for each in self.body for view in each.reads]

    @property
    def writes(self) -> list[View]:
        return [view for each in self.body for view in each.writes]

    def map(self, change: Callable[[View], View]) -> "BlockLoop":
        body = [each.map(change) for each in self.body]
        return BlockLoop(self.count, tuple(map(change, self.totals)), body)


Composite: TypeAlias = Convolution | ConvolutionGradient | MaxPool | Unpool
Statement: TypeAlias = ElementLoop | Matmul | Transform | Call | BlockLoop | Composite


def conflict(one: Statement, other: Statement) -> bool:
    """Returns whether the order of two statements matters: one writes what the other touches."""
    return any(w.overlaps(v) for w in one.writes for v in (*other.reads, *other.writes)) or any(
        w.overlaps(v) for w in other.writes for v in one.reads
    )


_IDENTITIES = {"add": 0.0, "max": -math.inf, "min": math.inf}
_LONG_SUM = 1 << 11


class Builder:
    """Collects a list of statements, and allocates scratch buffers for their results."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        """Returns a new, contiguous and uninitialised scratch buffer."""
        return dense(ScratchBuffer(math.prod(shape) * dtype.itemsize), shape, dtype)

    def empty_like(self, value: Expression, dtype: torch.dtype | None = None) -> View:
        """Returns a new scratch buffer with the shape of `value`.

        Its axes lie in memory in the same order as those of the least broadcast view in `value`.
        """
        shape = shape_of(value)
        order = _order([view.expand(shape) for view in value.views()], len(shape))
        memory = self.empty([shape[axis] for axis in order], dtype or value.dtype)
        return memory.permute(*map(order.index, range(len(shape))))

    def new(self, value: Expression) -> View:
        """Computes `value` into a new scratch buffer, and returns the buffer."""
        return self.assign(self.empty_like(value), value)

    def contiguous(self, view: View) -> View:
        return view if view.is_contiguous else self.assign(self.empty(view.shape, view.dtype), view)

    def assign(self, target: View, value: Operand, combine: str | None = None) -> View:
        """Adds a loop that writes `value` to `target`, and returns `target`.

        `combine` is as in `Assignment`. A long float32 sum is accumulated in float64.
        """
        if not isinstance(value, Expression):
            value = Constant(value, target.dtype)
        shape = shape_of(target + value.to(target.dtype))
        if combine and not target.indices and target.size == math.prod(shape):
            value, combine = apply(combine, target, value.to(target.dtype)), None
        if math.prod(shape):
            whole = Assignment(target, value.to(target.dtype), combine).map(
                lambda v: v.expand(shape)
            )
            views = [*whole.value.views(), whole.target] if combine else [whole.target]
            axes = [axis for axis in _order(views, len(shape)) if shape[axis] > 1]
            if combine == "add" and _is_long_sum(whole.target, axes):
                return self.assign(target, self._wide_sum(target, value), combine)
            loop = ElementLoop(shape, (whole,)).map(lambda v: v.permute(*axes))
            self.statements.append(loop)
        return target

    def _wide_sum(self, target: View, value: Expression) -> View:
        total = self.assign(self.empty(target.shape, torch.float64), 0)
        return self.assign(total, value, "add")

    def reduce(self, combine: str, value: Expression, axes: Sequence[int] | None = None) -> View:
        """Reduces `value` over `axes`, or over all axes by default.

        The reduced axes keep a size of 1.
        """
        shape = shape_of(value)
        gone = {axis % len(shape) for axis in axes} if axes and shape else range(len(shape))
        target = self.empty([1 if a in gone else n for a, n in enumerate(shape)], value.dtype)
        start = _IDENTITIES[combine]
        if start and not value.dtype.is_floating_point:
            limits = (0, 1) if value.dtype == torch.bool else _limits(value.dtype)
            start = limits[start > 0]
        return self.assign(self.assign(target, start), value, combine)

    def sum(self, value: Expression, axes: Sequence[int] | None = None) -> View:
        return self.reduce("add", value, axes)

    def padded(self, window: Window, images: View, fill: float) -> View:
        """Returns `images`, or a copy with a border of `fill` if `window` reaches outside them."""
        if not window.pads(images):
            return images
        padded = self.assign(self.empty(window.padded_shape(images), images.dtype), fill)
        self.assign(window.interior(padded, images), images)
        return padded

    def spread(self, out: View, window: Window, parts: Sequence[Expression]) -> None:
        """Sets the images `out` to the sum of `parts`, with part n at tap n of each window."""
        padded = self.empty(window.padded_shape(out), out.dtype) if window.pads(out) else out
        self.assign(padded, 0)
        for tap, part in zip(window.taps, parts, strict=True):
            self.assign(window.tap(padded, tap), part, "add")
        if padded is not out:
            self.assign(out, window.interior(padded, out))

    @contextmanager
    def block_loop(self, count: int, *totals: View) -> Iterator[None]:
        """Puts the statements of the `with` block into a `BlockLoop` of `count` iterations."""
        outer, block_loop = self.statements, BlockLoop(count, totals)
        self.statements = block_loop.body
        yield
        self.statements = outer
        outer.append(block_loop)


def _is_long_sum(target: View, axes: Sequence[int]) -> bool:
    """Returns whether a float32 total would add so many terms in sequence that rounding piles up.

    BatchNorm's statistics are an example. `axes` are the loop's axes, outermost first. The last one
    counts for less, because it is summed in several vectors of partial sums.
    """
    if target.dtype != torch.float32 or target.indices or not axes:
        return False
    terms = [1 if target.strides[axis] else target.shape[axis] for axis in axes]
    return max(math.prod(terms[:-1]), terms[-1] // 64) > _LONG_SUM


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _order(views: Sequence[View], rank: int) -> list[int]:
    """Returns the axes, outermost first, in the memory order of the least broadcast of `views`."""
    if not views:
        return list(range(rank))
    strides = min(views, key=lambda view: view.strides.count(0)).strides
    return sorted(range(rank), key=lambda axis: -(strides[axis] or math.inf))
