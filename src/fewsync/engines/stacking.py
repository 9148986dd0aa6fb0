"""Checks that an algorithm treats each worker of a stack as it would treat that worker alone.

The algorithm's hooks are traced on one worker and on a small stack. Both traces must have the same
operations and numbers, and each operation must treat every row separately. ``g.norm()``, for
example, fails the check because it sums over all the rows.
"""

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
    *("zeros_like", "ones_like", "full_like", "empty_like"),
}


def check_stacks(algorithm: Algorithm, broadcast: Broadcast, round: Round) -> None:
    """Raises `NoGraph` if `algorithm` cannot run on a stack of workers."""
    workers = 3 if len(broadcast.x) == 2 else 2
    try:
        alone, stacked = (_traced(algorithm, broadcast, round, rows) for rows in ((), (workers,)))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise NoGraph(f"the algorithm fails on a stack ({first_line(error)})") from error
    ones, twos = ([op for op in t.operations if not op.is_view] for t in (alone, stacked))
    if len(ones) != len(twos) or str(alone.numbers) != str(stacked.numbers):
        raise NoGraph("the algorithm does something else on a stack of workers")
    for one, two in zip(ones, twos, strict=True):
        pairs = zip(leaves(one[:4]), leaves(two[:4]), strict=True)
        is_apart = _keeps_rows_apart(one) or _is_lookup(one, two)
        if not (is_apart and all(_match(a, b, workers) for a, b in pairs)):
            raise NoGraph(
                f"the algorithm mixes the workers of a stack in {one.target} (reduce over the "
                "last axis only)"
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


def _match(one: Any, two: Any, workers: int) -> bool:
    """Returns whether a stack's argument `two` corresponds to a single worker's `one`."""
    if not isinstance(one, Value):
        return bool(one == two)
    if two.shape == one.shape:  # All the workers share this tensor.
        return True
    return two.shape == (workers, *one.shape) and two.strides[1:] in (one.strides, (1,))


def _is_lookup(one: Operation, two: Operation) -> bool:
    """Returns whether workers index a table that they all share, as in ``rates[worker.client]``."""
    if one.target is not aten.index.Tensor or two.target is not aten.index.Tensor:
        return False
    return (
        len(one.args[1]) == len(one.args[0].shape) == 1 and one.args[0].shape == two.args[0].shape
    )


def _keeps_rows_apart(operation: Operation) -> bool:
    target = operation.target
    if torch.Tag.pointwise in target.tags or target._opname.rstrip("_") in _ROW_BY_ROW:
        return True
    names = [argument.name for argument in target._schema.arguments]
    defaults = {argument.name: argument.default_value for argument in target._schema.arguments}
    given = defaults | dict(zip(names, operation.args, strict=False)) | dict(operation.kwargs)
    return given.get("dim") in (-1, (-1,))
