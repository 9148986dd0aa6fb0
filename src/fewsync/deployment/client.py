"""A site's own client: trains and scores it as the simulator would, and keeps its state on disk."""

import json
import zlib
from collections import UserList
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.core.state import State, prefixed, under
from fewsync.core.storage import checksum, load_checkpoint, save_checkpoint
from fewsync.data.splits import Splits
from fewsync.deployment.messages import Content, model_identity, sent_in
from fewsync.deployment.study import Study
from fewsync.engines.accumulator import Stat
from fewsync.engines.engine import Sent
from fewsync.engines.threads import at_most
from fewsync.engines.trial import Mismatch
from fewsync.experiments.problem import build_problem
from fewsync.experiments.runner import prepared
from fewsync.simulation.checks import devices_for
from fewsync.simulation.options import Arguments
from fewsync.simulation.schedule import Participant
from fewsync.simulation.setup import build_parts
from fewsync.simulation.state import Weights

_SPLITS = ("validation", "test")


class Trained(NamedTuple):
    """The result of a site's round."""

    update: State
    stats: list[float]
    """The round's statistics, indexed by `Stat`. The weight is 0 if the update is not finite."""
    spent: dict[str, float]
    """Under DP-SGD, the site's ε and its noise multiplier."""


class SiteClient:
    """A simulation in which every client is empty, except for this site's.

    A round's result is saved before it is sent. If the server asks for that round again, as it does
    after a restart of either side, it gets the same update, and DP-SGD spends nothing more.
    """

    def __init__(
        self, study: Study, splits: Splits, path: Path, run: str, stack: ExitStack
    ) -> None:
        self._path, sites = path, study.about.sites
        self._index = index = sites.index(str(study.about.site))
        # The server stops the run early. The site weights nothing, since the server does that.
        config = replace(study.config, patience=None, weighting="uniform")
        ready = prepared(build_problem(config, splits))
        given: dict[str, Any] = ready.options | {"distributed": False}
        self.rows = {name: len(given[name][1]) if given[name] else 0 for name in _SPLITS}
        """The number of examples in each of the site's held-out sets."""
        given |= {name: None for name in _SPLITS if not self.rows[name]}
        if given["client_test"] is not None:
            (own,) = given["client_test"]
            self.rows["client"] = len(own[1])
            tests = [own if n == index else None for n in range(len(sites))]
            given["client_test"] = tests if len(own[1]) else None
        # Lazy clients keep their numbers although the others are empty, and so keep their seeds.
        clients = UserList[Any]([[]] * len(sites))
        clients[index] = ready.clients[0]
        arguments = Arguments(ready.model, clients, ready.algorithm, **given)
        devices = devices_for(arguments.model, arguments.device, arguments)
        stack.enter_context(at_most(arguments.workers if devices[0].type == "cpu" else "auto"))
        self._parts = parts = build_parts(arguments, given.keys(), devices, stack)
        self.device, self.options = devices[0], parts.runner.options
        self.examples = parts.data.population.size(index)
        self.model_identity = model_identity(parts.model.template.model)
        self._spending = parts.runner.aggregation.spending
        self._fields: dict[str, Any] = {
            "run": run,
            "data": checksum([*splits.train, *splits.test]),
            "ledger": [],
        }
        self._memories: dict[int, State] = {0: {}}
        """What the client remembers after each round that the server may go on from."""
        self._latest: Trained | None = None
        if path.exists():
            self._load()

    @property
    def engine(self) -> str:
        return self._parts.supervisor.engine.name

    @property
    def spent(self) -> dict[str, float]:
        return self._latest.spent if self._latest else {}

    def _load(self) -> None:
        (tensors, fields), privacy = load_checkpoint(self._path), self.options.privacy
        is_same_run = fields["run"] == self._fields["run"]
        is_spent = fields["ledger"] and privacy is not None and not privacy.repeatable
        if (is_same_run or is_spent) and fields["data"] != self._fields["data"]:
            raise InputError(
                "This site's examples are not those with which it began the study. Give "
                "the same data as before, or ask for a new study."
            )
        if is_spent and not is_same_run and privacy and privacy.epsilon is not None:
            raise InputError(
                "The server has begun a new run, but this site has spent the study's ε on an "
                "earlier one. The server can go on with that run by using the same --out."
            )
        if self._spending is not None and (is_same_run or is_spent):
            self._fields["ledger"] = fields["ledger"]
            self._spending.enter(0, fields["ledger"])
        if is_same_run:
            self._fields, tensors = fields, {n: v.to(self.device) for n, v in tensors.items()}
            self._memories = {n: under(f"memory/{n}", tensors) for n in fields["rounds"]}
            self._latest = Trained(under("update", tensors), fields["stats"], fields["spent"])

    def _save(self) -> None:
        assert self._latest is not None
        update, stats, spent = self._latest
        tensors = prefixed("update", update)
        for number, memory in self._memories.items():
            tensors |= prefixed(f"memory/{number}", memory)
        self._fields |= {"rounds": list(self._memories), "stats": stats, "spent": spent}
        save_checkpoint(self._path, tensors, self._fields)

    def _memories_after(self, counted: int) -> dict[int, State]:
        """Returns the run's memories, if the server last used this site's update in `counted`."""
        if counted not in self._memories:
            raise InputError(
                f"The server goes on from this site's round {counted}, but {self._path} does not "
                "hold that round. One side's folder was replaced by an older copy, or lost. "
                "Restore it, or have the server begin a new run with another --out."
            )
        return {self._index: memory} if (memory := self._memories[counted]) else {}

    def train(self, request: Content) -> Trained:
        """Returns the result of the round that `request` asks for."""
        fields, parts = request.fields, self._parts
        number, counted, seed = fields["round"], fields["counted"], fields["seed"]
        tensors = (request.tensors[name] for name in sorted(request.tensors))
        asked = checksum(tensors, zlib.crc32(json.dumps(fields).encode()))
        if self._latest is not None and asked == self._fields["request"]:
            return self._latest
        sent, memories = sent_in(request, parts.initial.layout), self._memories_after(counted)
        seed_globals(derive(seed, Purpose.FORWARD, number), self.device)
        one = Participant(self._index, fields["sent_in"])
        result = parts.supervisor.train([one], {one.sent_in: sent}, memories, seed)
        if (number > 1 and number.bit_count() == 1) or number == self.options.rounds:
            self._check_engine(sent, number)
        stats, kept, spent = result.stats[0].tolist(), result.kept.get(0, {}), {}
        update = result.total.tensors() | {
            n: kept.pop(f"update/{n}") for n in under("update", kept)
        }
        if (spending := self._spending) is not None:
            self._fields["ledger"] = spending.charge(number, [one.client], [stats[Stat.GRADIENTS]])
            spent = {"epsilon": spending.epsilon(number), "multiplier": spending.multiplier}
        self._memories = {counted: self._memories[counted], number: kept}
        self._latest, self._fields["request"] = Trained(update, stats, spent), asked
        self._save()
        return self._latest

    def _check_engine(self, sent: Sent, number: int) -> None:
        try:
            self._parts.supervisor.check(sent, is_last=number == self.options.rounds)
        except Mismatch as mismatch:
            raise FewsyncError(
                f"This site's rounds cannot be trusted, since a check of its engine failed: "
                f"{mismatch}. Deploy the study again with --set engine=loop."
            ) from None

    def scores(self, weights: Weights, number: int, counted: int) -> dict[str, dict[str, float]]:
        """Returns the loss and the accuracy on each held-out set that can be scored."""
        parts, engine = self._parts, self._parts.supervisor.engine
        # The server's model has no trained personal tensors.
        flat = {} if self.options.personal else parts.evaluate(engine, weights, number)
        scores = {
            split: {n.removeprefix(f"{split}_"): v for n, v in flat.items() if n.startswith(split)}
            for split in _SPLITS
        }
        if parts.data.client_tests:
            own = parts.own_models.scores(weights, self._memories_after(counted), engine)
            scores["client"] = own[self._index]
        return {split: values for split, values in scores.items() if values}

    def model(self, weights: Weights, counted: int) -> nn.Module:
        """Returns the model that this site would use, given the server's `weights`."""
        own = self._parts.own_models.gathered(weights, self._memories_after(counted))
        return self._parts.model.at(weights) if own is None else own(self._index)
