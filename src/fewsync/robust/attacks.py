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
    """The indices of the hostile ones."""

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
    """They train on classes − 1 − label."""


@dataclass(frozen=True)
class Forgery(Attack, ABC):
    @abstractmethod
    def forge(self, own: Sequence[Tensor], honest: Sequence[Tensor]) -> Sequence[Tensor]:
        """What the hostile clients send in place of their `own` changes."""


@dataclass(frozen=True)
class SignFlip(Forgery):
    """They send −`scale` times their own change."""

    scale: NonNegative = 1.0

    def forge(self, own: Sequence[Tensor], honest: Sequence[Tensor]) -> Sequence[Tensor]:
        return [change * -self.scale for change in own]


@dataclass(frozen=True)
class LittleIsEnough(Forgery):
    """They send the honest changes' mean, less `z` sample deviations (Baruch et al.)."""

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
    """They all send the change of the cohort's first honest client (Karimireddy et al.)."""

    sees_others = True

    def forge(self, own: Sequence[Tensor], honest: Sequence[Tensor]) -> Sequence[Tensor]:
        return [honest[0]] * len(own)
