"""A client's memory between its rounds, kept in Flower's `Context.state`.

A client cannot tell whether its update was used: the reply may have been late or left out. So it
keeps its memory from both before and after a round, and the next task says which one stands.
Otherwise SCAFFOLD's control variates would part from the server's for good.
"""

import torch
from flwr.app import Context

from fewsync.core.state import State
from fewsync.flower.protocol import LATEST, Task, logger
from fewsync.flower.records import from_record, to_record

_PREFIX = "fewsync.memory."


def _standing(context: Context, task: Task) -> int:
    """The `Task.number` of the memory to go on from, or 0."""
    if task.last_used != LATEST:
        return task.last_used
    kept = (key.removeprefix(_PREFIX) for key in context.state if key.startswith(_PREFIX))
    return max(map(int, kept), default=0)


def recall(context: Context, task: Task, fresh: State, device: torch.device) -> State:
    if not fresh or not (number := _standing(context, task)):
        return fresh
    record = context.state.array_records.get(f"{_PREFIX}{number}")
    if record is None:
        logger.warning("fewsync: this node has lost its memory of earlier rounds, and starts anew.")
        return fresh
    return {name: value.to(device) for name, value in from_record(record).items()}


def remember(context: Context, task: Task, memory: State) -> None:
    standing = f"{_PREFIX}{_standing(context, task)}"
    for key in list(context.state):
        if key.startswith(_PREFIX) and key != standing:
            del context.state[key]
    if memory:
        context.state[f"{_PREFIX}{task.number}"] = to_record(memory)
