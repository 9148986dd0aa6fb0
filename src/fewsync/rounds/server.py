"""The server: what it holds, what it sends, and its step."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Round, blame_hidden_hook, overrides
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.core.buffers import changed_buffers
from fewsync.core.state import State, size_in_bytes, under
from fewsync.rounds.aggregate import Update, is_finite

FAILURES_TO_STOP = 5
"""Rounds in a row with no finite step, after which a driver gives up."""


def diverged(rounds: int = FAILURES_TO_STOP) -> str:
    """Returns the message for so many `rounds` in a row without a finite update."""
    count = "the last round" if rounds == 1 else f"{rounds} rounds in a row"
    return (
        f"{count} gave only NaN or infinite updates. The likely cause is a learning rate that is "
        "too high, or NaN in the data; lower lr or server_lr, or set clip_norm. The last finite "
        "model is kept."
    )


CLIP = "privacy/clip"
"""In `Broadcast.received`: the bound on an upload's norm. The algorithm does not see it."""


class Broadcast(NamedTuple):
    """What a client starts its round from. Read only."""

    x: Tensor
    buffers: State
    received: State
    """What the algorithm sends besides the model."""

    @property
    def nbytes(self) -> int:
        return self.x.nbytes + size_in_bytes(self.buffers) + size_in_bytes(self.received)


@dataclass(frozen=True)
class Server:
    """Never changed in place. A step makes a new one, which a driver may commit, or not."""

    algorithm: Algorithm
    x: Tensor
    buffers: State
    state: State
    steps: int = 0

    @classmethod
    def start(cls, algorithm: Algorithm, x: Tensor, buffers: State) -> Self:
        return cls(algorithm, x, buffers, algorithm.init_server(x))

    def broadcast(self, round: Round) -> Broadcast:
        return Broadcast(self.x, self.buffers, self.algorithm.broadcast(self.state, round))

    def step(self, mean: Update, round: Round) -> "Server | None":
        """The server after its step on `mean`, which it takes over, or None if not finite."""
        stepped = self.unchecked_step(mean, round)
        return stepped if is_finite([stepped.x, *stepped.state.values()]) else None

    def unchecked_step(self, mean: Update, round: Round) -> "Server":
        """For many runs in one tensor, where one that diverges must not stop the others."""
        x, upload = self.x.clone(), under("upload", mean)
        # State that `apply` overwrites is not cloned, which lowers the peak of memory.
        replaced = () if overrides(self.algorithm, LocalSteps, "apply") else upload
        state = {
            name: value if name.startswith("worker/") and name in replaced else value.clone()
            for name, value in self.state.items()
        }
        try:
            self.algorithm.apply(x, state, upload, round)
        except TypeError as error:
            blame_hidden_hook(self.algorithm, error)
            raise
        buffers = changed_buffers(self.buffers, under("buffer", mean))
        return Server(self.algorithm, x, buffers, state, self.steps + 1)
