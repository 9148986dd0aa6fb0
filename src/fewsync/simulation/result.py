"""What a simulation gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeAlias

import torch.nn.functional as F
from torch import nn

from fewsync.core.errors import FewsyncError
from fewsync.core.settings import Range, checked
from fewsync.engines.copying import copy_model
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
    client_scores: list[dict[str, float]] = field(default_factory=list, repr=False)
    """With `client_test`, each client's loss and accuracy. Empty for one with no test examples."""
    noise_multiplier: float | None = field(default=None, repr=False)
    """With `privacy`, the z that the run had."""
    _clients: int = field(default=0, repr=False)
    _client_models: Callable[[int], nn.Module] | None = field(default=None, repr=False)

    def client_model(self, client: int) -> nn.Module:
        """A new copy of the model that this client would use, and that `client_test` scores.

        It has the client's `personal` tensors, or is the algorithm's own model for it, as Ditto's.
        With `finetune_epochs`, each call fine-tunes it anew, with the same result.
        """
        client = checked("client", client, Annotated[int, Range(0, self._clients - 1, "[]")])
        if self._client_models is None:
            return copy_model(self.model, F.cross_entropy)[0]
        return self._client_models(client)


class DivergedError(FewsyncError, RuntimeError):
    """Training produces nothing finite any more. `result` holds the last finite model."""

    result: Result
