"""The sites as the server sees them: a census, a trainer of cohorts, and a source of scores."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.state import State, prefixed, size_in_bytes
from fewsync.data.encoder import Encoder
from fewsync.data.spellings import fold
from fewsync.data.summaries import AskAgainError, encoder_from
from fewsync.deployment.messages import (
    AVERAGED,
    MAX_SUMMED,
    Content,
    sent_as_content,
    weights_as_tensors,
)
from fewsync.deployment.secure_sum import Words, from_fixed, unmasked
from fewsync.deployment.study import Study
from fewsync.deployment.superlink import SuperLink
from fewsync.engines.accumulator import Accumulator, Stat
from fewsync.engines.engine import Sent
from fewsync.engines.threads import Threads
from fewsync.experiments.problem import read_options
from fewsync.rounds.aggregate import Total, is_finite
from fewsync.simulation.options import Options
from fewsync.simulation.population import Census
from fewsync.simulation.schedule import Participant
from fewsync.simulation.state import Weights

logger = logging.getLogger("fewsync")

Result = TypeVar("Result")
_FINAL_PATIENCE = 60
"""How many seconds a complete run waits for a missing site, which may have its model already."""
_MIN_BOUND = 1e-6
"""This is added to a tensor's bound, to cover the rounding of the sum that gave the bound."""


class _Ungreeted(Exception):
    """Raised when a site has connected again, and so needs new masks."""


class SiteDiverged(FewsyncError):
    """Raised when a site cannot add its update to a secure sum."""


