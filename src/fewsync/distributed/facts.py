"""Gives a rank's worker the facts that the algorithm asks for, and its weight in the mean."""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Annotated, Any

from torch import Tensor, nn

from fewsync.algorithms.interface import FACTS, Algorithm
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.settings import Count, Range, checked
from fewsync.core.state import State
from fewsync.core.transport import Transport
from fewsync.rounds.facts import evaluated, facts_for

_VALUES = {
    "client": "this site's index",
    "examples": "this rank's number of examples",
    "full_loss": "a function that returns the model's mean loss on all of this rank's data",
}


class RankFacts:
    """Checks the `given` facts, and makes `Round.facts` from them for each round.

    `rank` is None under a lighthouse, where a site has no lasting rank. `site` connects the
    ranks of this rank's site, which act as one client.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        given: Mapping[str, Any] | None,
        examples: int | None,
        rank: int | None,
        site: Transport,
    ) -> None:
        facts = dict(given or {})
        if examples is not None and facts.setdefault("examples", examples) != examples:
            raise InputError('examples= and facts["examples"] differ. Give only examples=.')
        for name in facts.keys() - set(FACTS):
            raise unknown_name("fact", name, FACTS)
        if rank is not None and facts.setdefault("client", rank) != rank:
            raise InputError(
                'The client is the rank, so give facts a "client" only with lighthouse=.'
            )
        for name in (name for name in algorithm.asks_for if name not in facts):
            raise InputError(
                f"{type(algorithm).__name__} asks for worker.{name}, which LocalOptimizer cannot "
                f'know. Pass facts={{"{name}": ...}}, with {_VALUES[name]}.'
            )
        self._loss: Callable[[], float | Tensor] = facts.get("full_loss", float)
        if not callable(self._loss):
            raise InputError(f'facts["full_loss"] must be {_VALUES["full_loss"]}.')
        self._algorithm, self._site = algorithm, site
        self._client = checked('facts["client"]', facts.get("client", 0), Annotated[int, Range(0)])
        self._examples = checked('facts["examples"]', facts.get("examples", 1), Count)
        self._examples = sum(site.gather(self._examples))
        self.weight = 1 if examples is None or algorithm.counts_equally else self._examples

    def of_round(self, model: nn.Module, x: Tensor) -> State:
        """Returns a round's facts. `model` must hold the weights that the round starts from."""

        def full_loss() -> float:
            return self.site_mean(evaluated(model, self._loss, x.device))

        return facts_for(self._algorithm, x, self._client, self._examples, full_loss)

    def site_mean(self, loss: float) -> float:
        """Returns the mean of `loss` over the site's ranks, which must all take the same step."""
        return fmean(self._site.gather(loss))
