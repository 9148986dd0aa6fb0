"""Connects the simulator to `Combiner`, and adds checks, attacks and sharing among ranks."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fewsync.algorithms.interface import Round, Upload, takes_uploads
from fewsync.core.errors import InputError
from fewsync.core.state import size_in_bytes, under
from fewsync.core.transport import Transport
from fewsync.engines.accumulator import Accumulator
from fewsync.engines.engine import Sent
from fewsync.robust.aggregators import as_aggregator
from fewsync.robust.attacks import Forgery
from fewsync.rounds.aggregate import Update
from fewsync.rounds.client import blank_update
from fewsync.rounds.combiner import Combiner, check_can_see_uploads, least_cohort
from fewsync.rounds.compress import Uplink
from fewsync.rounds.privacy import REPEATABLE_WARNING, Mechanism, check_private, system_noise
from fewsync.rounds.server import Broadcast, Server
from fewsync.simulation.attack import Forger
from fewsync.simulation.checks import check_cohort_fits
from fewsync.simulation.options import Options
from fewsync.simulation.spending import Spending

logger = logging.getLogger("fewsync")


class Aggregation:
    """Combines a cohort's updates into one, under the run's privacy, aggregator and attack."""

    def __init__(
        self,
        options: Options,
        server: Server,
        personal: frozenset[str],
        clients: int,
        cohort: int,
        ranks: Transport,
        spending: Spending | None = None,
    ) -> None:
        self.spending = spending
        """The clients' accounts, if they add the noise themselves. There is then no `mechanism`."""
        self._options, self._ranks, self._personal = options, ranks, personal
        self._algorithm, self._aggregator = server.algorithm, as_aggregator(options.aggregator)
        attack = options.attack
        self._expected = options.clients_per_round or clients
        self._rate = self._expected / clients
        self.mechanism: Mechanism | None = None
        check_can_see_uploads(server.algorithm, options.client_privacy, self._aggregator)
        self._keeps_uploads = takes_uploads(server.algorithm)
        if options.client_privacy is not None:
            check_private(server, self._aggregator)
        self._forger = Forger(attack, server) if isinstance(attack, Forgery) else None
        self._multiplies = options.lora is not None and options.lora.multiplies
        is_asked_for = self._keeps_uploads or self._multiplies
        gathers = self._aggregator is not None or self._forger is not None or is_asked_for
        self.uplink = Uplink(options.compression, server.algorithm.packings(), gathers)
        if self._aggregator is not None and cohort < (least := least_cohort(self._aggregator)):
            raise InputError(
                f"{self._aggregator} needs at least {least} clients a round, not {cohort}."
            )
        if gathers:
            first = Round(1, lr=0.0, layout=server.layout)
            each = size_in_bytes(self._blank_update(server.broadcast(first), first))
            holder = "aggregator" if self._aggregator else "attack" if self._forger else "server"
            says = ranks.leads and not is_asked_for
            check_cohort_fits(holder, each, cohort, server.x.device, says)

    def start(self, multiplier: float | None, done: int, repeated: int = 0) -> None:
        """Sets the noise of a private run, and refuses a run that would exceed its target ε.

        A resumed run passes the `multiplier` that it has used so far. It has spent privacy on
        `done` rounds, and on `repeated` more that were lost in a crash.
        """
        privacy, rounds = self._options.privacy, self._options.rounds
        if privacy is None:
            return
        if self.spending is not None:
            self.spending.start(done, done + repeated)
        else:
            if multiplier is None:
                multiplier = privacy.multiplier(self._rate, rounds)
            self.mechanism = Mechanism(privacy, multiplier, self._rate, self._expected)
            self.mechanism.check_budget(rounds, done, repeated)
        if self._ranks.leads and privacy.repeatable:
            logger.warning(REPEATABLE_WARNING)
        if self._ranks.leads:
            logger.info("fewsync: the noise multiplier is %g.", self.multiplier)

    @property
    def multiplier(self) -> float | None:
        """The noise multiplier of a private run. If the clients have their own, the largest."""
        noise = self.spending or self.mechanism
        return None if noise is None else noise.multiplier

    def epsilon(self, number: int, repeated: int = 0) -> float:
        """Returns the ε after round `number`, if `repeated` of the rounds so far ran twice."""
        if self.spending is not None:
            return self.spending.epsilon(number)
        assert self.mechanism is not None
        accountant, is_last = self.mechanism.accountant, number == self._options.rounds
        return (accountant.epsilon if is_last else accountant.estimate)(number + repeated)

    def _shared_noise(self, like: Tensor) -> Tensor:
        """Draws noise on rank 0 and sends it to every rank, so that all keep the same model."""
        noise = system_noise(like) if self._ranks.leads else torch.empty_like(like)
        return noise if self._ranks.size == 1 else self._ranks.from_first(noise).to(like)

    def _blank_update(self, broadcast: Broadcast, round: Round) -> Update:
        shared = {n: b for n, b in broadcast.buffers.items() if n not in self._personal}
        return blank_update(self._algorithm, broadcast._replace(buffers=shared), round)

    def result(
        self,
        accumulator: Accumulator,
        weights: Sequence[float],
        sender_of: Callable[[int], tuple[int, float]],
        sent: Sent,
        number: int,
        clip: float | None,
    ) -> tuple[Update | None, list[Upload], float | None]:
        """Returns the update and any single uploads of round `number`, and the next clipping norm.

        The update is None if the server should not step. `weights` is indexed by `Task.row`, and
        `sender_of` maps a row to the client's index in the user's sequence and its `importance`.
        """
        seed, aggregator, rows = self._options.seed, self._aggregator, list[int]()
        combiner = Combiner(
            number, seed, aggregator, self.mechanism, clip, self._shared_noise, self._keeps_uploads
        )
        singles: list[Upload] = []
        if self.uplink.gathers:
            rows, updates = self._gathered(accumulator, weights, sent.broadcast.x.device)
            if self._forger is not None:
                self._forger.forge(updates, [sender_of(row)[0] for row in rows])
            if self._multiplies:  # A LoRA rule needs the single uploads as well as their mean.
                singles = [
                    Upload(sender_of(row)[0], weights[row], under("upload", update))
                    for row, update in zip(rows, updates, strict=True)
                ]
            for row in rows:  # The combiner must be the only holder, so that it can free them.
                combiner.add(updates.pop(0), weights[row], *sender_of(row))
        else:
            combiner.add_total(replace(accumulator.total, weight=sum(weights)))
        mean = combiner.result(sent.broadcast.buffers, lambda: self._blank_update(*sent))
        if mean is None and rows and self._ranks.leads:
            logger.warning(
                "fewsync: round %d: no step, as %d updates are too few for %s.",
                *(number, len(rows), aggregator),
            )
        return mean, combiner.uploads or singles, combiner.clip

    def _gathered(
        self, accumulator: Accumulator, weights: Sequence[float], device: torch.device
    ) -> tuple[list[int], list[Update]]:
        """Returns the rows that count and their updates, which it removes from `accumulator`."""
        own = {
            row: {name: kept.pop(f"update/{name}") for name in under("update", kept)}
            for row, kept in accumulator.kept.items()
            if weights[row]
        }
        everyone = self._ranks.gather_dicts(own)
        rows = [row for row, weight in enumerate(weights) if weight]
        # An update may be empty, and then nothing was kept of it.
        return rows, [{n: v.to(device) for n, v in everyone.get(r, {}).items()} for r in rows]
