"""What a sampler may know about the clients, and the samplers that are built in."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fewsync.core.errors import InputError
from fewsync.core.settings import Count, Settings


@dataclass(frozen=True)
class ClientStats:
    """The third argument of a sampler. Its arrays are read-only, with an entry for each client."""

    losses: np.ndarray
    """The mean training loss of each client's latest round, or NaN if it has yet to report one."""
    per_round: int | None
    """The run's `clients_per_round`, if it has one."""
    _count_examples: Callable[[], np.ndarray]

    @property
    def examples(self) -> np.ndarray:
        """Each client's number of examples. The first use loads every lazy client once."""
        return self._count_examples()


Picked: TypeAlias = Sequence[int] | Mapping[int, float]
Sampler: TypeAlias = (
    Callable[[int, np.random.Generator], Picked]
    | Callable[[int, np.random.Generator, ClientStats], Picked]
)


def takes_stats(sampler: Sampler) -> bool:
    """Returns whether `sampler` requires a third argument, which is then a `ClientStats`."""
    try:
        inspect.signature(sampler).bind(1, None)
    except TypeError:
        return True
    except ValueError:  # A function that is written in C may have no signature.
        pass
    return False


@dataclass(frozen=True, kw_only=True)
class PowerOfChoice(Settings):
    """A sampler that prefers the clients with the highest loss.

    With m for `clients_per_round`, each round's cohort is chosen in two steps:

        1. Draw d candidates without replacement, in proportion to their numbers of examples.
        2. Keep the m candidates whose last reported loss is highest, and break ties at random.

    A client reports the mean loss of its local steps whenever it trains, and its loss counts as
    infinite until then. This is the paper's variant rpow-d, which needs no extra messages. The
    draw already favours large clients, so pass ``weighting="uniform"`` as the paper does.

    Args:
        candidates: This is d, which must be at least `clients_per_round`. The larger it is, the
            more the cohort leans towards high losses. The default is twice `clients_per_round`.

    Examples:
        >>> import torch, fewsync
        >>> model, clients = torch.nn.Linear(3, 3), [(torch.eye(3), torch.arange(3))] * 10
        >>> job = {"rounds": 5, "clients_per_round": 2, "weighting": "uniform"}
        >>> sampler = fewsync.PowerOfChoice(candidates=6)
        >>> result = fewsync.simulate(model, clients, fewsync.FedAvg(), sampler=sampler, **job)
        >>> result.history[-1]["participants"]
        2

    References:
        Cho et al., Client Selection in Federated Learning: Convergence Analysis and
        Power-of-Choice Selection Strategies, arXiv 2010.01243.
    """

    candidates: Count | None = None

    def __call__(self, round: int, rng: np.random.Generator, clients: ClientStats) -> list[int]:
        """Returns the indices of the cohort of this `round`."""
        if (size := clients.per_round) is None:
            raise InputError("PowerOfChoice needs clients_per_round, the size of its cohort.")
        if (candidates := self.candidates or 2 * size) < size:
            raise InputError(
                f"PowerOfChoice cannot pick {size} clients a round from {candidates} candidates. "
                "Raise candidates, or lower clients_per_round."
            )
        shares = clients.examples / clients.examples.sum()
        count = min(candidates, int(np.count_nonzero(shares)))
        # Large clients tend to be drawn first, so shuffle the candidates to break ties fairly.
        drawn = rng.permutation(rng.choice(len(shares), count, replace=False, p=shares))
        losses = np.nan_to_num(clients.losses[drawn], nan=np.inf)
        return [int(client) for client in drawn[np.argsort(-losses, kind="stable")[:size]]]
