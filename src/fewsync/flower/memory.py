"""A client's memory between its rounds, kept in Flower's `Context.state`.

A client cannot tell whether its update was used: the reply may have been late or left out. So it
keeps its memory from both before and after a round, and the next instructions say which to use.
Otherwise SCAFFOLD's control variates would part from the server's for good.
"""

import torch
from flwr.app import Context

from fewsync.core.state import State
from fewsync.flower.protocol import LATEST, Instructions
from fewsync.flower.records import from_record, to_record

_PREFIX, _POOL = "fewsync.memory.", "fewsync.pool"


def _number_in_force(context: Context, instructions: Instructions) -> int:
    """The `Instructions.number` of the memory to go on from, or 0."""
    if instructions.last_used != LATEST:
        return instructions.last_used
    kept = (key.removeprefix(_PREFIX) for key in context.state if key.startswith(_PREFIX))
    return max(map(int, kept), default=0)


def has_memory(context: Context, instructions: Instructions) -> bool:
    return f"{_PREFIX}{_number_in_force(context, instructions)}" in context.state


def is_lost(context: Context, instructions: Instructions) -> bool:
    """Whether the server has used an update of this node's, of which the node has no memory."""
    return instructions.last_used > 0 and not has_memory(context, instructions)


def load_memory(
    context: Context, instructions: Instructions, device: torch.device
) -> tuple[State, int] | None:
    """Return the memory in force and the `Instructions.pool` that it was made under, if any."""
    key = f"{_PREFIX}{_number_in_force(context, instructions)}"
    if key not in context.state:
        return None
    memory = from_record(context.state.array_records[key])
    pool = int(memory.pop(_POOL, 0))
    return {name: value.to(device) for name, value in memory.items()}, pool


def save_memory(context: Context, instructions: Instructions, memory: State) -> None:
    in_force = f"{_PREFIX}{_number_in_force(context, instructions)}"
    for key in list(context.state):
        if key.startswith(_PREFIX) and key != in_force:
            del context.state[key]
    if memory:
        pool = {_POOL: torch.tensor(instructions.pool)}
        context.state[f"{_PREFIX}{instructions.number}"] = to_record(memory | pool)
