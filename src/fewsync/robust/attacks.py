"""Hostile clients, for a simulation. They alter labels or the parameters' change, and no more."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.core.settings import NonNegative, Range, Settings, checked


@dataclass(frozen=True)
class Attack(Settings):
    clients: Sequence[int]

    sees_others: ClassVar[bool] = False
    """Whether it is made from the honest clients' updates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.clients.tolist() if isinstance(self.clients, Tensor) else self.clients
        if not isinstance(given, Iterable):
            raise InputError(f"clients must be indices, such as [0, 3], not {given!r}.")
        indices = {checked("A hostile client", i, Annotated[int, Range(0)]) for i in given}
        object.__setattr__(self, "clients", tuple(sorted(indices)))


@dataclass(frozen=True)
class LabelFlip(Attack):
    """Hostile clients that train on the label classes − 1 − label.

    Args:
        clients: The indices of the hostile clients.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 5
        >>> result = fewsync.simulate(
        ...     torch.nn.Linear(3, 3), clients, fewsync.FedAvg(), rounds=5,
        ...     attack=fewsync.robust.LabelFlip(clients=[0, 3]),
        ...     aggregator=fewsync.robust.Median(),
        ... )
        >>> result.round
        5
    """


@dataclass(frozen=True)
class Forgery(Attack, ABC):
    @abstractmethod
    def forge(self, own: Sequence[Tensor], honest: Sequence[Tensor]) -> Sequence[Tensor]:
        """What the hostile clients send in place of their `own` changes."""


@dataclass(frozen=True)
class SignFlip(Forgery):
    """Hostile clients that send their own change, reversed and scaled.

        sent = −scale·(y − x)

    Args:
        clients: The indices of the hostile clients.
        scale: How many times as long as their own change it is.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 5
        >>> result = fewsync.simulate(
        ...     torch.nn.Linear(3, 3), clients, fewsync.FedAvg(), rounds=5,
        ...     attack=fewsync.robust.SignFlip(clients=[0, 3], scale=10),
        ...     aggregator=fewsync.robust.Median(),
        ... )
        >>> result.round
        5
    """

    scale: NonNegative = 1.0

    def forge(self, own: Sequence[Tensor], honest: Sequence[Tensor]) -> Sequence[Tensor]:
        return [change * -self.scale for change in own]


@dataclass(frozen=True)
class LittleIsEnough(Forgery):
    """Hostile clients that stay just within the spread of the honest ones.

    In each coordinate, over the cohort's honest changes:

        sent = their mean − z·their sample standard deviation

    In a round with no honest client, they send their own change.

    Args:
        clients: The indices of the hostile clients.
        z: How many deviations from the mean they go.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 5
        >>> result = fewsync.simulate(
        ...     torch.nn.Linear(3, 3), clients, fewsync.FedAvg(), rounds=5,
        ...     attack=fewsync.robust.LittleIsEnough(clients=[0, 3], z=1.0),
        ...     aggregator=fewsync.robust.Median(),
        ... )
        >>> result.round
        5

    References:
        Baruch et al.
    """

    z: Annotated[float, Range(-1e30, 1e30, "[]")]

    sees_others = True

    def forge(self, own: Sequence[Tensor], honest: Sequence[Tensor]) -> Sequence[Tensor]:
        mean, squares = torch.zeros_like(honest[0]), torch.zeros_like(honest[0])
        for change in honest:
            mean.add_(change, alpha=1 / len(honest))
        for change in honest:
            squares += (change - mean).square_()
        deviation = squares.div_(max(1, len(honest) - 1)).sqrt_()
        return [mean.sub_(deviation, alpha=self.z)] * len(own)


@dataclass(frozen=True)
class Mimic(Forgery):
    """Hostile clients that all send the change of the cohort's first honest client.

    That gives one client's data too much weight. In a round with no honest client, they send their
    own change.

    Args:
        clients: The indices of the hostile clients.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 5
        >>> result = fewsync.simulate(
        ...     torch.nn.Linear(3, 3), clients, fewsync.FedAvg(), rounds=5,
        ...     attack=fewsync.robust.Mimic(clients=[0, 3]),
        ...     aggregator=fewsync.robust.Median(),
        ... )
        >>> result.round
        5

    References:
        Karimireddy et al., arXiv 2006.09365.
    """

    sees_others = True

    def forge(self, own: Sequence[Tensor], honest: Sequence[Tensor]) -> Sequence[Tensor]:
        return [honest[0]] * len(own)
