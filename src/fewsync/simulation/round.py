"""One simulated round: samples a cohort, trains it, steps the server and records the round."""

import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fewsync.algorithms.interface import Round
from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.core.state import State
from fewsync.core.transport import Transport
from fewsync.engines.accumulator import Accumulator, Stat
from fewsync.engines.engine import Sent
from fewsync.engines.threads import Threads
from fewsync.rounds.server import Broadcast, Server
from fewsync.runs.folder import Record
from fewsync.simulation.aggregation import Aggregation
from fewsync.simulation.lora import Averaging
from fewsync.simulation.options import Options
from fewsync.simulation.population import Census
from fewsync.simulation.samplers import takes_stats
from fewsync.simulation.schedule import Cohort, Participant, Schedule, stays, synchronous_time
from fewsync.simulation.state import RunState, Version

logger = logging.getLogger("fewsync")

_LARGE_MODEL = 1 << 22
"""The number of parameters from which the server's arithmetic is worth running on every core."""


class Trainer(Protocol):
    """What trains a cohort: the `Supervisor` of a simulation, or the real sites of a study."""

    threads: Threads

    def load_frozen(self, weights: State) -> None:
        """Gives frozen weights the new values that the server has computed."""

    def train(
        self,
        cohort: Sequence[Participant],
        sent: Mapping[int, Sent],
        memories: Mapping[int, State],
        seed: int,
    ) -> Accumulator:
        """Trains the cohort, and returns its results. `sent` is keyed by `Participant.sent_in`."""


