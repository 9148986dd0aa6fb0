"""A run's state as named tensors and JSON, which is what a safetensors file holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fewsync.core.state import State, prefixed, under
from fewsync.simulation.schedule import Flight
from fewsync.simulation.state import RunState, Version, Weights


def pack(state: RunState) -> tuple[State, dict[str, Any]]:
    tensors = _weights("model", state.weights) | prefixed("server", state.server)
    if state.best is not None:
        tensors |= _weights("best", state.best)
    for sent_in, version in state.versions.items():
        tensors |= _weights(f"version/{sent_in}", version.weights)
        tensors |= prefixed(f"version/{sent_in}/received", version.received)
    # One tensor for each name, because a file's header could not list a million clients.
    for name in {name for memory in state.memories.values() for name in memory}:
        owners = [client for client, memory in state.memories.items() if name in memory]
        tensors[f"owners/{name}"] = torch.tensor(owners)
        tensors[f"clients/{name}"] = torch.stack([state.memories[c][name].cpu() for c in owners])
    return tensors, {
        "round": state.round,
        "steps": state.steps,
        "flights": state.flights,
        "versions": [[sent_in, version.steps] for sent_in, version in state.versions.items()],
        "clock": state.clock,
        "failures": state.failures,
    }


def unpack(tensors: State, fields: Mapping[str, Any]) -> RunState:
    def weights(prefix: str) -> Weights:
        return Weights(tensors[f"{prefix}/x"], under(f"{prefix}/buffers", tensors))

    memories: dict[int, State] = {}
    for name, owners in under("owners", tensors).items():
        for client, value in zip(owners.tolist(), tensors[f"clients/{name}"], strict=True):
            memories.setdefault(client, {})[name] = value.clone()
    versions = {
        n: Version(weights(f"version/{n}"), under(f"version/{n}/received", tensors), steps)
        for n, steps in fields["versions"]
    }
    return RunState(
        weights=weights("model"),
        server=under("server", tensors),
        round=fields["round"],
        steps=fields["steps"],
        memories=memories,
        flights=tuple(Flight(*flight) for flight in fields["flights"]),
        versions=versions,
        clock=fields["clock"],
        failures=fields["failures"],
        best=weights("best") if "best/x" in tensors else None,
    )


def _weights(prefix: str, weights: Weights) -> dict[str, Tensor]:
    return {f"{prefix}/x": weights.x} | prefixed(f"{prefix}/buffers", weights.buffers)
