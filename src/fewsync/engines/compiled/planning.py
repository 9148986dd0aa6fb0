"""Plans a program: the kernels that each core calls, and the offset of each scratch buffer."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fewsync.engines.compiled.expressions import ScratchBuffer
from fewsync.engines.compiled.kernels.control import barrier_call
from fewsync.engines.compiled.kernels.loops import loop_call
from fewsync.engines.compiled.kernels.packing import matmul_calls
from fewsync.engines.compiled.kernels.transforms import transform_call
from fewsync.engines.compiled.kernels.transposes import transpose_call
from fewsync.engines.compiled.passes import optimised
from fewsync.engines.compiled.printing import as_text
from fewsync.engines.compiled.sharing import shared
from fewsync.engines.compiled.statements import (
    BlockLoop,
    Call,
    ElementLoop,
    Matmul,
    Statement,
    Transform,
)

logger = logging.getLogger("fewsync.compiler")

_SLACK = 64
"""The spare bytes after each scratch buffer, which a kernel's last vector may run into."""


class Calls(NamedTuple):
    """A list of calls that run in order, `iterations` times over."""

    calls: list[Call]
    iterations: int = 1


class Plan(NamedTuple):
    """The calls for each core, and the layout of the workspace.

    A plan is plain data. Nothing is compiled until a `Program` is made from it.
    """

    cores: list[list[Calls]]
    offsets: dict[Hashable, int]
    """The offset in bytes of each scratch buffer, in the workspace that the cores share."""
    workspace: int
    """The size of the workspace in bytes."""


def planned(statements: Sequence[Statement], cores: int = 1) -> Plan:
    """Optimises `statements`, shares them among `cores` cores, and returns the plan."""
    _log("lowered", statements)
    _log("optimised", statements := optimised(statements, cores))
    stages = shared(statements, cores)
    work: list[list[Calls]] = [[] for _ in range(cores)]
    uses: list[list[Hashable]] = []
    for stage, following in pairwise([*stages, []]):
        uses.append([])
        for own, part in zip(work, stage, strict=False):
            for each in part:
                own.append(
                    Calls(list(_calls(each)), each.count if isinstance(each, BlockLoop) else 1)
                )
                uses[-1] += [view.memory for call in own[-1].calls for view in call.operands]
        # While only the first core works, the others wait at the next barrier.
        if cores > 1 and not len(stage) == len(following) == 1:
            for own in work:
                own.append(Calls([barrier_call(cores)]))
    return Plan(work, *_allocated(uses))


def _log(stage: str, statements: Sequence[Statement]) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("fewsync: %s to\n%s", stage, as_text(statements))


def _calls(statement: Statement) -> Iterator[Call]:
    match statement:
        case BlockLoop(body=body):
            for each in body:
                yield from _calls(each)
        case Matmul():
            for each in matmul_calls(statement):
                yield from _calls(each)
        case Transform():
            yield transform_call(statement)
        case ElementLoop():
            yield transpose_call(statement) or loop_call(statement)
        case _:
            assert isinstance(statement, Call), "It should have been expanded."
            yield statement


def _allocated(uses: Sequence[Sequence[Hashable]]) -> tuple[dict[Hashable, int], int]:
    """Returns each scratch buffer's offset, and the size of the workspace in bytes.

    `uses` lists the memory that each stage touches. A buffer takes the first gap that is free for
    its whole lifetime, so that the program touches little memory.
    """
    last = {memory: number for number, memories in enumerate(uses) for memory in memories}
    offsets: dict[Hashable, int] = {}
    taken: list[tuple[int, int, int]] = []
    total = 0
    for number, memories in enumerate(uses):
        taken = [block for block in taken if block[2] >= number]
        for memory in memories:
            if isinstance(memory, ScratchBuffer) and memory not in offsets:
                start, size = 0, -(-memory.nbytes // 64) * 64 + _SLACK
                for begins, ends, _ in sorted(taken):
                    if begins - start >= size:
                        break
                    start = ends
                offsets[memory], total = start, max(total, start + size)
                taken.append((start, start + size, last[memory]))
    return offsets, total
