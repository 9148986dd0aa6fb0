"""Everything that a run carries from one round to the next."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fewsync.core.state import State
from fewsync.simulation.schedule import Flight


class Weights(NamedTuple):
    x: Tensor
    buffers: State


class Version(NamedTuple):
    """What the server sent out in one round."""

    weights: Weights
    received: State
    steps: int
    """The server's steps until then."""


@dataclass(frozen=True)
class RunState:
    """Nothing in it is ever changed in place. A round makes a new one, so an interrupt at any
    moment finds a whole state to save."""

    weights: Weights
    server: State
    round: int = 0
    steps: int = 0
    """Fewer than the rounds, if some had no usable update."""
    memories: dict[int, State] = field(default_factory=dict)
    """The state of each client that has any, on the rank that owns it."""
    flights: tuple[Flight, ...] = ()
    versions: dict[int, Version] = field(default_factory=dict)
    """What the flights started from, by round."""
    clock: float = 0.0
    failures: int = 0
    """Rounds in a row whose every update was non-finite."""
    best: Weights | None = None
    """The model with the lowest validation loss, kept for early stopping."""
