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
from fewsync.rounds.aggregate import Update
from fewsync.rounds.server import CLIP, Broadcast, Server
from fewsync.runs.folder import Record
from fewsync.simulation.aggregation import Aggregation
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
    aggregation: Aggregation
    personal_bytes: int
    """What a broadcast holds that a real server would not send."""

    def broadcast(self, state: RunState, round: Round) -> Broadcast:
        broadcast = state.server.broadcast(round)
        if state.clip is None:
            return broadcast
        clip = {CLIP: broadcast.x.new_tensor(state.clip)}
        return broadcast._replace(received=broadcast.received | clip)

    def play(self, state: RunState) -> tuple[RunState, Record]:
        """The next round: the state after it, and its line of the history."""
        number, server = state.round + 1, state.server
        seed_globals(derive(self.options.seed, Purpose.FORWARD, number), server.x.device)
        round = self._round(server, number, server.steps)
        broadcast = self.broadcast(state, round)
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

        unsent = self.personal_bytes + (0 if state.clip is None else server.x.element_size())
        record: Record = {
            "round": number,
            "train_loss": _mean(figures, Figure.LOSS),
            "participants": len(counted),
            "gradient_evaluations": int(figures[:, Figure.GRADIENTS].sum()),
            "bytes_up": int(figures[:, Figure.BYTES].sum()),
            "bytes_down": cohort.sent * (broadcast.nbytes - unsent),
        }
        if cohort.clock is not None:
            record |= {"virtual_time": cohort.clock, "staleness": staleness}
        if dropped := np.flatnonzero(arrived & (weights == 0)).tolist():
            record["dropped"] = self._name_dropped([training[row] for row in dropped], number)

        if self.options.privacy is not None and self.options.privacy.adaptive:
            record["clip"] = state.clip

        def client_of(row: int) -> int:
            return self.population.ids[training[row].client]

        is_large = len(server.x) >= _LARGE_MODEL or self.options.aggregator is not None
        with self.trainer.threads.all_cores() if is_large else nullcontext():
            travel = tally.total.sums.pop("travel", None)
            mean, clip = self.aggregation.result(
                tally, weights.tolist(), client_of, (broadcast, round), number, state.clip
            )
            round = replace(round, staleness=staleness, share=lambda: self._share(counted))
            stepped = None if mean is None else self._step(server, mean, round, figures, record)
        if stepped is None:
            has_failed = mean is not None or bool(dropped)
            state = replace(state, failures=state.failures + has_failed, clip=clip)
        else:
            kept = {training[r].client: own for r, own in tally.kept.items() if own and weights[r]}
            memories = state.memories | kept if kept else state.memories
            state = replace(state, server=stepped, memories=memories, failures=0, clip=clip)
            if travel is not None and counted:
                # The weighted variance of the workers' final models.
                centre = travel.div_(float(weights.sum())).square().sum().item()
                record["drift"] = max(0.0, _mean(figures, Figure.SQUARED_DISTANCE) - centre)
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
        if self.aggregation.mechanism is not None:  # The true share would give a user away.
            return self.aggregation.mechanism.rate
        population, weight = self.population, self.options.weight
        return sum(weight(population[c.client].size) for c in counted) / population.total_weight

    def _step(
        self, server: Server, mean: Update, round: Round, figures: np.ndarray, record: Record
    ) -> Server | None:
        clipped: list[Tensor] = []
        if self.options.diagnostics:
            round = replace(round, on_clip=clipped.append)
        if (stepped := server.step(mean, round)) is None:
            logger.warning("fewsync: round %d: the server's step was not finite.", record["round"])
        elif self.options.diagnostics:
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
