"""The result of a simulation, and the error for a simulation that diverges."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeAlias

import torch.nn.functional as F
from torch import nn

from fewsync.adapters.copying import copy_model
from fewsync.core.errors import FewsyncError
from fewsync.core.settings import Range, checked
from fewsync.runs.folder import Record

Callback: TypeAlias = Callable[[Record, nn.Module], object]


@dataclass(frozen=True)
class Result:
    """The trained model and the history, as `simulate` returns them.

    Attributes:
        model: A trained copy of the model that was given, with its class, dtypes and device.
        history: One dict for each round, with the keys listed below. Counts such as `bytes_up`
            cover that round only, and are not running totals.
        round: The round that `model` comes from. This is the last round, unless early stopping
            chose an earlier one.
        engine: The name of the engine that trained the clients.
        client_scores: Each client's loss and accuracy, if `client_test` was given. A client's dict
            is empty if the client has no test examples, or if its personal tensors were never
            trained.
        noise_multiplier: The noise multiplier z that a private run used, or None without `privacy`.
            If each client has its own, as under ``unit="example"``, this is the largest.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.randn(20, 4), torch.randint(3, (20,))) for _ in range(2)]
        >>> result = fewsync.simulate(torch.nn.Linear(4, 3), clients, fewsync.FedAvg(), rounds=3)
        >>> [record["bytes_up"] for record in result.history]
        [120, 120, 120]

    The history's keys:
        - `round` is the round's number, counted from 1.
        - `train_loss` is the weighted mean of the clients' losses on their batches. Each loss is
          measured before the step on that batch. Under ``Privacy(unit="example")``, the clients
          report no loss, and this key is absent.
        - `participants` is the number of clients whose update counted. If any updates were not
          finite, `dropped` lists their clients.
        - `gradient_evaluations` is the number of minibatch gradients, summed over the clients.
        - `bytes_up` and `bytes_down` count the bytes sent to and from the server. They cover the
          algorithm's tensors and the buffers, after compression, and what a `lora` rule sends.
        - `seconds` is the time taken by training and the server's step, without evaluation.
        - `test_loss`, `test_accuracy` and `test_<metric>` appear in evaluated rounds, as do the
          matching `validation_` keys. Accuracy runs from 0 to 1, and only classifiers have it.
        - `client_loss` and `client_accuracy` are unweighted means over the clients, and appear with
          `client_test`. The suffix `_worst` gives the mean of the worst tenth of the clients, and
          `_std` gives the standard deviation.
        - `client_untrained` is the number of clients that those scores leave out, because their
          `personal` tensors have never been trained.
        - `epsilon` is the ε that a private run has spent so far. Under ``unit="example"``, it is
          the largest over the clients. If the clipping norm is adaptive, `clip` is its value in
          this round.
        - `privacy` is "not private" if the ε is no guarantee, as under `repeatable=True`.
        - `virtual_time` is a simulated clock, on which some clients are slower than others, as
          `FedBuff` describes. A synchronous round lasts as long as its slowest client. The delays
          are "mild", unless the algorithm has a `delays` setting. A run with privacy for whole
          clients has no clock.
        - `staleness` appears for FADAS and FedBuff. It is the largest number of server steps by
          which a client's starting model was out of date.

    With diagnostics:
        - `cohort` lists the clients that were sampled.
        - `drift` is the weighted mean squared distance of the clients' models from their mean.
        - `clipped` is the share of gradient coordinates that clipping changed.
        - `momentum_mean`, `momentum_median` and `momentum_zero_share` summarise FedAdamom's
          momentum coefficient b over all coordinates.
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
        """Returns a new copy of the model that a client would use, which `client_test` scores.

        The model has the client's `personal` tensors. If the algorithm keeps a model for each
        client, as Ditto does, that model is returned. With `finetune_epochs`, each call fine-tunes
        the model again, and gives the same result. Under `lora`, the model has the client's own B,
        or the factors of the client's rank.

        Args:
            client: The client's index in `clients`.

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
    """Raised when training no longer produces finite updates.

    Attributes:
        result: A `Result` with the last finite model, and the history so far.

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
