"""A client's memory between its rounds, kept in Flower's `Context.state`.

A client cannot tell whether its update was used, since the reply may have been late or left out. So
it keeps its memory from both before and after a round, and the server's next instructions say which
to use. Otherwise SCAFFOLD's control variates would differ from the server's for good.
"""

from typing import NamedTuple

import torch
from flwr.app import Context

from fewsync.core.state import State, prefixed, under
from fewsync.flower.protocol import LATEST, Instructions
from fewsync.flower.records import from_record, to_record

_PREFIX = "fewsync.memory."
"""The start of a record's key in `Context.state`, which ends with the round's number."""


class NodeMemory(NamedTuple):
    """Everything that a node keeps from one round to the next."""

    algorithm: State
    """The algorithm's `Worker.memory`."""
    buffers: State
    """The node's personal buffers."""
    statistics: State
    """BatchNorm's statistics for the node's own model, under an algorithm such as Ditto."""
    pool: int
    """The `Instructions.pool` of the round that left this memory."""


def _number_in_force(context: Context, instructions: Instructions) -> int:
    """Returns the `Instructions.number` of the memory to continue from, or 0 if there is none."""
    if instructions.last_used != LATEST:
        return instructions.last_used
    kept = (key.removeprefix(_PREFIX) for key in context.state if key.startswith(_PREFIX))
    return max(map(int, kept), default=0)


def has_memory(context: Context, instructions: Instructions) -> bool:
    return f"{_PREFIX}{_number_in_force(context, instructions)}" in context.state


def is_lost(context: Context, instructions: Instructions) -> bool:
    """Returns whether the server has used an update from this node whose memory is now missing."""
    return instructions.last_used > 0 and not has_memory(context, instructions)


def load_memory(
    context: Context, instructions: Instructions, device: torch.device
) -> NodeMemory | None:
    """Returns the memory to continue from, or None if there is none."""
    key = f"{_PREFIX}{_number_in_force(context, instructions)}"
    if key not in context.state:
        return None
    tensors = {n: v.to(device) for n, v in from_record(context.state.array_records[key]).items()}
    parts = (under(part, tensors) for part in ("algorithm", "buffers", "statistics"))
    return NodeMemory._make([*parts, int(tensors["pool"])])


def save_memory(context: Context, instructions: Instructions, memory: NodeMemory) -> None:
    """Stores the new `memory`, and deletes all older ones but the one this round started from."""
    in_force = f"{_PREFIX}{_number_in_force(context, instructions)}"
    for key in list(context.state):
        if key.startswith(_PREFIX) and key != in_force:
            del context.state[key]
    tensors = prefixed("algorithm", memory.algorithm) | prefixed("buffers", memory.buffers)
    if tensors := tensors | prefixed("statistics", memory.statistics):
        tensors["pool"] = torch.tensor(memory.pool)
        context.state[f"{_PREFIX}{instructions.number}"] = to_record(tensors)
