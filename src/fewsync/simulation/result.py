"""What a simulation gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import nn

from fewsync.core.errors import FewsyncError
from fewsync.runs.folder import Record

Callback: TypeAlias = Callable[[Record, nn.Module], object]


@dataclass(frozen=True)
class Result:
    model: nn.Module = field(repr=False)
    """A trained copy of the model that was given, with its class, dtypes and device."""
    history: list[Record] = field(repr=False)
    """One dict for each round."""
    round: int
    """The round that `model` is from: the last, unless early stopping chose an earlier one."""
    engine: str
    """The engine that ran."""


class DivergedError(FewsyncError, RuntimeError):
    """Training produces nothing finite any more. `result` holds the last finite model."""

    result: Result
