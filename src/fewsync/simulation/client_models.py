"""Builds the model that each client would use, and scores it on that client's test set."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fewsync.adapters.copying import copy_model
from fewsync.adapters.examples import Examples, Reader
from fewsync.adapters.replica import Replica, Template
from fewsync.algorithms.interface import Algorithm, Round, has_client_models
from fewsync.algorithms.server_optimizers import FedAvg
from fewsync.core.buffers import buffer_changes, changed_buffers, set_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.core.seeding import Purpose, derive, deterministic, preserved_generators, seed_globals
from fewsync.core.state import State, prefixed, under
from fewsync.core.transport import Transport
from fewsync.engines.accumulator import Accumulator, Stat
from fewsync.engines.engine import Engine, Job, Sent, Task
from fewsync.engines.loop import LoopEngine
from fewsync.engines.order import Order
from fewsync.engines.threads import Threads
from fewsync.rounds.aggregate import Total
from fewsync.rounds.lora import first_state
from fewsync.rounds.personal import (
    PERSONAL_WEIGHTS,
    Personalised,
    as_given,
    estimate_statistics,
    keeps_statistics,
    with_personal,
)
from fewsync.rounds.server import Server
from fewsync.simulation.evaluation import Evaluator
from fewsync.simulation.model import RunModel
from fewsync.simulation.options import Options
from fewsync.simulation.population import Population
from fewsync.simulation.state import RunState, Weights

Scores = dict[str, float]

_PERSONAL = f"memory/{PERSONAL_WEIGHTS}"


@dataclass
class ClientModels:
    """Builds any client's own model, as of one round of a run.

    Clients are identified by their index in the user's sequence.
    """

    template: Template
    algorithm: Algorithm
    server: Weights
    memories: Mapping[int, State]
    population: Population | None
    """None unless the clients' models need their data, so that a `Result` can free the data."""
    options: Options

    def __call__(self, index: int) -> nn.Module:
        with (
            preserved_generators(self.server.x.device),
            deterministic(self.server.x.device),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            weights = self._weights(index, self._engine())
            model = copy_model(self.template.model, self.template.loss)[0]
        parameter_layout(model).write(weights.x, list(trainable_parameters(model).values()))
        set_buffers(model, weights.buffers)
        return model

    def weights(self, indices: Iterable[int]) -> Iterator[Weights]:
        engine = self._engine()
        return (self._weights(index, engine) for index in indices)

    def _engine(self) -> LoopEngine:
        return LoopEngine(
            Job(self.template, FedAvg(), [self.server.x.device], self.options.augment)
        )

    def _weights(self, index: int, engine: LoopEngine) -> Weights:
        x, buffers = self.server
        kept = {name: value.to(x.device) for name, value in self.memories.get(index, {}).items()}
        if not kept and (lora := self.options.lora) is not None and lora.ranks:
            kept = first_state(self.algorithm, x, lora.ranks[index])
        if memory := under("memory", kept):
            x = self.algorithm.client_weights(x, memory)
        own = Weights(x, buffers | under("buffer", kept))
        if self.population is None or (client := self.population.number_of(index)) is None:
            return own
        if not (examples := self.population[client]).size:
            return own
        seed = derive(self.options.seed, Purpose.FINETUNING, client)
        if memory and _needs_statistics(self.algorithm, self.template.model):
            own = self._with_statistics(own, Task(0, 1.0, examples, examples.batches, seed, {}))
        if not self.options.finetune_epochs:
            return own
        steps = self.options.finetune_epochs * examples.batches
        return self._finetuned(own, Task(0, 1.0, examples, steps, seed, {}), engine)

    def _with_statistics(self, own: Weights, task: Task) -> Weights:
        """Returns `own` with the BatchNorm statistics of its weights on the client's data."""
        replica, order = Replica(self.template, own.x.device), Order([task])
        replica.load(*own)

        def run(step: int) -> None:
            batch = task.load(order.indices(0, step), step, self.options.augment, replica.device)
            with replica.acting(), self.template.randomness.of(task.seed, step, replica.device):
                replica.forward(batch)

        # BatchNorm may refuse a last batch of one example.
        passes = (
            (n, partial(run, step))
            for step, n in enumerate(order.counts.tolist())
            if n > 1 or not step
        )
        return Weights(own.x, own.buffers | estimate_statistics(replica.module, passes))

    def _finetuned(self, start: Weights, task: Task, engine: LoopEngine) -> Weights:
        """Fine-tunes `start` by one round of FedAvg on this client alone.

        Returns `start` itself if the result is not finite.
        """
        options, device = self.options, start.x.device
        lr = self.algorithm.lr if options.finetune_lr is None else options.finetune_lr
        alone = Server.start(engine.job.algorithm, parameter_layout(self.template.model), *start)
        round = Round(1, lr, self.algorithm.weight_decay, layout=alone.layout)
        accumulator = Accumulator(1, device)
        seed_globals(task.seed, device)
        engine.train_client(0, task, Sent(alone.broadcast(round), round), accumulator)
        stepped = (
            alone.step(accumulator.total.mean(), round)
            if accumulator.stats[0, Stat.WEIGHT]
            else None
        )
        return start if stepped is None else Weights(stepped.x, stepped.buffers)


def _needs_statistics(algorithm: Algorithm, model: nn.Module) -> bool:
    return has_client_models(as_given(algorithm)) and any(map(keeps_statistics, model.modules()))


def read_tests(given: Any, clients: int, read: Reader) -> dict[int, Examples]:
    """Returns the clients' test sets by client index, leaving out missing and empty sets."""
    if isinstance(given, Mapping) or not hasattr(given, "__len__") or len(given) != clients:
        raise InputError(f"client_test must be a sequence of {clients} sets, one for each client.")
    sets = (
        (index, read(data, f"client {index}'s test set", is_scored=True))
        for index in range(clients)
        if (data := given[index]) is not None
    )
    if tests := {index: examples for index, examples in sets if examples.size}:
        return tests
    raise InputError("Every set in client_test is empty.")


class OwnModels:
    """Builds and scores the clients' models from their state, which is spread over the ranks."""

    def __init__(
        self,
        model: RunModel,
        algorithm: Algorithm,
        personal: frozenset[str],
        tests: Mapping[int, Examples],
        population: Population,
        options: Options,
        ranks: Transport,
        threads: Threads,
    ) -> None:
        self._model, self._algorithm, self._personal = model, algorithm, personal
        self._population, self._options, self._ranks = population, options, ranks
        self._tests = {i: t for i, t in tests.items() if ranks.owns(population.number_of(i) or 0)}
        self._tested = list(tests)
        self._next = dict[str, Examples]()
        self._scored: dict[int, tuple[State, dict[str, Any]]] = {}
        self.replace_the_servers = not as_given(algorithm).has_server_model
        """Whether the clients' models are scored in place of the server's."""
        # A metric such as AUC could fail on one client's few examples.
        self._evaluate = Evaluator(self._next, replace(options, metrics={}), threads)

    def averaged(self, weights: Weights, memories: dict[int, State]) -> Weights:
        """Returns the server's model, with the mean of the clients' personal tensors.

        The server's copies of those tensors are never trained. Privacy for whole clients keeps them
        all the same, since the mean has no noise to protect it. Every rank must call this.
        """
        if not self._options.personal or self._options.client_privacy:
            return weights
        kept = [memories[client] for client in sorted(memories)]
        names = [n for n in kept[0] if n == _PERSONAL or n.startswith("buffer/")] if kept else []
        stacks = {name: torch.stack([one[name] for one in kept]) for name in names}
        own = under("buffer", stacks)
        first = {name: weights.buffers[name].expand_as(stack) for name, stack in own.items()}
        changes = prefixed("buffer", buffer_changes(own, first))
        sums = {name: value.sum(0) for name, value in (stacks | changes).items()}
        total = Total()
        for count, part in self._ranks.gather((len(kept), sums)):
            total.merge(Total({n: v.to(weights.x.device) for n, v in part.items()}, count))
        mean = total.mean()
        x = (
            with_personal(self._algorithm, weights.x, mean[_PERSONAL])
            if _PERSONAL in mean
            else None
        )
        buffers = changed_buffers(weights.buffers, under("buffer", mean))
        return Weights(weights.x if x is None else x, buffers)

    def for_server(self, changed: Weights, shown: Weights, server: Weights) -> Weights:
        """Returns the `server` weights with a callback's edits applied.

        The callback was given `shown`, the result of `averaged`, and left it as `changed`.
        """
        x = server.x.where(changed.x == shown.x, changed.x)
        buffers = {n: b for n, b in changed.buffers.items() if b is not shown.buffers[n]}
        is_personal = not self._personal.isdisjoint(buffers)
        if isinstance(self._algorithm, Personalised):
            is_personal |= bool(self._algorithm.parts.part(changed.x != shown.x, True).any())
        if is_personal:
            raise InputError(
                "A callback has changed a personal tensor. Each client has its own copy of that "
                "tensor, so the change could not take effect. Change only shared tensors."
            )
        return Weights(x, server.buffers | buffers)

    def gathered(self, weights: Weights, memories: dict[int, State]) -> ClientModels | None:
        """Returns every client's model, on every rank, or None if all use the server's model."""
        if self._personal or has_client_models(self._algorithm):
            return self._at(weights, self._ranks.gather_dicts(memories))
        return self._at(weights, {}) if self._options.finetune_epochs else None

    def scores(self, weights: Weights, memories: dict[int, State], engine: Engine) -> list[Scores]:
        """Returns every client's scores. Each rank computes those of the clients that it owns.

        A client whose personal tensors have never been trained has no model of its own to score.
        """
        trained = {self._population.ids[client] for client in memories}
        all_count = not self._personal or self._options.finetune_epochs
        tests = {i: test for i, test in self._tests.items() if all_count or i in trained}
        models, own = self._at(weights, memories).weights(tests), {}
        for (index, test), model in zip(tests.items(), models, strict=True):
            self._next["client"] = test
            scores = self._evaluate(engine, model, 0)
            own[index] = {name.removeprefix("client_"): value for name, value in scores.items()}
        found = self._ranks.gather_dicts(own)
        return [found.get(index, {}) for index in range(self._population.count)]

    def mean_scores(self, evaluate: Evaluator, state: RunState, engine: Engine) -> dict[str, Any]:
        """Returns the unweighted mean of what `evaluate` gives for each trained client's model.

        Only the clients that have trained since the last call are scored again.
        """
        memories, known = state.memories, self._scored
        stale = [c for c, memory in memories.items() if known.get(c, (None,))[0] is not memory]
        indices = (self._population.ids[client] for client in stale)
        for client, own in zip(
            stale, self._at(state.weights, memories).weights(indices), strict=True
        ):
            known[client] = memories[client], evaluate(engine, own, 0)
        found = self._ranks.gather_dicts({client: known[client][1] for client in memories})
        rows = [found[client] for client in sorted(found)] or [evaluate(engine, state.weights, 0)]
        return {name: np.mean([row[name] for row in rows], axis=0).tolist() for name in rows[0]}

    def summary(self, scores: Sequence[Scores]) -> Scores:
        """Returns the history's entries, with a count of the clients that could not be scored."""
        unscored = sum(not scores[index] for index in self._tested)
        return summarised(scores) | ({"client_untrained": unscored} if unscored else {})

    def _at(self, weights: Weights, memories: dict[int, State]) -> ClientModels:
        by_index = {self._population.ids[client]: kept for client, kept in memories.items()}
        template = self._model.template
        uses_data = self._options.finetune_epochs or _needs_statistics(
            self._algorithm, template.model
        )
        data = self._population if uses_data else None
        return ClientModels(template, self._algorithm, weights, by_index, data, self._options)


def summarised(scores: Sequence[Scores]) -> Scores:
    """Returns the mean, the worst tenth's mean and the standard deviation of each score."""
    record: Scores = {}
    for name, sign in (("loss", -1), ("accuracy", 1)):
        values = np.array([one[name] for one in scores if name in one])
        if name == "accuracy":  # It is NaN for a set whose labels are all ignored.
            values = values[~np.isnan(values)]
        if len(values):
            worst = sign * np.sort(sign * values)[: math.ceil(len(values) / 10)]
            with np.errstate(invalid="ignore"):
                figures = {"": values.mean(), "_worst": worst.mean(), "_std": values.std()}
            record |= {f"client_{name}{ending}": float(v) for ending, v in figures.items()}
    return record