class Sites(Census):
    """Asks the sites for what a simulation would compute itself. Clients are numbered as sites.

    The sites keep their own memories. In `RunState.memories`, the server keeps only the round in
    which each site's update last counted, which tells the site which memory to go on from.
    """

    def __init__(self, study: Study, link: SuperLink, options: Options) -> None:
        super().__init__(len(study.about.sites), options)
        self._study, self._link, self.names = study, link, study.about.sites
        self.options = options
        self.threads = Threads(threading.Event())
        self.threads.cores = torch.get_num_threads()
        self.run: dict[str, Any] | None = None
        """What a site needs to start training, once the server knows the schema."""
        self.gathers = False
        """Whether the server combines single updates, as `Uplink.gathers` says."""
        self.started: dict[str, dict[str, Any]] = {}
        """Each site's number of examples, or None if that is private, and its engine."""
        self.spent: dict[str, list[float]] = {}
        """Under DP-SGD, each site's ε and its noise multiplier."""
        self.traffic = Counter[str]()
        self._is_greeted = False
        self._held: dict[str, State] = {}

    def size(self, client: int) -> int:
        size: int = self.started[self.names[client]]["examples"] or 1
        return size

    def patiently(self, work: Callable[[], Result]) -> Result:
        """Returns `work()`, which starts again whenever a site connects again."""
        while True:
            try:
                if not self._is_greeted:
                    self._greet()
                return work()
            except _Ungreeted:
                self._is_greeted = False

    def begin(self) -> None:
        """Has every site build the model of the `run`."""
        self._is_greeted = False
        self.patiently(lambda: None)

    def _greet(self) -> None:
        self._held = {name: {} for name in self.names}
        replies = self._ask_all(Content("greet", {"identity": self._study.identity})).values()
        if self.run is not None:
            keys = {f"{name}s": [each.fields[name] for each in replies] for name in ("key", "salt")}
            started = self._ask_all(Content("start", self.run | keys))
            self.started = {name: reply.fields for name, reply in started.items()}
        self._is_greeted = True

    def _ask_all(self, request: Content) -> dict[str, Content]:
        return self._ask(dict.fromkeys(self.names, request))

    def _ask(self, requests: Mapping[str, Content]) -> dict[str, Content]:
        """Returns the sites' replies. A tensor that a site already holds is not sent again."""
        shortened = {}
        for name, request in requests.items():
            held, tensors = self._held[name], request.tensors
            new = {key: value for key, value in tensors.items() if held.get(key) is not value}
            shortened[name] = Content(request.kind, request.fields, new, [*tensors.keys() - new])
            held |= new
        replies = self._link.ask(shortened)
        if any(reply.kind == "ungreeted" for reply in replies.values()):
            raise _Ungreeted
        self.traffic["bytes_up"] += sum(size_in_bytes(each.tensors) for each in replies.values())
        self.traffic["bytes_down"] += sum(size_in_bytes(r.tensors) for r in shortened.values())
        return replies

    def encoder(self) -> tuple[Encoder, list[str]]:
        """Builds an encoder from the sites' summaries, and returns it with notes about it."""
        options, columns = read_options(self._study.config), self._columns()
        while True:
            asked = {"task": options.task, "categorical": options.categorical}
            replies = self._ask_all(Content("summarise", asked | {"columns": columns}))
            try:
                return encoder_from({n: r.fields["summary"] for n, r in replies.items()}, options)
            except AskAgainError as error:
                options = error.options

    def _columns(self) -> list[str]:
        """Returns the columns that at least half of the sites have. The other sites then stop."""
        holders: dict[str, dict[str, str]] = {}
        for name, reply in self._ask_all(Content("name_columns")).items():
            for column in reply.fields["columns"]:
                holders.setdefault(fold(column), {})[name] = column
        columns = []
        for spellings in holders.values():
            column = next(iter(spellings.values()))
            if lacking := [name for name in self.names if name not in spellings]:
                logger.warning(
                    "The column %r is at %s, but not at %s. The sites must correct their files "
                    "and join again, or you can deploy again with --set ignore=COLUMN.",
                    *(column, ", ".join(spellings), ", ".join(lacking)),
                )
            if len(spellings) >= len(lacking):
                columns.append(column)
        return columns

    def load_frozen(self, weights: State) -> None:
        assert not weights  # Only a LoRA rule changes frozen weights, and a study refuses those.

    def train(
        self,
        cohort: Sequence[Participant],
        sent: Mapping[int, Sent],
        memories: Mapping[int, State],
        seed: int,
    ) -> Accumulator:
        number, result = max(sent), Accumulator(len(cohort), torch.device("cpu"))
        weights = [self._options.weight(self.size(one.client)) * one.importance for one in cohort]
        requests = {}
        for row, (client, sent_in, _) in enumerate(cohort):
            fields: dict[str, Any] = {"round": number, "sent_in": sent_in, "seed": seed}
            fields |= {"counted": _counted(memories, client), "share": weights[row] / sum(weights)}
            requests[self.names[client]] = sent_as_content(sent[sent_in], fields)
            result.kept[row] = {"round": torch.tensor(number)}
        replies = self._ask(requests)
        for name, reply in replies.items():
            if "epsilon" in reply.fields:
                self.spent[name] = [reply.fields["epsilon"], reply.fields["multiplier"]]
        if self._study.about.secure_sums:
            self._train_securely(replies, weights, number, result)
        else:
            for row, reply in enumerate(replies.values()):
                self._add(reply, weights[row], row, result)
        return result

    def _add(self, reply: Content, weight: float, row: int, result: Accumulator) -> None:
        """Adds one site's update, which was sent as it is, to `result`."""
        update, result.stats[row] = dict(reply.tensors), torch.tensor(reply.fields["stats"])
        if not (result.stats[row, Stat.WEIGHT] and is_finite(update.values())):
            result.stats[row, Stat.WEIGHT] = 0
            return
        result.stats[row, Stat.WEIGHT] = weight
        if self.gathers:
            single = {name: update.pop(name) for name in list(update) if "/" in name}
            result.kept[row] |= prefixed("update", single)
        result.total.merge(_total({name: value * weight for name, value in update.items()}))

    def _train_securely(
        self, replies: Mapping[str, Content], weights: list[float], number: int, result: Accumulator
    ) -> None:
        """Completes a round with two secure sums, and puts them into `result`.

        The first sum has the count of gradients, the weighted statistics, the weight of the sites
        that have each statistic, and each tensor's weighted largest magnitude. Those magnitudes
        set the scales of the second sum, which has the weighted updates. Small values, such as
        Adam's second moments, therefore keep their digits, and large ones cannot overflow.
        """
        if diverged := [name for name, reply in replies.items() if reply.kind == "diverged"]:
            raise SiteDiverged(
                f"In round {number}, the update or the loss of {', '.join(diverged)} was not "
                f"finite, or was over {MAX_SUMMED:.0e}, and a secure sum cannot leave a site out. "
                "Deploy the study again with a lower lr or server_lr, or with clip_norm."
            )
        (first, forms), *others = ((name, r.fields["forms"]) for name, r in replies.items())
        for name, own in others:
            if own != forms:
                raise InputError(
                    f"The updates of {first} and {name} have different tensors, so they have no "
                    "secure sum. If the model resizes a cache, register it with persistent=False."
                )
        sums = from_fixed(_summed(replies.values()), MAX_SUMMED, self.count)
        (gradients,), stats, shares, largest = np.split(sums, np.cumsum([1, *[len(AVERAGED)] * 2]))
        # No site's own statistics are known, so each row gets the means.
        result.stats[:, AVERAGED] = torch.from_numpy(stats) / torch.from_numpy(shares)
        result.stats[:, Stat.WEIGHT] = torch.tensor(weights)
        result.stats[0, Stat.GRADIENTS] = round(gradients)

        bounds = (largest + _MIN_BOUND).tolist()
        uploads = self._ask_all(Content("upload", {"round": number, "bounds": bounds}))
        total, tensors = _summed(uploads.values()), {}
        for (name, (shape, dtype)), bound in zip(forms.items(), bounds, strict=True):
            words, total = np.split(total, [torch.Size(shape).numel()])
            mean = torch.from_numpy(from_fixed(words, bound, self.count)).view(shape)
            tensors[name] = mean.mul_(sum(weights)).to(getattr(torch, dtype.removeprefix("torch.")))
        result.total.set_tensors(tensors)

    def scores(
        self, weights: Weights, number: int, memories: Mapping[int, State]
    ) -> list[dict[str, dict[str, float]]]:
        """Returns each site's scores of `weights`, for each of its held-out sets that it shares."""
        replies = self._ask(self._with_weights("score", weights, number, memories))
        return [reply.fields["scores"] for reply in replies.values()]

    def _with_weights(
        self, kind: str, weights: Weights, number: int, memories: Mapping[int, State]
    ) -> dict[str, Content]:
        tensors = weights_as_tensors(weights)
        return {
            name: Content(kind, {"round": number, "counted": _counted(memories, client)}, tensors)
            for client, name in enumerate(self.names)
        }

    def finish(
        self, names: Iterable[str], weights: Weights, number: int, memories: Mapping[int, State]
    ) -> Iterator[str]:
        """Gives the final model to the sites with these `names`, and yields each once it has it.

        The other sites may have left already, so a site that connects again is started alone.
        """
        assert self.run is not None
        requests = self._with_weights("finish", weights, number, memories)
        greeting = Content("greet", {"identity": self._study.identity})
        following = {"ungreeted": greeting, "greet": Content("start", self.run)}
        left = {name: requests[name] for name in names}
        while replies := self._link.ask(left, _FINAL_PATIENCE, needs_all=False):
            for name, reply in replies.items():
                left[name] = following.get(reply.kind, requests[name])
                if reply.kind == "finish":
                    del left[name]
                    yield name


def _counted(memories: Mapping[int, State], client: int) -> int:
    return int(memories[client]["round"]) if client in memories else 0


def _summed(replies: Iterable[Content]) -> Words:
    return unmasked([reply.tensors["masked"].numpy() for reply in replies])


def _total(tensors: State) -> Total:
    total = Total()
    total.set_tensors(tensors)
    return total
