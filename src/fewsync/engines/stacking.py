"""Checks that an algorithm treats each worker of a stack as it would treat that worker alone.

The algorithm's hooks are traced on one worker and on a small stack. Both traces must have the same
operations and numbers, and each operation must treat every row separately. ``g.norm()``, for
example, fails the check because it sums over all the rows.
"""

from itertools import count, zip_longest
from typing import Any

import torch

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.engines.trace import (
    NoGraph,
    Operation,
    Recorder,
    Trace,
    Value,
    aten,
    first_line,
    leaves,
)
from fewsync.rounds.client import Client, StandInGradient
from fewsync.rounds.facts import facts_for, with_facts
from fewsync.rounds.server import Broadcast

_ROW_BY_ROW = {
    *("copy", "fill", "zero", "clone", "_to_copy", "masked_fill", "where", "scalar_tensor"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "eye"),
    # These work on the last two axes.
    *("mm", "_linalg_svd", "_linalg_eigh", "linalg_qr"),
}
_ON_A_STACK = {aten.mm.default: aten.bmm.default}


def check_stacks(algorithm: Algorithm, broadcast: Broadcast, round: Round) -> None:
    """Raises `NoGraph` if `algorithm` cannot run on a stack of workers."""
    # No other axis may have the stack's length, or it could be mistaken for the stack's axis.
    lengths = {len(broadcast.x), *(length for shape in round.layout.shapes for length in shape)}
    workers = next(number for number in count(2) if number not in lengths)
    try:
        alone, stacked = (_traced(algorithm, broadcast, round, rows) for rows in ((), (workers,)))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise NoGraph(f"the algorithm fails on a stack ({first_line(error)})") from error
    ones, twos = ([op for op in t.operations if not op.is_view] for t in (alone, stacked))
    if len(ones) != len(twos) or str(alone.numbers) != str(stacked.numbers):
        raise NoGraph("the algorithm does something else on a stack of workers")
    for one, two in zip(ones, twos, strict=True):
        if not _is_row_by_row(one, two, workers):
            raise NoGraph(
                f"the algorithm mixes the workers of a stack in {one.target} (count axes from "
                "the end, and leave the first one alone)"
            )


def _traced(algorithm: Algorithm, sent: Broadcast, round: Round, rows: tuple[int, ...]) -> Trace:
    x, recorder = sent.x, Recorder()
    y, g = x.new_zeros(2, *rows, len(x)).unbind()
    memory = {n: v.expand(*rows, *v.shape).clone() for n, v in algorithm.init_memory(x).items()}
    round = with_facts(round, facts_for(algorithm, y))
    for tensor in (x, y, *sent.received.values(), *memory.values(), *round.facts.values()):
        recorder.input(tensor)
    with recorder.recording():
        client = Client.start(algorithm, sent._replace(buffers={}), y, memory, round)
        for _ in range(min(2, algorithm.step_limit(round) or 2)):
            client.step(StandInGradient(g.copy_))
        client.finish({})
    return recorder.trace


def _is_row_by_row(one: Operation, two: Operation, workers: int) -> bool:
    """Returns whether the stack's operation `two` does to each row what `one` does to a worker."""
    target, name = one.target, one.target._opname.rstrip("_")
    if two.target not in (target, _ON_A_STACK.get(target)):
        return False
    ones, twos = _arguments(one), _arguments(two)
    is_apart = torch.Tag.pointwise in target.tags or name in _ROW_BY_ROW or _is_lookup(one, two)
    if "dim" not in ones and not is_apart:
        return False
    values = (leaves((*each.values(), op.results)) for each, op in ((ones, one), (twos, two)))
    return all(_match(a, b, workers) for a, b in zip_longest(*values))


def _is_lookup(one: Operation, two: Operation) -> bool:
    """Returns whether workers index a table that they all share, as in ``rates[worker.client]``."""
    if one.target is not aten.index.Tensor:
        return False
    table = one.args[0].shape
    return len(one.args[1]) == len(table) == 1 and table == two.args[0].shape


def _arguments(operation: Operation) -> dict[str, Any]:
    """Returns an operation's arguments by name, with the axes in `dim` counted from the end.

    A single worker's tensor lacks the stack's first axis. So if the two name the same axes from the
    end, that first axis is not among them.
    """
    schema = operation.target._schema.arguments
    given = {argument.name: argument.default_value for argument in schema}
    given |= dict(zip(given, operation.args, strict=False)) | dict(operation.kwargs)
    if "dim" in given:
        rank, dim = len(operation.operands[0].shape), given["dim"]
        axes = [dim] if isinstance(dim, int) else dim or range(rank)  # None stands for all axes.
        given["dim"] = frozenset(axis % rank - rank for axis in axes if rank)
    return given


def _match(one: Any, two: Any, workers: int) -> bool:
    """Returns whether a stack's argument `two` corresponds to a single worker's `one`."""
    if not (isinstance(one, Value) and isinstance(two, Value)):
        return bool(one == two)
    if two.shape == one.shape:  # All the workers share this tensor.
        return True
    if two.shape != (workers, *one.shape):
        return False
    strides = zip(one.shape, one.strides, two.strides[1:], strict=True)
    return two.strides[1:] == (1,) or all(a == b or length == 1 for length, a, b in strides)
