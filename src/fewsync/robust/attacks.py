"""Attacks by simulated hostile clients, which alter only their labels or their delta."""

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
    """The base class of attacks. `clients` holds the indices of the hostile clients."""

    clients: Sequence[int]

    sees_others: ClassVar[bool] = False
    """Whether the attack needs the honest clients' updates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.clients.tolist() if isinstance(self.clients, Tensor) else self.clients
        if not isinstance(given, Iterable):
            raise InputError(f"clients must be indices, such as [0, 3], not {given!r}.")
        indices = {checked("A hostile client", i, Annotated[int, Range(0)]) for i in given}
        object.__setattr__(self, "clients", tuple(sorted(indices)))


@dataclass(frozen=True)
class LabelFlip(Attack):
    """Makes hostile clients train on flipped labels: each label becomes classes − 1 − label.

    Args:
        clients: The clients with these indices are hostile.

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
    """The base class of attacks that replace the hostile clients' deltas after training."""

    @abstractmethod
    def forge(self, own: Sequence[Tensor], honest: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns the deltas that the hostile clients send in place of their `own`."""


@dataclass(frozen=True)
class SignFlip(Forgery):
    """Makes hostile clients send their own delta, reversed and scaled.

        sent = −scale·(y − x)

    Args:
        clients: The clients with these indices are hostile.
        scale: The reversed delta is multiplied by this factor.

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
    """Makes hostile clients send a delta that stays just within the spread of the honest ones.

    Each coordinate is computed from the deltas of the cohort's honest clients:

        sent = their mean − z·their sample standard deviation

    In a round with no honest client, the hostile clients send their own deltas.

    Args:
        clients: The clients with these indices are hostile.
        z: The forged delta lies this many standard deviations below the mean.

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
    """Makes all hostile clients send a copy of the delta of the cohort's first honest client.

    This gives that one client's data too much weight. In a round with no honest client, the hostile
    clients send their own deltas.

    Args:
        clients: The clients with these indices are hostile.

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
