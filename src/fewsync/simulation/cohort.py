"""Training a whole cohort: sharing it among ranks and threads, on an engine that stays right."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from fewsync.algorithms.interface import Round
from fewsync.core.seeding import derive, derive_each
from fewsync.core.state import State
from fewsync.engines.batch import Batch
from fewsync.engines.choice import Chooser
from fewsync.engines.engine import Engine, Job, Sent, Task
from fewsync.engines.heap import return_freed_memory
from fewsync.engines.loop import LoopEngine
from fewsync.engines.tally import Stat, Tally
from fewsync.engines.threads import Threads, balanced
from fewsync.engines.trace import NoShortcut
from fewsync.simulation.cluster import Cluster
from fewsync.simulation.model import RunModel
from fewsync.simulation.options import Options
from fewsync.simulation.population import Population
from fewsync.simulation.schedule import Participant

# Lazy clients are loaded in groups of at most this many, or this many examples.
_GROUP_CLIENTS, _GROUP_EXAMPLES = 256, 1 << 14


class CohortTrainer:
    def __init__(
        self,
        job: Job,
        model: RunModel,
        sample: Batch,
        population: Population,
        options: Options,
        cluster: Cluster,
        clients_keep_state: bool,
    ) -> None:
        self._job, self._model, self._sample = job, model, sample
        self._population, self._options, self._cluster = population, options, cluster
        self._clients_keep_state = clients_keep_state
        self.threads = Threads(job.cancelled)
        self.engine: Engine

    def start(self, chooser: Chooser, sent: Sent) -> None:
        self._chooser = chooser
        self._choose(sent)

    def _choose(self, sent: Sent) -> None:
        job = replace(self._job, template=self._model.template)
        self.engine, threads, cores = self._chooser.choose(job, *sent)
        self._loop = self.engine if isinstance(self.engine, LoopEngine) else LoopEngine(job)
        self.threads.resize(threads, cores)

    def train(
        self, cohort: Sequence[Participant], sent: Mapping[int, Sent], memories: Mapping[int, State]
    ) -> Tally:
        """This rank's share. `sent` is by `Participant.sent_in`.

        It starts over if the engine meets what it cannot do, or if the model turns out to carry
        Python state from one client to the next. Nothing is kept from such a try.
        """
        latest, model = sent[max(sent)], self._model
        while True:
            try:
                if model.has_changed() or not self.engine.is_current():
                    model.probe(self._sample, self._job.device(0))
                    self._choose(latest)
                tally = self._train(cohort, sent, memories)
            except NoShortcut as reason:
                self._chooser.refuse(self.engine, reason)
            else:
                model.check_untouched()
                if model.template.is_stateful or not self._loop.have_changed():
                    return tally
                # One client has left something behind for the next.
                model.template = replace(model.template, is_stateful=True)
            self._choose(latest)

    def _train(
        self, cohort: Sequence[Participant], sent: Mapping[int, Sent], memories: Mapping[int, State]
    ) -> Tally:
        engine, threads = self.engine, self.threads
        if engine.is_shortcut:  # The loop engine would allocate that memory again at once.
            return_freed_memory(sent[max(sent)].broadcast.x.nbytes)
        tallies = [Tally(len(cohort), self._job.device(n)) for n in range(threads.count)]

        in_threads = partial(threads.run, regroup=not engine.is_shortcut)
        rows = sorted(self._own_rows(cohort), key=lambda row: cohort[row].sent_in)
        for sent_in, alike in groupby(rows, lambda row: cohort[row].sent_in):
            engine.prepare(*sent[sent_in])
            for tasks in self._tasks(cohort, list(alike), sent[sent_in].round, memories):
                engine.train(tasks, sent[sent_in], tallies, in_threads)
                if engine.is_shortcut and (failed := _failed(tasks, tallies)):
                    self._loop.train(failed, sent[sent_in], tallies, in_threads)
        for other in tallies[1:]:
            tallies[0].merge(other)
        return tallies[0]

    def _own_rows(self, cohort: Sequence[Participant]) -> Sequence[int]:
        cluster, loaded = self._cluster, self._population.loaded
        if cluster.size == 1:
            return range(len(cohort))
        if self._clients_keep_state:  # It stays on one rank, and so never travels.
            return [row for row, one in enumerate(cohort) if cluster.owns(one.client)]
        if loaded is None:
            return range(cluster.rank, len(cohort), cluster.size)
        sets = [loaded[one.client] for one in cohort]
        costs = [self._options.steps(examples) * examples.batch_size for examples in sets]
        return sorted(balanced(costs, cluster.size)[cluster.rank])

    def _tasks(
        self,
        cohort: Sequence[Participant],
        rows: Sequence[int],
        round: Round,
        memories: Mapping[int, State],
    ) -> Iterator[list[Task]]:
        options, population = self._options, self._population
        limit = self._job.algorithm.step_limit(round)
        round_seed = derive(options.seed, cohort[rows[0]].sent_in)
        seeds = derive_each(round_seed, [cohort[row].client for row in rows])
        is_lazy = population.loaded is None
        tasks: list[Task] = []
        held = 0
        for row, seed in zip(rows, seeds, strict=True):
            client, _, importance = cohort[row]
            examples = population.in_training(client)
            if examples.size:
                steps, weight = options.steps(examples), options.weight(examples.size) * importance
                kept = memories.get(client, {})
                tasks.append(Task(row, weight, examples, min(steps, limit or steps), seed, kept))
                held += examples.size
            is_full = is_lazy and (len(tasks) >= _GROUP_CLIENTS or held >= _GROUP_EXAMPLES)
            if is_full and len(tasks) >= self.threads.count:
                yield tasks
                tasks, held = [], 0
        if tasks:
            yield tasks


def _failed(tasks: Sequence[Task], tallies: Sequence[Tally]) -> list[Task]:
    """Those whose updates did not count. What was noted of them is wiped."""
    weights = np.sum([t.stats.cpu().numpy()[:, Stat.WEIGHT] for t in tallies], 0).tolist()
    if failed := [task for task in tasks if not weights[task.row]]:
        for tally in tallies:
            tally.stats[[task.row for task in failed]] = 0
            for task in failed:
                tally.kept.pop(task.row, None)
    return failed
