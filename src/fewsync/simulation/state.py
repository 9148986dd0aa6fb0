"""Everything that a run carries from one round to the next, and its form in a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fewsync.core.state import State, prefixed, under
from fewsync.rounds.server import Broadcast, Server
from fewsync.simulation.schedule import Pending

Changes: TypeAlias = tuple[State, dict[str, Any]]
"""What callbacks have changed besides the weights, as tensors and JSON."""


class Weights(NamedTuple):
    """A model's trainable parameters as one flat vector `x`, and its buffers."""

    x: Tensor
    buffers: State


class Version(NamedTuple):
    """What the server sent out in one round."""

    broadcast: Broadcast
    steps: int
    """The number of steps that the server had taken by then."""


@dataclass(frozen=True)
class RunState:
    """The state of a run between two rounds.

    Nothing in it is changed in place. Each round makes a new state, so an interrupt at any moment
    finds a consistent state to save.
    """

    server: Server
    round: int = 0
    memories: dict[int, State] = field(default_factory=dict)
    """The state of each client that has any, on the rank that owns it."""
    pending: tuple[Pending, ...] = ()
    versions: dict[int, Version] = field(default_factory=dict)
    """The models that the pending clients were sent, by round."""
    clock: float = 0.0
    failures: int = 0
    """The number of rounds in a row without a finite update."""
    best: Weights | None = None
    """The model with the lowest validation loss, kept for early stopping."""
    clip: float | None = None
    """Under privacy, the bound on the next round's uploads."""
    changes: Changes | None = None
    losses: Tensor | None = None
    """Each client's last reported loss, on the CPU. It is kept only if the sampler can see it."""
    owed: Tensor | None = None
    """Under the LoRA rule "fedex", how many products B·A each client has yet to add to its W₀."""

    @property
    def weights(self) -> Weights:
        return Weights(self.server.x, self.server.buffers)


def pack(state: RunState) -> tuple[State, dict[str, Any]]:
    """Converts `state` into named tensors and JSON, which a safetensors file can hold."""
    tensors = _named("model", *state.weights) | prefixed("server", state.server.state)
    if state.best is not None:
        tensors |= _named("best", *state.best)
    if state.losses is not None:
        tensors["losses"] = state.losses
    if state.owed is not None:
        tensors["owed"] = state.owed
    for sent_in, ((x, buffers, received, _), _) in state.versions.items():
        tensors |= _named(f"version/{sent_in}", x, buffers)
        tensors |= prefixed(f"version/{sent_in}/received", received)
    # One tensor for each name, because a file's header could not list a million clients.
    for name in {name for memory in state.memories.values() for name in memory}:
        owners = [client for client, memory in state.memories.items() if name in memory]
        tensors[f"owners/{name}"] = torch.tensor(owners)
        tensors[f"clients/{name}"] = torch.stack([state.memories[c][name].cpu() for c in owners])
    optional: dict[str, Any] = {} if state.clip is None else {"clip": state.clip}
    if state.changes is not None:
        tensors |= prefixed("changes", state.changes[0])
        optional["changes"] = state.changes[1]
    return tensors, {
        "round": state.round,
        "steps": state.server.steps,
        "flights": state.pending,
        "versions": [[sent_in, version.steps] for sent_in, version in state.versions.items()],
        "clock": state.clock,
        "failures": state.failures,
    } | optional


def unpack(tensors: State, fields: Mapping[str, Any], initial: Server) -> RunState:
    """Rebuilds the state that `pack` converted. `initial` is the server before round 1."""

    def weights(prefix: str) -> Weights:
        buffers = initial.buffers | under(f"{prefix}/buffers", tensors)
        return Weights(tensors[f"{prefix}/x"], buffers)

    memories: dict[int, State] = {}
    for name, owners in under("owners", tensors).items():
        for client, value in zip(owners.tolist(), tensors[f"clients/{name}"], strict=True):
            memories.setdefault(client, {})[name] = value.clone()
    versions = {
        n: Version(Broadcast(*weights(f"version/{n}"), under(f"version/{n}/received", tensors)), at)
        for n, at in fields["versions"]
    }
    x, buffers = weights("model")
    own = under("server", tensors)
    return RunState(
        server=replace(initial, x=x, buffers=buffers, state=own, steps=fields["steps"]),
        round=fields["round"],
        memories=memories,
        pending=tuple(Pending(*one) for one in fields["flights"]),
        versions=versions,
        clock=fields["clock"],
        failures=fields["failures"],
        best=weights("best") if "best/x" in tensors else None,
        clip=fields.get("clip"),
        losses=tensors["losses"].cpu() if "losses" in tensors else None,
        changes=(under("changes", tensors), fields["changes"]) if "changes" in fields else None,
        owed=tensors.get("owed"),
    )


def _named(prefix: str, x: Tensor, buffers: State) -> State:
    return {f"{prefix}/x": x} | prefixed(f"{prefix}/buffers", buffers)
