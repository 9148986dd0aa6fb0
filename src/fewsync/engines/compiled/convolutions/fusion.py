"""The pass that fuses a convolution with the max-pool after it, and with any ReLU between them.

The convolution's result then never leaves the cache. In the backward pass, the convolution reads
the pool's small gradient and the positions of the maxima, instead of a large gradient that is
mostly zeros. A later pass drops the bypassed statements, unless other statements read them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from fewsync.engines.compiled.expressions import Apply, Constant, Expression, View, where
from fewsync.engines.compiled.statements import (
    Assignment,
    Builder,
    Convolution,
    ConvolutionGradient,
    ElementLoop,
    MaxPool,
    Statement,
    Unpool,
)


@dataclass(frozen=True, eq=False, repr=False)
class _Write:
    """A statement, with the last write before it to each buffer that it reads."""

    statement: Statement
    sources: dict[Hashable, "_Write | None"]


def fused_with_pools(statements: Sequence[Statement]) -> list[Statement]:
    """Returns `statements` with convolutions and their gradients fused with max-pools."""
    fusion = _Fusion()
    for statement in statements:
        for each in fusion.rewritten(statement):
            fusion.append(each)
    return fusion.statements


class _Fusion:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._last: dict[Hashable, _Write] = {}
        self._pools: dict[View, tuple[MaxPool, _Write | None]] = {}
        """Each pool, and the write that made its input, keyed by the pool's `winners`."""

    def append(self, statement: Statement) -> None:
        write = _Write(statement, {v.memory: self._last.get(v.memory) for v in statement.reads})
        self._last |= {view.memory: write for view in statement.writes}
        self.statements.append(statement)

    def rewritten(self, statement: Statement) -> list[Statement]:
        match statement:
            case MaxPool(_, winners, images):
                self._pools[winners] = statement, self._last.get(images.memory)
                return [self._pooled(statement) or statement]
            case ElementLoop(_, [assignment]):
                return self._gated(assignment) or [statement]
            case ConvolutionGradient(gradient=gradient, window=window, groups=1):
                unpool = self._unpool_into(gradient.memory)
                is_plain = unpool and window.dilation[1] == 1 and not unpool.window.pads(gradient)
                if unpool and is_plain and _are_same(unpool.out, gradient):
                    pooled = replace(statement, pool=unpool.window, winners=unpool.winners)
                    return [replace(pooled, gradient=unpool.gradient)]
        return [statement]

    def _pooled(self, pool: MaxPool) -> Convolution | None:
        """Returns the convolution that made the pool's input, fused with the pool.

        Returns None if there is no such convolution, or if the two cannot be fused.
        """
        images, write, rectifies = pool.images, self._last.get(pool.images.memory), False
        match write:
            case _Write(
                ElementLoop(_, [Assignment(target, Apply(_, [_, _, View() as x]), None) as relu])
            ):
                source = _seen_as(x, target, images)
                if source is not None and relu.value == where(x < 0, 0, x):
                    images, write, rectifies = source, write.sources[x.memory], True
        match write:
            case _Write(Convolution(pool=None) as convolution, sources):
                is_current = all(self._last.get(key) is each for key, each in sources.items())
                if (
                    is_current
                    and _are_same(convolution.out, images)
                    and not pool.window.pads(images)
                ):
                    pooled = replace(convolution, pool=pool.window, rectifies=rectifies)
                    return replace(pooled, out=pool.out, winners=pool.winners)
        return None

    def _unpool_into(self, memory: Hashable) -> Unpool | None:
        write = self._last.get(memory)
        return write.statement if write and isinstance(write.statement, Unpool) else None

    def _gated(self, assignment: Assignment) -> list[Statement] | None:
        """Moves a ReLU's gradient in front of an `Unpool`, or returns None if that is not possible.

        The ReLU's gradient then needs only the pool's maxima, and not the convolution's result.
        """
        match assignment:
            case Assignment(
                target, Apply(_, [Apply(_, [View() as x, limit]), _, View() as g]), None
            ):
                unpool = self._unpool_into(g.memory)
            case _:
                return None
        if unpool is None or not _is_gate(assignment.value, x, limit, g):
            return None
        (pool, write), out = self._pools[unpool.winners], _seen_as(target, g, unpool.out)
        images = _seen_as(x, g, unpool.out)
        if not (out and images and _are_same(images, pool.images)):
            return None
        if self._last.get(x.memory) is not write:
            return None
        builder = Builder()
        gradient = builder.new(where(pool.out <= limit, 0, unpool.gradient))
        return [*builder.statements, replace(unpool, out=out, gradient=gradient)]


def _is_gate(value: Expression, x: View, limit: Expression, gradient: View) -> bool:
    """Returns whether `value` is a ReLU's gradient, ``where(x <= limit, 0, gradient)``."""
    return isinstance(limit, Constant) and value == where(x <= limit, 0, gradient)


def _are_same(one: View, other: View) -> bool:
    """Returns whether two views are equal, ignoring the strides of axes of size 1."""
    return one.expand(one.shape) == other.expand(other.shape)


def _seen_as(view: View, known: View, images: View) -> View | None:
    """Returns `view`, an operand of a loop, with its axes arranged like those of `images`.

    A loop orders its axes as it likes. `known` is another operand of the same loop, which must hold
    the same elements as `images` and have the same strides as `view`. Otherwise the result is None.
    """

    def elements(each: View) -> object:
        axes = sorted(pair for pair in zip(each.shape, each.strides, strict=True) if pair[0] > 1)
        return each.memory, each.offset, axes

    if elements(known) != elements(images) or view.strides != known.strides:
        return None
    if view.indices or known.indices or view.dtype != images.dtype:
        return None
    return replace(images, memory=view.memory, offset=view.offset)
