"""Trains a cohort, whose clients it shares among ranks and threads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

from fewsync.adapters.examples import Examples
from fewsync.core.seeding import derive, derive_each, generator
from fewsync.core.state import State
from fewsync.core.transport import Transport
from fewsync.engines.accumulator import Accumulator
from fewsync.engines.engine import Engine, Job, Sent, Task
from fewsync.engines.heap import return_freed_memory
from fewsync.engines.loop import LoopEngine
from fewsync.engines.threads import Threads, balanced
from fewsync.engines.trial import CHECKED_CLIENTS
from fewsync.rounds.facts import facts_for
from fewsync.simulation.full_loss import FullLoss
from fewsync.simulation.options import Options
from fewsync.simulation.population import Population
from fewsync.simulation.schedule import Participant
from fewsync.simulation.spending import Spending

# Lazy clients are loaded in groups of at most this many, or this many examples.
_GROUP_CLIENTS, _GROUP_EXAMPLES = 256, 1 << 14
_RECENT_CLIENTS = 8
"""At most this many clients of the last cohort are kept for the next check of the engine."""


class CohortTrainer:
    """Turns a cohort into tasks, and has an engine train this rank's share of them."""

    def __init__(
        self,
        job: Job,
        population: Population,
        options: Options,
        cluster: Transport,
        threads: Threads,
        clients_keep_state: bool,
        spending: Spending | None = None,
    ) -> None:
        self._job, self._population, self._options = job, population, options
        self._cluster, self.threads = cluster, threads
        self._clients_keep_state, self._spending = clients_keep_state, spending
        self._work: dict[int, tuple[Examples, int, int]] = {}
        """The examples, the number of steps and the weight of each client that is not lazy."""
        self._recent: list[tuple[int, Task]] = []
        """A few clients of the last cohort, each with its task."""
        self.steps_taken = 0
        self._full_loss = FullLoss(options, threads)

    def tasks_to_check(self, sent: Sent) -> list[Task]:
        """Returns a few clients' tasks for a check, from the last cohort if there has been one."""
        population = self._population
        facts = partial(facts_for, self._job.algorithm, sent.broadcast.x)
        known = (
            Task(0, 1, examples, steps, 0, {}, facts(index, examples.size))
            for index, (examples, steps) in zip(
                population.ids, population.inspected.items(), strict=False
            )
        )
        # A recent task's steps may have been cut short by the algorithm's limit in its own round.
        recent = [t._replace(steps=population.steps(c, t.examples)) for c, t in self._recent]
        tasks = recent or list(known)
        # The largest client is the likeliest to have a full batch. The others vary between checks.
        largest = max(range(len(tasks)), key=lambda row: tasks[row].examples.size)
        others = generator(sent.round.number).permutation(len(tasks))[:CHECKED_CLIENTS].tolist()
        rows = list(dict.fromkeys([largest, *others]))[:CHECKED_CLIENTS]
        limit = self._job.algorithm.step_limit(sent.round) or math.inf
        return [tasks[r]._replace(steps=int(min(tasks[r].steps, limit))) for r in rows]

    def train(
        self,
        engine: Engine,
        loop: LoopEngine,
        cohort: Sequence[Participant],
        sent: Mapping[int, Sent],
        memories: Mapping[int, State],
        seed: int,
    ) -> Accumulator:
        """Trains this rank's share of the cohort. `sent` is keyed by `Participant.sent_in`.

        `loop` trains again any client whose update was not finite on a fast `engine`.
        """
        threads = self.threads
        if engine.is_fast_path:  # The loop engine would allocate that memory again at once.
            return_freed_memory(sent[max(sent)].broadcast.x.nbytes)
        accumulators = [Accumulator(len(cohort), self._job.device(n)) for n in range(threads.count)]

        in_threads = partial(threads.run, regroup=not engine.is_fast_path)
        rows = sorted(self._own_rows(cohort), key=lambda row: cohort[row].sent_in)
        for sent_in, alike in groupby(rows, lambda row: cohort[row].sent_in):
            engine.prepare(*sent[sent_in])
            for tasks in self._tasks(cohort, list(alike), sent[sent_in], memories, seed, loop):
                engine.train(tasks, sent[sent_in], accumulators, in_threads)
                if engine.is_fast_path:
                    loop.train_failed(tasks, sent[sent_in], accumulators, in_threads)
                self.steps_taken += sum(task.steps for task in tasks)
                recent = tasks[:: -(-len(tasks) // _RECENT_CLIENTS)]
                self._recent = [(cohort[task.row].client, task) for task in recent]
        for other in accumulators[1:]:
            accumulators[0].merge(other)
        return accumulators[0]

    def _own_rows(self, cohort: Sequence[Participant]) -> Sequence[int]:
        cluster, loaded = self._cluster, self._population.loaded
        if cluster.size == 1:
            return range(len(cohort))
        if self._clients_keep_state:  # Pin clients to ranks, so their state is never sent.
            return [row for row, one in enumerate(cohort) if cluster.owns(one.client)]
        if loaded is None:
            return range(cluster.rank, len(cohort), cluster.size)
        sets = [(one.client, loaded[one.client]) for one in cohort]
        costs = [self._population.steps(client, each) * each.batch_size for client, each in sets]
        return sorted(balanced(costs, cluster.size)[cluster.rank])

    def _tasks(
        self,
        cohort: Sequence[Participant],
        rows: Sequence[int],
        sent: Sent,
        memories: Mapping[int, State],
        seed: int,
        loop: LoopEngine,
    ) -> Iterator[list[Task]]:
        algorithm = self._job.algorithm
        limit = algorithm.step_limit(sent.round)
        chosen = [cohort[row] for row in rows]
        seeds = derive_each(derive(seed, chosen[0].sent_in), [one.client for one in chosen])
        is_lazy, known = self._population.loaded is None, self._work.get
        tasks: list[Task] = []
        held = 0
        for row, (client, _, importance), own in zip(rows, chosen, seeds, strict=True):
            examples, steps, weight = known(client) or self._work_of(client)
            if not steps:
                continue
            kept, steps = memories.get(client, {}), min(steps, limit) if limit else steps
            dp_sgd = self._spending.of(client, examples) if self._spending else None
            tasks.append(Task(row, weight * importance, examples, steps, own, kept, {}, dp_sgd))
            if algorithm.asks_for:
                index, loss = (
                    self._population.ids[client],
                    partial(self._full_loss, loop, tasks[-1], sent),
                )
                facts = facts_for(algorithm, sent.broadcast.x, index, examples.size, loss)
                tasks[-1] = tasks[-1]._replace(facts=facts)
            if is_lazy:
                held += examples.size
                is_full = len(tasks) >= _GROUP_CLIENTS or held >= _GROUP_EXAMPLES
                if is_full and len(tasks) >= self.threads.count:
                    yield tasks
                    tasks, held = [], 0
        if tasks:
            yield tasks

    def _work_of(self, client: int) -> tuple[Examples, int, int]:
        examples = self._population.in_training(client)
        steps = self._population.steps(client, examples) if examples.size else 0
        work = examples, steps, self._options.weight(examples.size)
        if self._population.loaded is not None:
            self._work[client] = work
        return work
