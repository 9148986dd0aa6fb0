"""A client's memory between its rounds, kept in Flower's `Context.state`.

A client cannot tell whether its update was used: the reply may have been late or left out. So it
keeps its memory from both before and after a round, and the next instructions say which to use.
Otherwise SCAFFOLD's control variates would part from the server's for good.
"""

import torch
from flwr.app import Context

from fewsync.core.state import State
from fewsync.flower.protocol import LATEST, Instructions, logger
from fewsync.flower.records import from_record, to_record

_PREFIX = "fewsync.memory."


def _number_in_force(context: Context, instructions: Instructions) -> int:
    """The `Instructions.number` of the memory to go on from, or 0."""
    if instructions.last_used != LATEST:
        return instructions.last_used
    kept = (key.removeprefix(_PREFIX) for key in context.state if key.startswith(_PREFIX))
    return max(map(int, kept), default=0)


def load_memory(
    context: Context, instructions: Instructions, fresh: State, device: torch.device
) -> State:
    if not fresh or not (number := _number_in_force(context, instructions)):
        return fresh
    record = context.state.array_records.get(f"{_PREFIX}{number}")
    if record is None:
        logger.warning("fewsync: this node has lost its memory of earlier rounds, and starts anew.")
        return fresh
    return {name: value.to(device) for name, value in from_record(record).items()}


def save_memory(context: Context, instructions: Instructions, memory: State) -> None:
    in_force = f"{_PREFIX}{_number_in_force(context, instructions)}"
    for key in list(context.state):
        if key.startswith(_PREFIX) and key != in_force:
            del context.state[key]
    if memory:
        context.state[f"{_PREFIX}{instructions.number}"] = to_record(memory)
