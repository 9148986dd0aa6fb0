"""What a rule is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from fewsync.core.settings import Settings
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class Rule(Settings, ABC):
    """The base of every rule, which turns a stream of vectors into a stream of directions.

    A worker feeds it gradients and steps `y -= lr * direction`. The server feeds it the workers'
    mean change and steps `x += server_lr * direction`. `fewsync.Composed` makes an algorithm of any
    two.

    Tensors are flat, `[..., D]`. A rule reduces over the last axis only, so the same code steps one
    worker `[D]` or a stack of them `[C, D]`. A per-worker scalar is `[..., 1]`.

    Examples:
        >>> import torch, fewsync
        >>> class Sign(fewsync.rules.Rule):
        ...     def update(self, g, state):
        ...         return g.sign_()
        >>> Sign().update(torch.tensor([0.5, -2.0]), {})
        tensor([ 1., -1.])
        >>> algorithm = fewsync.Composed(server=Sign(), server_lr=0.01)
    """

    def init(self, x: Tensor) -> State:
        """The state before the first update, for parameters shaped like `x`."""
        return {}

    @abstractmethod
    def update(self, g: Tensor, state: State) -> Tensor:
        """Advance `state` and return the direction, which the caller only reads.

        `g` is scratch space: the rule may overwrite it, and must not keep it.
        """

    def decays(self) -> dict[str, float]:
        """The entries of the state that are running sums, and what each step multiplies them by."""
        return {}

    def describe(self, state: State) -> dict[str, float]:
        """Figures about a server's `state` for the history, when diagnostics are asked for."""
        return {}
