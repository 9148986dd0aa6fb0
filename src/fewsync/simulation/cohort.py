"""Training a whole cohort: sharing it among ranks, stacks and threads, and summing the result."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.seeding import derive
from fewsync.core.state import State
from fewsync.simulation.batches import Job
from fewsync.simulation.cluster import Cluster
from fewsync.simulation.engines.plan import Plan
from fewsync.simulation.lanes import Lanes, balanced
from fewsync.simulation.options import Options
from fewsync.simulation.population import Population
from fewsync.simulation.schedule import Member
from fewsync.simulation.state import Version
from fewsync.simulation.totals import Totals
from fewsync.simulation.worker_lane import WorkerLane

# Lazy clients are loaded in groups of at most this many, or this many examples.
_GROUP_CLIENTS, _GROUP_EXAMPLES = 256, 1 << 14
# The order of a stack's examples takes about 60 bytes for each.
_STACK_DRAWS = 1 << 22
# A step of a stack has a fixed cost, about that of this share of a full stack's clients.
_STEP_OVERHEAD = 0.2


class CohortTrainer:
    def __init__(
        self,
        algorithm: Algorithm,
        population: Population,
        options: Options,
        plan: Plan,
        lanes: Lanes,
        workers: Sequence[WorkerLane],
        cluster: Cluster,
        stateful: bool,
    ) -> None:
        self._algorithm, self._population, self._options = algorithm, population, options
        self._plan, self._lanes, self._workers = plan, lanes, workers
        self._cluster, self._stateful = cluster, stateful
        self._overhead = _STEP_OVERHEAD * plan.stack

    def train(
        self,
        members: Sequence[Member],
        versions: Mapping[int, Version],
        round_of: Callable[[int], Round],
        memories: Mapping[int, State],
    ) -> tuple[Totals, dict[int, State]]:
        """This rank's totals, and its clients' new state. `round_of` takes `Member.sent_in`."""
        rounds = {sent_in: round_of(sent_in) for sent_in in {member.sent_in for member in members}}
        for worker in self._workers:
            worker.begin_round(len(members), memories)

        def work(lane: int, stack: list[Job]) -> None:
            sent_in = stack[0].sent_in
            self._workers[lane].train(stack, versions[sent_in], rounds[sent_in])

        for jobs in self._groups(members, rounds):
            stacks = self._stacks(jobs)
            costs = [self._cost(stack) for stack in stacks]
            self._lanes.run(work, stacks, costs, regroup=self._plan.stack == 1)

        totals, changed = self._workers[0].totals, self._workers[0].new_memories
        for worker in self._workers[1:]:
            totals.absorb(worker.totals)
            changed |= worker.new_memories
        for worker in self._workers:
            del worker.totals
        return totals, changed

    def _own_rows(self, members: Sequence[Member]) -> Sequence[int]:
        cluster, loaded = self._cluster, self._population.loaded
        if self._stateful:  # A client's state stays on one rank, and so never travels.
            return [row for row, member in enumerate(members) if cluster.owns(member.client)]
        if loaded is None or cluster.size == 1:
            return range(cluster.rank, len(members), cluster.size)
        sizes = [loaded[member.client].size for member in members]
        costs = [self._options.steps(size) * self._options.batch_of(size) for size in sizes]
        return sorted(balanced(costs, cluster.size)[cluster.rank])

    def _groups(
        self, members: Sequence[Member], rounds: Mapping[int, Round]
    ) -> Iterator[list[Job]]:
        options, lazy = self._options, self._population.loaded is None
        limits = {sent_in: self._algorithm.step_limit(r) for sent_in, r in rounds.items()}
        seeds = {sent_in: derive(options.seed, sent_in) for sent_in in rounds}
        jobs: list[Job] = []
        held = 0
        for row in self._own_rows(members):
            client, sent_in, importance = members[row]
            examples = self._population[client]
            if size := examples.size:
                steps = options.steps(size)
                steps = min(steps, limits[sent_in] or steps)
                weight, seed = options.weight(size) * importance, derive(seeds[sent_in], client)
                batch_size = options.batch_of(size)
                jobs.append(Job(row, client, sent_in, weight, examples, batch_size, steps, seed))
                held += size
            full = len(jobs) >= _GROUP_CLIENTS or held >= _GROUP_EXAMPLES
            if lazy and full and len(jobs) >= self._lanes.count:
                yield jobs
                jobs, held = [], 0
        yield jobs

    def _stacks(self, jobs: list[Job]) -> list[list[Job]]:
        if self._plan.stack == 1:
            return [[job] for job in jobs]
        alike: dict[Hashable, list[Job]] = {}
        for job in sorted(jobs, key=lambda job: (-job.steps, -job.examples.size)):
            # Without padding, a stack's clients must have the same batches all the way.
            size = None if self._plan.pads else job.examples.size
            alike.setdefault((job.sent_in, job.examples.signature, size), []).append(job)
        stacks = []
        for group in alike.values():
            draws = sum(job.steps * job.batch_size for job in group)
            count = max(-(-len(group) // self._plan.stack), -(-draws // _STACK_DRAWS))
            if len(alike) < self._lanes.count:
                count = min(len(group), count + -count % self._lanes.count)
            stacks += self._cut(group, count)
        return stacks

    def _cut(self, jobs: list[Job], count: int) -> list[list[Job]]:
        """At most `count` runs of `jobs`, the costliest as cheap as it can be."""
        steps = list(accumulate((job.steps for job in jobs), initial=0))

        def runs(limit: int) -> list[list[Job]]:
            edges = [0]
            while (start := edges[-1]) < len(jobs):
                room = limit - self._overhead * jobs[start].steps
                stop = bisect_right(steps, steps[start] + room) - 1
                edges.append(min(max(stop, start + 1), start + self._plan.stack))
            return [jobs[start:stop] for start, stop in pairwise(edges)]

        limits = range(math.ceil(self._cost(jobs)) + 2)
        return runs(bisect_left(limits, True, key=lambda limit: len(runs(limit)) <= count))

    def _cost(self, stack: list[Job]) -> float:
        if self._plan.stack == 1:
            return stack[0].steps * stack[0].batch_size
        return sum(job.steps for job in stack) + self._overhead * stack[0].steps
