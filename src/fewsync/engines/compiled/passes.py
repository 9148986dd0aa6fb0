"""The optimisation passes, which turn lowered statements into fewer and faster ones."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from fewsync.engines.compiled.convolutions import expanded
from fewsync.engines.compiled.convolutions.fusion import fused_with_pools
from fewsync.engines.compiled.expressions import ScratchBuffer, View, dense_strides
from fewsync.engines.compiled.statements import (
    Assignment,
    BlockLoop,
    ElementLoop,
    Statement,
    collapsed,
    conflict,
    is_vector,
)

_REACH = 8
"""The most statements that a loop may move past, in order to fuse with an earlier loop."""
_MAX_ASSIGNMENTS = 40


def optimised(statements: Sequence[Statement], cores: int = 1) -> list[Statement]:
    """Runs the passes, and returns equivalent statements that all have kernels."""
    needed = _pruned(expanded(_pruned(fused_with_pools(statements), set()), cores), set())
    return _pruned(_fused(needed), set())


def _fused(statements: Sequence[Statement]) -> list[Statement]:
    """Returns `statements` with element loops fused wherever that is safe and useful."""
    done: list[Statement] = []
    for statement in statements:
        if isinstance(statement, BlockLoop):
            done.append(replace(statement, body=_fused(statement.body)))
        elif isinstance(statement, ElementLoop):
            _place(statement, done)
        else:
            done.append(statement)
    return done


def _place(loop: ElementLoop, done: list[Statement]) -> None:
    """Adds `loop` to `done`, fusing it with a recent loop if it can safely move up to that loop."""
    position = len(done)
    while position > max(0, len(done) - _REACH):
        other = done[position - 1]
        if isinstance(other, ElementLoop) and (joined := _joined(other, loop)):
            # The joined loop has more operands, so it may now share one with an earlier loop.
            later, done[position - 1 :] = done[position:], []
            _place(joined, done)
            done += later
            return
        if conflict(other, loop):
            break
        position -= 1
    # Scalar loops and fills move up as far as they can, so that they do not separate two large
    # loops that could be fused.
    done.insert(position if not loop.shape or not loop.reads else len(done), loop)


def _joined(first: ElementLoop, second: ElementLoop) -> ElementLoop | None:
    """Returns one loop that does the work of both, or None if they should not be fused.

    Fusing is safe only if every element still reads the same values as before.
    """
    if math.prod(first.shape) != math.prod(second.shape):
        return None
    if len(first.assignments) + len(second.assignments) > _MAX_ASSIGNMENTS:
        return None
    if first.shape != second.shape:
        if len((flat := collapsed(second)).shape) == 1:
            second = _spread(flat, first.shape)
        elif len((flat := collapsed(first)).shape) == 1:
            first = _spread(flat, second.shape)
        else:
            return None
    # Fusing a vectorised loop with a scalar loop would make both scalar.
    if is_vector(first) != is_vector(second):
        return None
    is_related = False
    for one, other in ((first, second), (second, first)):
        positions = [i.positions for view in (*other.reads, *other.writes) for i in view.indices]
        for written in one.writes:
            for view in (*other.reads, *other.writes):
                if written.overlaps(view):
                    if written != view or view.indices or 0 in view.strides or view in positions:
                        return None
                    is_related = True
    # Fuse only loops that share an operand. Fusing others saves no memory traffic.
    # A scalar that both broadcast, such as the learning rate, does not count.
    common = set(first.reads) & set(second.reads)
    if is_related or any(any(view.strides) or not view.shape for view in common):
        return ElementLoop(first.shape, first.assignments + second.assignments)
    return None


def _spread(flat: ElementLoop, shape: tuple[int, ...]) -> ElementLoop:
    """Reshapes a loop with one axis to `shape`."""
    steps = dense_strides(shape)
    return flat.map(lambda v: v.strided(shape, [v.strides[0] * step for step in steps]))


def _pruned(statements: Sequence[Statement], live: set[Hashable]) -> list[Statement]:
    """Returns `statements` without those whose results are never read.

    `live` holds the memory that is read after the statements, and is updated to include what they
    read. A value that is read only inside its own loop is kept in a register, and not stored.
    """

    def is_live(view: View) -> bool:
        return view.memory in live or not isinstance(view.memory, ScratchBuffer)

    kept: list[Statement] = []
    for statement in reversed(statements):
        if isinstance(statement, BlockLoop):
            statement = replace(statement, body=_pruned(statement.body, live))
        elif isinstance(statement, ElementLoop):
            needed: list[Assignment] = []
            for each in reversed(statement.assignments):
                is_read = any(each.target in later.reads() for later in needed)
                is_replaced = any(each.target == later.target for later in needed)
                if is_read or is_live(each.target):
                    is_stored = is_live(each.target) and not is_replaced
                    needed.insert(0, each._replace(is_stored=is_stored))
            statement = ElementLoop(statement.shape, tuple(needed))
        if any(map(is_live, statement.writes)):
            kept.append(statement)
            live |= {view.memory for view in _read_from_memory(statement)}
    return kept[::-1]


def _read_from_memory(statement: Statement) -> list[View]:
    """Returns the views that `statement` reads, except those that a loop computes itself."""
    if isinstance(statement, BlockLoop):
        return [view for each in statement.body for view in _read_from_memory(each)]
    if not isinstance(statement, ElementLoop):
        return list(statement.reads)
    found, assigned = [], set()
    for each in statement.assignments:
        found += [view for view in each.reads() if view not in assigned]
        assigned.add(each.target)
    return found
