"""One simulated round: pick a cohort, train it, step, and take note."""

import logging
import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fewsync.algorithms.interface import Round
from fewsync.core.seeding import Purpose, derive, seed_globals
from fewsync.engines.engine import Figure
from fewsync.rounds.aggregate import Total
from fewsync.rounds.server import Server
from fewsync.runs.folder import Record
from fewsync.simulation.cluster import Cluster
from fewsync.simulation.cohort import CohortTrainer
from fewsync.simulation.options import Options
from fewsync.simulation.population import Population
from fewsync.simulation.schedule import Participant, Schedule, stays
from fewsync.simulation.state import RunState, Version

logger = logging.getLogger("fewsync")

_LARGE_MODEL = 1 << 22
"""Parameters from which the server's own arithmetic is worth every core."""


@dataclass
class Rounds:
    population: Population
    options: Options
    schedule: Schedule
    trainer: CohortTrainer
    cluster: Cluster

    def play(self, state: RunState) -> tuple[RunState, Record]:
        """The next round: the state after it, and its line of the history."""
        number, server = state.round + 1, state.server
        seed_globals(derive(self.options.seed, Purpose.FORWARD, number), server.x.device)
        round = self._round(server, number, server.steps)
        broadcast = server.broadcast(round)
        versions = state.versions | {number: Version(broadcast, server.steps)}
        cohort = self.schedule.cohort(number, state.pending, state.clock)
        training = [one for one in cohort.participants if stays(one, self.options)]
        sent = {
            n: (versions[n].broadcast, self._round(server, n, versions[n].steps))
            for n in {one.sent_in for one in training} - {number}
        } | {number: (broadcast, round)}

        tally = self.trainer.train(training, sent, state.memories)
        self.cluster.reduce(tally, server.x.dtype)
        figures = tally.figures.cpu().numpy()
        weights, arrived = figures[:, Figure.WEIGHT], figures[:, Figure.BYTES] > 0
        counted = [training[row] for row in np.flatnonzero(weights).tolist()]
        staleness = max((sent[n][1].staleness for n in {c.sent_in for c in counted}), default=0)

        record: Record = {
            "round": number,
            "train_loss": _mean(figures, Figure.LOSS),
            "participants": len(counted),
            "gradient_evaluations": int(figures[:, Figure.GRADIENTS].sum()),
            "bytes_up": int(figures[:, Figure.BYTES].sum()),
            "bytes_down": cohort.sent * broadcast.nbytes,
        }
        if cohort.clock is not None:
            record |= {"virtual_time": cohort.clock, "staleness": staleness}
        if dropped := np.flatnonzero(arrived & (weights == 0)).tolist():
            record["dropped"] = self._name_dropped([training[row] for row in dropped], number)

        stepped = None
        if counted:
            round = replace(round, staleness=staleness, share=lambda: self._share(counted))
            is_large = len(server.x) >= _LARGE_MODEL
            with self.trainer.threads.all_cores() if is_large else nullcontext():
                total = Total(tally.total.sums, weights.sum())
                stepped = self._step(server, total, round, figures, record)
        if stepped is None:
            state = replace(state, failures=state.failures + bool(arrived.any()))
        else:
            kept = {training[row].client: own for row, own in tally.kept.items() if weights[row]}
            memories = state.memories | kept if kept else state.memories
            state = replace(state, server=stepped, memories=memories, failures=0)
        if self.options.diagnostics:
            record["cohort"] = [self.population.ids[one.client] for one in cohort.participants]
        return replace(
            state,
            round=number,
            pending=cohort.pending,
            versions={one.sent_in: versions[one.sent_in] for one in cohort.pending},
            clock=cohort.clock or 0.0,
        ), record

    def _round(self, server: Server, number: int, steps: int) -> Round:
        """For the model that was sent in round `number`, after `steps` of the server."""
        lr = server.algorithm.lr * self.options.rate_factor(number)
        return Round(steps + 1, lr, server.algorithm.weight_decay, server.steps - steps)

    def _share(self, counted: list[Participant]) -> float:
        population, weight = self.population, self.options.weight
        return sum(weight(population[c.client].size) for c in counted) / population.total_weight

    def _step(
        self, server: Server, total: Total, round: Round, figures: np.ndarray, record: Record
    ) -> Server | None:
        mean = total.mean()
        clipped: list[Tensor] = []
        if self.options.diagnostics:
            round = replace(round, on_clip=clipped.append)
        if (stepped := server.step(mean, round)) is None:
            logger.warning("fewsync: round %d: the server's step was not finite.", record["round"])
        elif self.options.diagnostics:
            # The weighted variance of the workers' final models.
            drift = _mean(figures, Figure.SQUARED_DISTANCE) - mean["travel"].square().sum().item()
            record["drift"] = max(0.0, drift)
            record["clipped"] = clipped[0].item() if clipped else _mean(figures, Figure.CLIPPED)
            record |= server.algorithm.describe(stepped.state)
        return stepped

    def _name_dropped(self, dropped: list[Participant], number: int) -> list[int]:
        ids = sorted(self.population.ids[one.client] for one in dropped)
        if self.cluster.leads:
            named = ", ".join(map(str, ids[:10])) + (", ..." if len(ids) > 10 else "")
            noun = "client" if len(ids) == 1 else "clients"
            logger.warning(
                "fewsync: round %d: dropped %s %s: NaN or infinite.", number, noun, named
            )
        return ids


def _mean(figures: np.ndarray, figure: Figure) -> float:
    """Weighted, over the clients that count and have such a figure. NaN if there is none."""
    rows = figures[(figures[:, Figure.WEIGHT] > 0) & ~np.isnan(figures[:, figure])]
    weights = rows[:, Figure.WEIGHT]
    return float((weights * rows[:, figure]).sum() / weights.sum()) if len(rows) else math.nan
