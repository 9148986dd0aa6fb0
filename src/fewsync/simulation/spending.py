"""Keeps count of what each simulated client has spent under DP-SGD."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fewsync.adapters.examples import Examples
from fewsync.core.errors import InputError
from fewsync.core.transport import Transport
from fewsync.rounds.dp_sgd import DPSGD, GradientCount
from fewsync.rounds.privacy import PER_EXAMPLE, Privacy
from fewsync.rounds.server import Server
from fewsync.runs.folder import Record, RunFolder
from fewsync.simulation.population import Population

_ESTIMATE_ERROR = 0.01
"""A generous bound on the relative error of `Accountant.estimate`."""


class Spending:
    """Holds every client's `DPSGD`, and gives the largest ε over the clients.

    After each round, the `DPSGD` of the clients that trained goes into a ledger in the run's
    `private/` folder. A resumed run reads the ledger, and so also counts the rounds that a crash
    undid. Clients are identified by their number in the `Population`.
    """

    def __init__(
        self,
        privacy: Privacy,
        rounds: int,
        server: Server,
        population: Population,
        ranks: Transport,
        folder: RunFolder | None,
    ) -> None:
        self.privacy, self._rounds, self._population = privacy, rounds, population
        self._ranks, self._folder, self._gradients = ranks, folder, GradientCount(server)
        self._noise_rounds = max(rounds, folder.noise_rounds if folder else 0)
        self._clients: dict[int, DPSGD] = {}
        self._estimates = {0: 0.0}
        """The largest ε over the clients, after each round."""
        self._largest = 0.0

    @property
    def multiplier(self) -> float:
        """The largest noise multiplier over the clients that have been read so far."""
        return max(client.multiplier for client in self._clients.values())

    def start(self, done: int, charged: int) -> None:
        """Sets each client's noise, and refuses a run that would exceed its target ε.

        A resumed run has completed `done` rounds, and has `charged` rounds in its public ledger.
        """
        if self._folder is not None:
            for entry in self._ranks.from_leader(lambda: self._read_ledger(done, charged)):
                self.enter(min(entry["round"], done), entry["clients"])
        population, steps = self._population, {}
        for client, examples in population.first_clients.items():
            steps[client] = population.steps(client, examples)
            self.of(client, examples).accountant.epsilon(1)  # This fails without `dp-accounting`.
        if self.privacy.epsilon is not None:
            unread = (client for client in self._clients if client not in steps)
            steps |= {client: population.steps(client, population[client]) for client in unread}
            self._check_budget(steps, done)

    def _read_ledger(self, done: int, charged: int) -> list[Record]:
        assert self._folder is not None
        entries = self._folder.read_client_ledger(max(done, charged))
        if self.privacy.repeatable:  # A round that runs again draws the very same noise.
            entries = [entry for entry in entries if entry["round"] <= done]
        return entries

    def _check_budget(self, steps: Mapping[int, int], done: int) -> None:
        def is_too_long(rounds: int) -> bool:
            needs = ((self._clients[c], self._gradients(n, rounds, done)) for c, n in steps.items())
            return not all(client.affords(gradients) for client, gradients in needs)

        if is_too_long(self._rounds):
            last = done + bisect_left(range(done + 1, self._rounds), True, key=is_too_long)
            raise InputError(
                f"Each client's noise was fixed when the run began, and rounds that a crash undid "
                f"count too, so {self._rounds} rounds could take a client past epsilon="
                f"{self.privacy.epsilon:g}. Resume the run with rounds={max(last, 1)}, or start a "
                "new run. In a comparison, delete the unfinished runs without sharing them, and "
                "they start anew."
            )

    def of(self, client: int, examples: Examples) -> DPSGD:
        """Returns the DP-SGD of a client that is about to train on `examples`."""
        if (known := self._clients.get(client)) is None:
            steps = self._population.steps(client, examples)
            gradients = self._gradients(steps, self._noise_rounds)
            known = DPSGD.planned(self.privacy, examples.size, examples.batch_size, gradients)
            self._clients[client] = known
        if (known.examples, known.batch_size) != (examples.size, examples.batch_size):
            raise InputError(
                f"The size or the batch size of {examples.name} has changed during the run. Under "
                f"{PER_EXAMPLE}, a client's ε is counted at one sampling rate."
            )
        return known

    def charge(self, number: int, clients: Sequence[int], gradients: Iterable[float]) -> list[Any]:
        """Counts each client's `gradients` of round `number`, before the server sees the updates.

        Returns the ledger's rows for those clients. Every rank must call this, since only the rank
        that trained a lazy client knows its size.
        """
        known, counts = self._clients, zip(clients, map(int, gradients), strict=True)
        own = [(c, *_numbers(known[c].after(n))) for c, n in counts if n and c in known]
        rows = sorted({tuple(row) for theirs in self._ranks.gather(own) for row in theirs})
        if self._folder is not None and self._ranks.leads:
            self._folder.charge_clients({"round": number, "clients": rows})
        self.enter(number, rows)
        return rows

    def enter(self, number: int, rows: Sequence[Sequence[Any]]) -> None:
        """Takes in the ledger's `rows`, as they stood after round `number`."""
        trained = {client: DPSGD(self.privacy, *numbers) for client, *numbers in rows}
        self._clients |= trained
        self._largest = max([self._largest, *map(_estimate, set(trained.values()))])
        self._estimates[number] = self._largest

    def epsilon(self, number: int) -> float:
        """Returns the largest ε over the clients after round `number`. The last one is exact."""
        if number != self._rounds:
            return self._estimates[number]
        least = self._largest * (1 - _ESTIMATE_ERROR)
        return max(c.epsilon() for c in set(self._clients.values()) if _estimate(c) >= least)


def _numbers(client: DPSGD) -> tuple[Any, ...]:
    return client.examples, client.batch_size, client.multiplier, client.limit, client.taken


def _estimate(client: DPSGD) -> float:
    return client.accountant.estimate(client.taken) if client.taken else 0.0
