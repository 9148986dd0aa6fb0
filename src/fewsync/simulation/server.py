"""One round, from the server's side: send, collect, step and take note."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.algorithms.rehearsal import blank_upload
from fewsync.core.buffers import buffer_changes, changed_buffers
from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.core.state import State, cloned, prefixed, size_in_bytes, under
from fewsync.runs.folder import Record
from fewsync.simulation.cluster import Cluster
from fewsync.simulation.cohort import CohortTrainer
from fewsync.simulation.lanes import Lanes
from fewsync.simulation.options import Options
from fewsync.simulation.population import Population
from fewsync.simulation.schedule import Member, Schedule, stays
from fewsync.simulation.state import RunState, Version, Weights
from fewsync.simulation.totals import Column, Totals

logger = logging.getLogger("fewsync")

_LARGE_MODEL = 1 << 22
"""Parameters from which the server's own arithmetic is worth every core."""


@dataclass
class Server:
    algorithm: Algorithm
    population: Population
    options: Options
    schedule: Schedule
    trainer: CohortTrainer
    lanes: Lanes
    cluster: Cluster

    def play(self, state: RunState) -> tuple[RunState, Record]:
        """The next round: the state after it, and its line of the history."""
        number, x = state.round + 1, state.weights.x
        seed_globals(derive(self.options.seed, Purpose.FORWARD, number), x.device)
        round = self._round(number, state.steps, staleness=0)
        sent = Version(state.weights, self.algorithm.broadcast(state.server, round), state.steps)
        versions = state.versions | {number: sent}
        cohort = self.schedule.cohort(number, state.flights, state.clock)
        members = [member for member in cohort.members if stays(member, self.options)]

        def round_of(sent_in: int) -> Round:
            steps = versions[sent_in].steps
            return self._round(sent_in, steps, staleness=state.steps - steps)

        totals, memories = self.trainer.train(members, versions, round_of, state.memories)
        self.cluster.reduce(totals, lambda: self._blank(sent, round), x.dtype)
        rows = totals.table.tolist()
        counted = [m for m, row in zip(members, rows, strict=True) if row[Column.WEIGHT]]
        arrived = [m for m, row in zip(members, rows, strict=True) if row[Column.BYTES]]
        staleness = max((state.steps - versions[m.sent_in].steps for m in counted), default=0)

        record: Record = {
            "round": number,
            "train_loss": totals.mean(Column.LOSS),
            "participants": len(counted),
            "gradient_evaluations": int(totals.total(Column.GRADIENTS)),
            "bytes_up": int(totals.total(Column.BYTES)),
            "bytes_down": cohort.sent
            * (x.nbytes + size_in_bytes(state.weights.buffers) + size_in_bytes(sent.received)),
        }
        if cohort.clock is not None:
            record |= {"virtual_time": cohort.clock, "staleness": staleness}
        if len(counted) < len(arrived):
            record["dropped"] = self._name_dropped(set(arrived) - set(counted), number)

        stepped = None
        if counted:
            round = replace(round, staleness=staleness, share=self._share(counted))
            with self.lanes.all_cores() if len(x) >= _LARGE_MODEL else nullcontext():
                stepped = self._step(state, totals, round, record)
        if stepped is None:
            state = replace(state, failures=state.failures + bool(arrived))
        else:
            state = replace(stepped, memories=state.memories | memories)
        if self.options.diagnostics:
            record["cohort"] = [self.population.ids[member.client] for member in cohort.members]
        return replace(
            state,
            round=number,
            flights=cohort.flights,
            versions={flight.sent_in: versions[flight.sent_in] for flight in cohort.flights},
            clock=cohort.clock or 0.0,
        ), record

    def _round(self, number: int, steps: int, staleness: int) -> Round:
        lr = self.algorithm.lr * self.options.rate_factor(number)
        return Round(steps + 1, lr, self.algorithm.weight_decay, staleness)

    def _share(self, members: list[Member]) -> Callable[[], float]:
        population, weight = self.population, self.options.weight
        return lambda: (
            sum(weight(population[m.client].size) for m in members) / population.total_weight
        )

    def _step(
        self, state: RunState, totals: Totals, round: Round, record: Record
    ) -> RunState | None:
        """The state after the server's step, or None if that is not finite."""
        weight = totals.total(Column.WEIGHT)
        mean = {name: value.div_(weight) for name, value in totals.sums.items()}
        x, server = state.weights.x.clone(), cloned(state.server)
        clipped: list[Tensor] = []
        if self.options.diagnostics:
            round = replace(round, on_clip=clipped.append)
        self.algorithm.apply(x, server, under("upload", mean), round)
        if not torch.stack([value.sum() for value in (x, *server.values())]).isfinite().all():
            logger.warning("fewsync: round %d: the server's step was not finite.", record["round"])
            return None
        if self.options.diagnostics:
            # The weighted variance of the workers' final models.
            drift = totals.mean(Column.SQUARED_DISTANCE) - mean["travel"].square().sum().item()
            record["drift"] = max(0.0, drift)
            record["clipped"] = clipped[0].item() if clipped else totals.mean(Column.CLIPPED)
            record |= self.algorithm.describe(server)
        weights = Weights(x, changed_buffers(state.weights.buffers, under("buffer", mean)))
        return replace(state, weights=weights, server=server, steps=state.steps + 1, failures=0)

    def _blank(self, sent: Version, round: Round) -> State:
        x, buffers = sent.weights
        sums = prefixed("upload", blank_upload(self.algorithm, x, sent.received, round))
        sums |= prefixed("buffer", buffer_changes(buffers, buffers))
        return sums | {"travel": torch.zeros_like(x)} if self.options.diagnostics else sums

    def _name_dropped(self, members: set[Member], number: int) -> list[int]:
        ids = sorted(self.population.ids[member.client] for member in members)
        if self.cluster.leads:
            named = ", ".join(map(str, ids[:10])) + (", ..." if len(ids) > 10 else "")
            noun = "client" if len(ids) == 1 else "clients"
            logger.warning(
                "fewsync: round %d: dropped %s %s: NaN or infinite.", number, noun, named
            )
        return ids