@dataclass
class RoundRunner:
    """Runs one round at a time. Each round takes a `RunState`, and returns a new one."""

    population: Census
    options: Options
    schedule: Schedule
    trainer: Trainer
    cluster: Transport
    aggregation: Aggregation
    personal_bytes: int
    """The size of the personal tensors in a broadcast, which a real server would not send."""
    lora: Averaging

    @cached_property
    def _sampler_takes_stats(self) -> bool:
        return self.options.sampler is not None and takes_stats(self.options.sampler)

    def run(self, state: RunState) -> tuple[RunState, Record]:
        """Runs the next round, and returns the new state and the round's entry in the history."""
        number, server = state.round + 1, state.server
        cohort, seed = self._draw(state)
        seed_globals(derive(seed, Purpose.FORWARD, number), server.x.device)
        round = _round(self.options, server, number, server.steps)
        broadcast = _broadcast(state, round)
        training = [one for one in cohort.participants if stays(one, self.options.drop_rate, seed)]
        # In an asynchronous run, some clients start from the model of an earlier round.
        versions = state.versions | {number: Version(broadcast, server.steps)}
        sent = {
            n: Sent(versions[n].broadcast, _round(self.options, server, n, versions[n].steps))
            for n in {one.sent_in for one in training} - {number}
        } | {number: Sent(broadcast, round)}

        ids = self.population.ids
        memories = self.lora.memories(state, training, ids)
        self.trainer.load_frozen({name: server.buffers[name] for name in server.frozen})
        accumulator = self.trainer.train(training, sent, memories, seed)
        accumulator.all_reduce(self.cluster, server.x.dtype)

        stats = accumulator.stats.cpu().numpy()
        if (spending := self.aggregation.spending) is not None:
            spending.charge(number, [one.client for one in training], stats[:, Stat.GRADIENTS])
        counted = [training[row] for row in np.flatnonzero(stats[:, Stat.WEIGHT]).tolist()]
        staleness = max((sent[n].round.staleness for n in {c.sent_in for c in counted}), default=0)
        record = self._record(state, cohort, training, stats, broadcast, staleness)
        # Which clients are empty is private.
        clients = self.population.count if self.options.client_privacy else len(self.population)
        share = partial(self._share, counted)
        round = replace(round, staleness=staleness, share=share, clients=clients)
        if self._sampler_takes_stats:
            state = replace(state, losses=self._latest_losses(state, training, stats))
        is_large = len(server.x) >= _LARGE_MODEL or self.options.aggregator is not None
        with self.trainer.threads.all_cores() if is_large else nullcontext():
            state, diagnostics = self._step(
                state, round, sent[number], training, accumulator, stats
            )
        if self.options.lora is not None:
            asked = [ids[one.client] for one in cohort.participants]
            heard = [ids[training[row].client] for row in np.flatnonzero(stats[:, Stat.BYTES])]
            state = self.lora.count_bytes(record, state, asked, heard, state.server is not server)
        if self.options.diagnostics:
            diagnostics["cohort"] = [self.population.ids[c.client] for c in cohort.participants]
        return replace(
            state,
            round=number,
            pending=cohort.pending,
            versions={one.sent_in: versions[one.sent_in] for one in cohort.pending},
            clock=record.get("virtual_time", 0.0),
        ), record | diagnostics

    def _draw(self, state: RunState) -> tuple[Cohort, int]:
        """Returns the next cohort, and the seed for its clients' random draws."""
        number, mechanism = state.round + 1, self.aggregation.mechanism
        draw = partial(self.schedule.cohort, number, state.pending, state.clock, state.losses)
        if mechanism is None or mechanism.privacy.repeatable:
            return draw(), self.options.seed
        # A client's batches and dropout follow from the seed and its place in the list. With a
        # known seed, removing one client would change the updates of all those after it.
        seed = secrets.randbits(63) if mechanism.multiplier else self.options.seed
        seed, *clients = self.cluster.from_leader(
            lambda: [seed, *(one.client for one in draw().participants)]
        )
        return Cohort([Participant(client, number) for client in clients], len(clients)), seed

    def _step(
        self,
        state: RunState,
        round: Round,
        sent: Sent,
        training: list[Participant],
        accumulator: Accumulator,
        stats: np.ndarray,
    ) -> tuple[RunState, Record]:
        """Aggregates the updates and steps the server. Returns the new state and diagnostics.

        Clients keep their new state only if the server's step succeeds.
        """
        number, client_weights = state.round + 1, stats[:, Stat.WEIGHT]
        delta = accumulator.total.delta
        mean, uploads, clip = self.aggregation.result(
            accumulator,
            client_weights.tolist(),
            lambda row: (self.population.ids[training[row].client], training[row].importance),
            sent,
            number,
            state.clip,
        )
        failures = state.failures + bool(_dropped(stats))
        if mean is None:
            return replace(state, failures=failures, clip=clip), {}
        clipped: list[Tensor] = []
        if self.options.diagnostics:
            round = replace(round, on_clip=clipped.append)
        if (server := self.lora.step(state.server, mean, uploads, round)) is None:
            logger.warning("fewsync: round %d: the server's step was not finite.", number)
            return replace(state, failures=state.failures + 1, clip=clip), {}

        diagnostics: Record = {}
        if self.options.diagnostics:
            diagnostics["clipped"] = clipped[0].item() if clipped else _mean(stats, Stat.CLIPPED)
            diagnostics |= server.algorithm.describe(server.state)
        if delta is not None and client_weights.any():
            # The weighted variance of the clients' final models.
            centre = delta.div_(float(client_weights.sum())).square().sum().item()
            diagnostics["drift"] = max(0.0, _mean(stats, Stat.SQUARED_DISTANCE) - centre)
        kept = {
            training[r].client: k for r, k in accumulator.kept.items() if k and client_weights[r]
        }
        memories = state.memories | kept if kept else state.memories
        if client_weights.any():  # Otherwise this was a private round's step on noise alone.
            failures = 0
        state = replace(state, server=server, memories=memories, failures=failures, clip=clip)
        return state, diagnostics

    def _record(
        self,
        state: RunState,
        cohort: Cohort,
        training: list[Participant],
        stats: np.ndarray,
        broadcast: Broadcast,
        staleness: int,
    ) -> Record:
        record: Record = {
            "round": state.round + 1,
            "train_loss": _mean(stats, Stat.LOSS),
            "participants": int(np.count_nonzero(stats[:, Stat.WEIGHT])),
            "gradient_evaluations": int(stats[:, Stat.GRADIENTS].sum()),
            "bytes_up": int(stats[:, Stat.BYTES].sum()),
            "bytes_down": cohort.downloads * (broadcast.nbytes - self.personal_bytes),
        }
        if self.options.example_privacy:  # The clients report no loss.
            del record["train_loss"]
        if cohort.clock is not None:
            record |= {"virtual_time": cohort.clock, "staleness": staleness}
        # A private run's clock would reveal who joined. A run that an earlier release began has no
        # time for its first rounds, so its clock stays at 0.
        elif not self.options.client_privacy and (state.clock or not state.round):
            seed, algorithm = self.options.seed, state.server.algorithm
            time = synchronous_time(cohort, record["round"], seed, algorithm)
            record["virtual_time"] = state.clock + time
        if dropped := [training[row] for row in _dropped(stats)]:
            record["dropped"] = self._name_dropped(dropped, record["round"])
        if self.options.privacy is not None and self.options.privacy.adaptive:
            record["clip"] = state.clip
        return record

    def _latest_losses(
        self, state: RunState, training: list[Participant], stats: np.ndarray
    ) -> Tensor:
        """Returns `RunState.losses`, updated with those of the clients whose updates counted."""
        count = self.population.count
        losses = np.full(count, np.nan) if state.losses is None else state.losses.numpy().copy()
        for row in np.flatnonzero(stats[:, Stat.WEIGHT]).tolist():
            losses[self.population.ids[training[row].client]] = stats[row, Stat.LOSS]
        return torch.from_numpy(losses)

    def _share(self, counted: list[Participant]) -> float:
        if self.aggregation.mechanism is not None:  # The true share would leak who joined.
            return self.aggregation.mechanism.rate
        population, weight = self.population, self.options.weight
        return sum(weight(population.size(c.client)) for c in counted) / population.total_weight

    def _name_dropped(self, dropped: list[Participant], number: int) -> list[int]:
        ids = sorted(self.population.ids[one.client] for one in dropped)
        if self.cluster.leads:
            named = ", ".join(map(str, ids[:10])) + (", ..." if len(ids) > 10 else "")
            noun = "client" if len(ids) == 1 else "clients"
            logger.warning(
                "fewsync: round %d: dropped %s %s: NaN or infinite.", number, noun, named
            )
        return ids


