"""The server's side of a round: its state, its broadcast and its step."""

from collections import UserDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Round, Upload, overrides
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.core.buffers import changed_buffers
from fewsync.core.layout import Layout
from fewsync.core.state import State, size_in_bytes, under
from fewsync.rounds.aggregate import Update, is_finite

FAILURES_TO_STOP = 5
"""A driver stops after this many rounds in a row without a finite step."""


def diverged(rounds: int = FAILURES_TO_STOP) -> str:
    """Returns the error message for this many `rounds` in a row without a finite update."""
    count = "the last round" if rounds == 1 else f"{rounds} rounds in a row"
    return (
        f"{count} gave only NaN or infinite updates. The likely cause is a learning rate that is "
        "too high, or NaN in the data; lower lr or server_lr, or set clip_norm. The last finite "
        "model is kept."
    )


class Broadcast(NamedTuple):
    """The model and state from which a client starts its round. Clients must not change them."""

    x: Tensor
    buffers: State
    received: State
    """What the algorithm sends besides the model."""
    clip: Tensor | None = None
    """In a private simulation, the bound on an upload's norm. It does not count in `nbytes`."""

    @property
    def nbytes(self) -> int:
        return self.x.nbytes + size_in_bytes(self.buffers) + size_in_bytes(self.received)


class _CopyOnRead(UserDict[str, Tensor]):
    """A copy of a state that clones each tensor when it is first read, since it may then change."""

    def __init__(self, original: State) -> None:
        self.data, self._original = dict(original), original

    def __getitem__(self, name: str) -> Tensor:
        if self.data[name] is self._original.get(name):
            self.data[name] = self.data[name].clone()
        return self.data[name]

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}


@dataclass(frozen=True)
class Server:
    """The server's model and state. A step returns a new `Server`, which a driver may discard."""

    algorithm: Algorithm
    layout: Layout
    x: Tensor
    buffers: State
    state: State
    steps: int = 0
    frozen: frozenset[str] = frozenset()
    """The entries of `buffers` that are frozen weights, which only the server changes.

    They are not broadcast, because all the clients of a simulation share one copy of them.
    """

    @classmethod
    def start(cls, algorithm: Algorithm, layout: Layout, x: Tensor, buffers: State) -> Self:
        return cls(algorithm, layout, x, buffers, algorithm.init_server(x))

    def broadcast(self, round: Round) -> Broadcast:
        buffers = {name: b for name, b in self.buffers.items() if name not in self.frozen}
        return Broadcast(self.x, buffers, self.algorithm.broadcast(self.state, round))

    def step(self, mean: Update, round: Round, uploads: Sequence[Upload] = ()) -> "Server | None":
        """Returns the server after a step on `mean`, or None if the result is not finite.

        An algorithm that takes single `uploads` steps on those, and `mean` then holds only the
        buffers' changes. The step may overwrite or keep the tensors of both.
        """
        if uploads:
            stepped = self._step_on_uploads(uploads, mean, round)
        else:
            stepped = self.unchecked_step(mean, round)
        new = (value for name, value in stepped.state.items() if value is not self.state.get(name))
        return stepped if is_finite([stepped.x, *new]) else None

    def _step_on_uploads(self, uploads: Sequence[Upload], mean: Update, round: Round) -> "Server":
        # The state may have an entry for every client, of which a step reads only the cohort's.
        x, state = self.x.clone(), _CopyOnRead(self.state)
        in_order = sorted(uploads, key=lambda upload: upload.client)
        self.algorithm.apply_uploads(x, cast(State, state), in_order, round)
        buffers = changed_buffers(self.buffers, under("buffer", mean))
        return replace(self, x=x, buffers=buffers, state=state.data, steps=self.steps + 1)

    def unchecked_step(self, mean: Update, round: Round) -> "Server":
        """Returns the server after a step on `mean`, even if the result is not finite.

        When one tensor holds many runs, a run that diverges must not stop the others.
        """
        x, upload = self.x.clone(), under("upload", mean)
        # State that `apply` replaces is not cloned, which lowers peak memory.
        replaced = () if overrides(self.algorithm, LocalSteps, "apply") else upload
        state = {
            name: value if name.startswith("worker/") and name in replaced else value.clone()
            for name, value in self.state.items()
        }
        self.algorithm.apply(x, state, upload, round)
        buffers = changed_buffers(self.buffers, under("buffer", mean))
        return replace(self, x=x, buffers=buffers, state=state, steps=self.steps + 1)
