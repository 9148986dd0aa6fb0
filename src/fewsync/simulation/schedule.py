"""Decides which clients train in each round, from which version of the model, and how long."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Asynchrony
from fewsync.core.clock import SHORTEST, durations
from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, derive, generator, scramble
from fewsync.core.settings import Positive, checked
from fewsync.rounds.privacy import poisson_sample
from fewsync.simulation.options import Options
from fewsync.simulation.population import Census
from fewsync.simulation.samplers import ClientStats, Picked, Sampler, takes_stats


class Participant(NamedTuple):
    """A client in a cohort. `importance` is a sampler's factor on the client's weight."""

    client: int
    sent_in: int
    """The round whose model the client starts from."""
    importance: float = 1.0


class Pending(NamedTuple):
    """A client that is still training."""

    arrives_at: float
    client: int
    sent_in: int


@dataclass(frozen=True)
class Cohort:
    """One round's clients. Only an asynchronous run has `pending` clients and a `clock`."""

    participants: list[Participant]
    """The clients whose updates arrive in this round."""
    downloads: int
    """How many clients were sent the model in this round."""
    pending: tuple[Pending, ...] = ()
    clock: float | None = None


class Schedule(Protocol):
    """A way to choose each round's cohort."""

    @property
    def size(self) -> int:
        """The largest size of a cohort, or the expected size if clients join independently."""

    def cohort(
        self, number: int, pending: tuple[Pending, ...], clock: float, losses: Tensor | None
    ) -> Cohort:
        """Returns the cohort of round `number`.

        A schedule keeps no state, so the run passes in the `pending` clients and the `clock` of the
        previous cohort, and the clients' `losses` if it has any.
        """


def _draw(seed: int, number: int, population: int, count: int) -> np.ndarray:
    rng = generator(seed, Purpose.COHORT, number)
    return np.sort(rng.choice(population, count, replace=False))


def training_times(
    clients: Sequence[int], number: int, seed: int, large_delays: bool
) -> list[float]:
    """Returns the virtual time that each of the clients takes to train from round `number`.

    A client stays in one class of speed for the whole run, and its time varies within that class.
    """
    streams = [[derive(seed, Purpose.SPEED)], [derive(seed, Purpose.DURATION, number)]]
    speeds, draws = scramble(np.array(streams, np.uint64) ^ np.array(clients, np.uint64)) / 2.0**64
    times: list[float] = durations(speeds, draws, large_delays).tolist()
    return times


def synchronous_time(cohort: Cohort, number: int, seed: int, algorithm: Algorithm) -> float:
    """Returns the virtual time that a synchronous round lasts: that of its slowest client."""
    is_large = algorithm.asynchrony is not None and algorithm.asynchrony.delays == "large"
    clients = [one.client for one in cohort.participants]
    return max(training_times(clients, number, seed, is_large), default=SHORTEST)


@dataclass(frozen=True)
class Uniform:
    """Samples `size` clients in each round, uniformly and without replacement."""

    population: int
    size: int
    seed: int

    def cohort(
        self, number: int, pending: tuple[Pending, ...], clock: float, losses: Tensor | None
    ) -> Cohort:
        clients = _draw(self.seed, number, self.population, self.size).tolist()
        return Cohort([Participant(client, number) for client in clients], self.size)


@dataclass(frozen=True)
class Poisson:
    """Lets each client join each round independently, as a private run requires.

    Empty clients are sampled too, because which clients are empty is private.
    """

    population: Census
    size: int
    seed: int | None
    """With None, cohorts are drawn from the system's entropy."""

    def cohort(
        self, number: int, pending: tuple[Pending, ...], clock: float, losses: Tensor | None
    ) -> Cohort:
        count, rate = self.population.count, self.size / self.population.count
        if self.seed is None:
            joined = poisson_sample(count, rate)
        else:
            rng = generator(self.seed, Purpose.COHORT, number)
            joined = sorted(rng.choice(count, rng.binomial(count, rate), replace=False).tolist())
        clients = (c for c in map(self.population.number_of, joined) if c is not None)
        participants = [Participant(client, number) for client in clients]
        return Cohort(participants, len(participants))


