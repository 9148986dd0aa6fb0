"""A client's memory between its rounds, kept in Flower's `Context.state`.

A client cannot tell whether its update was used: the reply may have been late or left out. So it
keeps its memory from both before and after a round, and the next task says which one stands.
Otherwise SCAFFOLD's control variates would part from the server's for good.
"""

from flwr.app import Context
from torch import Tensor

from fewsync.algorithms.interface import Algorithm
from fewsync.core.state import State
from fewsync.flower.protocol import Task, logger
from fewsync.flower.records import from_record, to_record

_PREFIX = "fewsync.memory."


def recall(context: Context, task: Task, algorithm: Algorithm, x: Tensor) -> State:
    fresh = algorithm.init_memory(x)
    if not fresh or not task.last_used:
        return fresh
    record = context.state.array_records.get(f"{_PREFIX}{task.last_used}")
    if record is None:
        logger.warning("fewsync: this node has lost its memory of earlier rounds, and starts anew.")
        return fresh
    return {name: value.to(x.device) for name, value in from_record(record).items()}


def remember(context: Context, task: Task, memory: State) -> None:
    for key in list(context.state):
        if key.startswith(_PREFIX) and key != f"{_PREFIX}{task.last_used}":
            del context.state[key]
    if memory:
        context.state[f"{_PREFIX}{task.number}"] = to_record(memory)
