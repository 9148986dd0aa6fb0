"""The base class of update rules."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from fewsync.core.layers import WithLayout
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class Rule(WithLayout, ABC):
    """The base class of update rules, which turn each input vector into a direction to step in.

    A worker feeds its rule gradients, and steps `y -= lr * direction`. The server feeds its rule
    the workers' mean delta, and steps `x += server_lr * direction`. `fewsync.Composed` makes an
    algorithm from any two rules.

    Tensors are flat, with shape `[..., D]`. A rule reduces over the last axis only, so the same
    code steps one worker `[D]` or a stack of workers `[C, D]`. A value that is one number for each
    worker has shape `[..., 1]`.

    A rule that works by layer sets `needs_layout = True`. Its methods then find the `Layout` of
    their vectors in `self.layout`. To use such a rule in hooks of your own, or by hand, take the
    copy that `rule.with_layout(layout)` returns.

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
        """Returns the state before the first update, for parameters shaped like `x`."""
        return {}

    @abstractmethod
    def update(self, g: Tensor, state: State) -> Tensor:
        """Updates `state` from the input `g`, and returns the direction to step in.

        The rule may overwrite `g`, but must not keep a reference to it. The caller does not change
        the direction, so it may be a tensor of `state`.
        """

    def decays(self) -> dict[str, float]:
        """Returns the decay of each entry of the state that is a running sum, by name.

        The decay is the factor that each step multiplies the entry by, such as β2 for Adam's v.
        `LocalOptimizer` needs it to average that entry under `overlap`.
        """
        return {}

    def describe(self, state: State) -> dict[str, float]:
        """Returns statistics of the server's `state`, for the history of a run with diagnostics."""
        return {}
