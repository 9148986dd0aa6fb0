"""The pass that shares one client's statements among several cores.

Each large statement is cut along one axis. Where the parts add into the same elements, each core
keeps a sum of its own, and the sums are added afterwards in a fixed order, so that results repeat.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias, TypeVar

from fewsync.engines.compiled.expressions import ScratchBuffer
from fewsync.engines.compiled.statements import (
    BlockLoop,
    Builder,
    ElementLoop,
    Matmul,
    Statement,
    Transform,
    collapsed,
)

Cut = TypeVar("Cut", ElementLoop, Transform)
Stage: TypeAlias = list[list[Statement]]
"""A list of statements for each core, starting with the first. The lists run in parallel."""

_MIN_ELEMENTS, _MIN_MULTIPLICATIONS = 1 << 14, 1 << 18
"""A smaller statement takes less time than a barrier would, so it runs on one core."""
_COLUMNS = 16
"""A contiguous axis is cut at multiples of this, so that two cores seldom share a cache line."""


def shared(statements: Sequence[Statement], cores: int) -> list[Stage]:
    """Returns the statements as stages, each of which must end before the next begins."""
    return [stage for statement in statements for stage in _stages(statement, cores)]


def _stages(statement: Statement, cores: int) -> Iterator[Stage]:
    """Yields the stage for `statement`, and then any stages that add up the cores' partial sums."""
    stage: Stage = []
    after = Builder()
    match statement if cores > 1 else None:
        case ElementLoop(shape) as loop if math.prod(shape) >= _MIN_ELEMENTS:
            stage = _of_element_loop(collapsed(loop), cores, after)
        case Matmul(a=a, b=b) as matmul if a.size * b.shape[2] >= _MIN_MULTIPLICATIONS:
            stage = _of_matmul(matmul, cores)
        case Transform(out) as transform if out.size >= _MIN_ELEMENTS:
            stage = [[_narrowed(transform, 0, *span)] for span in _spans(out.shape[0], cores)]
        case BlockLoop() as block_loop:
            stage = _of_block_loop(block_loop, cores, after)
    yield stage or [[statement]]
    yield from shared(after.statements, cores)


def _spans(length: int, cores: int, unit: int = 1) -> list[tuple[int, int]]:
    """Returns the start and the length of each core's part. Some cores may get none."""
    units = -(-length // unit)
    cuts = sorted({min(length, -(-units * core // cores) * unit) for core in range(cores + 1)})
    return [(start, stop - start) for start, stop in pairwise(cuts)]


def _narrowed(statement: Cut, axis: int, start: int, length: int) -> Cut:
    return statement.map(lambda view: view.narrow(axis, start, length))


def _most_even(choices: dict[int, list[tuple[int, int]]]) -> int:
    """Returns the first axis in `choices` whose parts are nearly as even as those of any other."""
    shares = {
        axis: max(length for _, length in spans) / sum(length for _, length in spans)
        for axis, spans in choices.items()
    }
    return next(axis for axis, share in shares.items() if share <= 1.15 * min(shares.values()))


def _of_element_loop(loop: ElementLoop, cores: int, after: Builder) -> Stage:
    """Cuts `loop` among the cores, or returns [] if it cannot be cut.

    The statements that add up the cores' partial sums go to `after`.
    """

    def can_cut(axis: int) -> bool:
        return all(each.target.strides[axis] or each.combine == "add" for each in loop.assignments)

    last = len(loop.shape) - 1
    choices = {
        axis: _spans(length, cores, _COLUMNS if axis == last else 1)
        for axis, length in enumerate(loop.shape)
        if can_cut(axis)
    }
    if not choices or any(view.indices for view in loop.writes):
        return []
    axis, stage = _most_even(choices), []
    for core, (start, length) in enumerate(choices[axis]):
        part = _narrowed(loop, axis, start, length)
        shape, before, assignments = part.shape, Builder(), []
        for each in part.assignments:
            if core and not each.target.strides[axis]:
                sizes = [
                    n if stride else 1 for n, stride in zip(shape, each.target.strides, strict=True)
                ]
                total = each.target.strided(sizes, each.target.strides)
                own = before.assign(before.empty(sizes, total.dtype), 0)
                after.assign(total, own, "add")
                each = each._replace(target=own.expand(shape))
            assignments.append(each)
        stage.append([*before.statements, ElementLoop(shape, tuple(assignments))])
    return stage


def _of_matmul(matmul: Matmul, cores: int) -> Stage:
    out, a, b, addend = matmul.out, matmul.a, matmul.b, matmul.addend
    items, rows, columns = 0, 1, len(out.shape) - 1
    # Every core reads all of the operand that is not cut, so the larger one is cut.
    axes = (items, rows, columns) if a.size >= b.size else (items, columns, rows)
    choices = {n: _spans(out.shape[n], cores, 4 * _COLUMNS if n == columns else 1) for n in axes}
    axis = _most_even(choices)
    return [
        [
            replace(
                matmul,
                out=out.narrow(axis, *span),
                a=a if axis == columns else a.narrow(axis, *span),
                b=b if axis == rows else b.narrow(min(axis, 2), *span),
                addend=addend and addend.narrow(axis, *span),
            )
        ]
        for span in choices[axis]
    ]


def _of_block_loop(block_loop: BlockLoop, cores: int, after: Builder) -> Stage:
    """Gives each core a range of iterations. The additions of their totals go to `after`."""
    stage: Stage = []
    for first, count in _spans(block_loop.count, cores):
        part, before = replace(block_loop, count=count), Builder()
        if first:
            part = _from_iteration(part, first)
            for total, own in zip(block_loop.totals, part.totals, strict=True):
                after.assign(total, before.assign(own, 0), "add")
        stage.append([*before.statements, part])
    return stage


def _from_iteration(block_loop: BlockLoop, first: int) -> BlockLoop:
    """Returns the loop shifted to begin at iteration `first`, with its own scratch buffers and
    totals."""
    own: dict[Hashable, Hashable] = {}
    for view in (*block_loop.writes, *block_loop.totals):
        if not view.step:
            assert isinstance(view.memory, ScratchBuffer)
            own[view.memory] = ScratchBuffer(view.memory.nbytes)
    return block_loop.map(
        lambda v: replace(v, memory=own.get(v.memory, v.memory), offset=v.offset + first * v.step)
    )