class Sampled:
    """Takes each cohort from the user's `sampler`, which picks at most `per_round` clients."""

    def __init__(
        self, sampler: Sampler, population: Census, per_round: int | None, seed: int
    ) -> None:
        self._sampler: Callable[..., Picked] = sampler
        self._population, self._per_round, self._seed = population, per_round, seed
        self._takes_stats = takes_stats(sampler)
        self.size = min(per_round or population.count, len(population))

    @cached_property
    def _examples(self) -> np.ndarray:
        population = self._population
        examples = np.zeros(population.count, np.int64)
        examples[list(population.ids)] = [population.size(n) for n in range(len(population))]
        examples.flags.writeable = False
        return examples

    def _stats(self, losses: Tensor | None) -> ClientStats:
        known = np.full(self._population.count, np.nan) if losses is None else losses.numpy()
        known.flags.writeable = False
        return ClientStats(known, self._per_round, lambda: self._examples)

    def cohort(
        self, number: int, pending: tuple[Pending, ...], clock: float, losses: Tensor | None
    ) -> Cohort:
        stats = [self._stats(losses)] if self._takes_stats else []
        picked = self._sampler(number, generator(self._seed, Purpose.COHORT, number), *stats)
        pairs = picked.items() if isinstance(picked, Mapping) else ((i, 1.0) for i in picked)
        participants, seen = [], set()
        for index, importance in pairs:
            if index != int(index) or not 0 <= index < self._population.count or int(index) in seen:
                raise InputError(
                    f"The sampler picked {index} in round {number}. It must pick distinct clients "
                    f"from 0 to {self._population.count - 1}."
                )
            seen.add(int(index))
            importance = checked(f"The weight of client {index}", float(importance), Positive)
            if (client := self._population.number_of(index)) is not None:
                participants.append(Participant(client, number, importance))
        if self._per_round is not None and len(seen) > self._per_round:
            raise InputError(
                f"The sampler picked {len(seen)} clients in round {number}, but clients_per_round "
                f"is {self._per_round}. Raise clients_per_round, or leave it out."
            )
        return Cohort(sorted(participants), len(participants))


@dataclass(frozen=True)
class Arrivals:
    """Simulates asynchronous clients.

    `concurrency` clients train at any time, and a round ends when `size` of their updates have
    arrived.
    """

    population: int
    size: int
    seed: int
    concurrency: int
    large_delays: bool

    def cohort(
        self, number: int, pending: tuple[Pending, ...], clock: float, losses: Tensor | None
    ) -> Cohort:
        busy = np.sort([one.client for one in pending]).astype(np.int64)
        free = self.concurrency - len(busy)
        ranks = _draw(self.seed, number, self.population - len(busy), free)
        # The r-th idle client is r plus the number of busy clients before it. Listing the idle
        # clients would take time in proportion to the population.
        clients = ranks + np.searchsorted(busy - np.arange(len(busy)), ranks, side="right")
        started = clients.tolist()
        times = training_times(started, number, self.seed, self.large_delays)
        queue = [Pending(clock + t, c, number) for c, t in zip(started, times, strict=True)]
        queue += pending
        heapq.heapify(queue)
        arrived = [heapq.heappop(queue) for _ in range(self.size)]
        participants = sorted(Participant(one.client, one.sent_in) for one in arrived)
        return Cohort(participants, free, tuple(queue), arrived[-1].arrives_at)


def make_schedule(algorithm: Algorithm, population: Census, options: Options) -> Schedule:
    """Returns the schedule that the algorithm and the options call for, or raises `InputError`."""
    size = options.clients_per_round or population.count
    if size > population.count:
        raise InputError(
            f"clients_per_round is {size}, but there are only {population.count} clients."
        )
    asked, size = size, min(size, len(population))
    if algorithm.needs_everyone and (
        size < len(population) or options.sampler or options.drop_rate
    ):
        raise InputError(
            f"{type(algorithm).__name__} needs every client in every round, so leave out "
            "clients_per_round, sampler and drop_rate."
        )
    if privacy := options.client_privacy:
        return Poisson(population, asked, options.seed if privacy.repeatable else None)
    asynchrony = algorithm.asynchrony
    if options.sampler is None:
        if asynchrony is None:
            return Uniform(len(population), size, options.seed)
        return _arrivals(asynchrony, population, size, options.seed)
    if asynchrony is not None and asynchrony.concurrency is not None:
        raise InputError("A sampler picks synchronous cohorts, so leave concurrency out.")
    return Sampled(options.sampler, population, options.clients_per_round, options.seed)


def _arrivals(asynchrony: Asynchrony, population: Census, size: int, seed: int) -> Arrivals:
    concurrency = asynchrony.concurrency or size
    if not size <= concurrency <= population.count:
        raise InputError(
            f"concurrency is {concurrency}, but must lie between clients_per_round ({size}) and "
            f"the number of clients ({population.count})."
        )
    concurrency = min(concurrency, len(population))
    return Arrivals(len(population), size, seed, concurrency, asynchrony.delays == "large")


def stays(participant: Participant, drop_rate: float, seed: int) -> bool:
    """Returns whether a client that was sent the model reports back."""
    if not drop_rate:
        return True
    draw = derive(seed, Purpose.DROPPING, participant.sent_in, participant.client) / 2**64
    return draw >= drop_rate
