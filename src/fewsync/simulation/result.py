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
    """What `simulate` returns.

    Attributes:
        model: A trained copy of the model that was given, with its class, dtypes and device.
        history: A dict for each round, with the keys below. Counts are for that round alone.
        round: The round that `model` is from: the last, unless early stopping chose another.
        engine: The engine that ran.
        client_scores: With `client_test`, each client's loss and accuracy. A client has an empty
            dict if it has no test examples, or if its personal tensors were never trained.
        noise_multiplier: With `privacy`, the z that the run had.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.randn(20, 4), torch.randint(3, (20,))) for _ in range(2)]
        >>> result = fewsync.simulate(torch.nn.Linear(4, 3), clients, fewsync.FedAvg(), rounds=3)
        >>> [record["bytes_up"] for record in result.history]
        [120, 120, 120]

    The history's keys:
        - `round`: from 1.
        - `train_loss`: the clients' weighted mean loss on their batches, before each step.
        - `participants`: the clients whose update counted. `dropped` lists any not finite.
        - `gradient_evaluations`: minibatch gradients, summed over clients.
        - `bytes_up`, `bytes_down`: the algorithm's tensors and the buffers, after compression.
        - `seconds`: training and the server's step, without evaluation.
        - `test_loss`, `test_accuracy`, `test_<metric>`, and likewise `validation_`: in rounds that
          are evaluated. Accuracy is from 0 to 1, and for classifiers only.
        - `client_loss`, `client_accuracy`, each also with `_worst` and `_std`: with `client_test`.
        - `client_untrained`: the clients that those scores leave out, because their `personal`
          tensors have never been trained.
        - `epsilon`, `clip`: with `privacy`, the ε so far and an adaptive bound.
        - `privacy`: "not private", beside an ε that is no guarantee, as under `repeatable=True`.
        - `virtual_time`, `staleness`: for FADAS and FedBuff, the clock and the cohort's largest
          staleness.

    With diagnostics:
        - `cohort`: the clients sampled.
        - `drift`: the weighted mean squared distance of the clients' models from their mean.
        - `clipped`: the share of gradient coordinates that clipping changed.
        - `momentum_mean`, `momentum_median`, `momentum_zero_share`: FedAdamom's coefficient b,
          over all coordinates.
    """

    model: nn.Module = field(repr=False)
    history: list[Record] = field(repr=False)
    round: int
    engine: str
    client_scores: list[dict[str, float]] = field(default_factory=list, repr=False)
    noise_multiplier: float | None = field(default=None, repr=False)
    _clients: int = field(default=0, repr=False)
    _client_models: Callable[[int], nn.Module] | None = field(default=None, repr=False)

    def client_model(self, client: int) -> nn.Module:
        """A new copy of the model that this client would use, and that `client_test` scores.

        It has the client's `personal` tensors, or is the algorithm's own model for it, as Ditto's.
        With `finetune_epochs`, each call fine-tunes it anew, with the same result.

        Args:
            client: Its index in `clients`.

        Examples:
            >>> import torch, fewsync
            >>> clients = [(torch.randn(20, 4), torch.randint(3, (20,))) for _ in range(2)]
            >>> model, algorithm = torch.nn.Linear(4, 3), fewsync.FedAvg()
            >>> result = fewsync.simulate(model, clients, algorithm, rounds=2, personal=["bias"])
            >>> one, other = result.client_model(0), result.client_model(1)
            >>> one.weight.equal(other.weight), one.bias.equal(other.bias)
            (True, False)
        """
        client = checked("client", client, Annotated[int, Range(0, self._clients - 1, "[]")])
        if self._client_models is None:
            return copy_model(self.model, F.cross_entropy)[0]
        return self._client_models(client)


class DivergedError(FewsyncError, RuntimeError):
    """Training produces nothing finite any more.

    Attributes:
        result: The last finite model, and the history.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.randn(20, 4), torch.randn(20, 1))]
        >>> model, loss = torch.nn.Linear(4, 1), torch.nn.functional.mse_loss
        >>> try:
        ...     fewsync.simulate(model, clients, fewsync.FedAvg(lr=1e6), loss=loss)
        ... except fewsync.DivergedError as error:
        ...     print(error.result.model.weight.isfinite().all())
        tensor(True)
    """

    result: Result