def next_sent(state: RunState, options: Options) -> Sent:
    """Returns what the server would send next, for choosing or checking an engine.

    The learning rate is that of the latest round, or of round 1 if no round has run.
    """
    round = _round(options, state.server, max(1, state.round), state.server.steps)
    return Sent(_broadcast(state, round), round)


def _round(options: Options, server: Server, number: int, steps: int) -> Round:
    """Returns the `Round` of the model sent in round `number`, after `steps` server steps."""
    lr = server.algorithm.lr * options.rate_factor(number)
    decay, staleness = server.algorithm.weight_decay, server.steps - steps
    return Round(steps + 1, lr, decay, staleness, layout=server.layout)


def _broadcast(state: RunState, round: Round) -> Broadcast:
    """Returns what the server sends in `round`, including a private run's clipping norm."""
    broadcast = state.server.broadcast(round)
    if state.clip is None:
        return broadcast
    return broadcast._replace(clip=broadcast.x.new_tensor(state.clip))


def _dropped(stats: np.ndarray) -> list[int]:
    """Returns the rows of the clients whose update arrived but was not finite."""
    return np.flatnonzero((stats[:, Stat.BYTES] > 0) & (stats[:, Stat.WEIGHT] == 0)).tolist()


def _mean(stats: np.ndarray, stat: Stat) -> float:
    """Returns the weighted mean of `stat` over the counted clients that have it, or else NaN."""
    rows = stats[(stats[:, Stat.WEIGHT] > 0) & ~np.isnan(stats[:, stat])]
    weights = rows[:, Stat.WEIGHT]
    return float((weights * rows[:, stat]).sum() / weights.sum()) if len(rows) else math.nan
