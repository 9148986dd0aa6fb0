"""The model that each client would really use, and how well it does on that client's test set."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.algorithms.server_optimizers import FedAvg
from fewsync.core.buffers import set_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.core.seeding import Purpose, derive, preserved_generators, seed_globals
from fewsync.core.state import State, under
from fewsync.engines.copying import copy_model
from fewsync.engines.engine import Engine, Job, Sent, Task
from fewsync.engines.examples import Examples, Reader
from fewsync.engines.loop import LoopEngine
from fewsync.engines.replica import Template
from fewsync.engines.tally import Stat, Tally
from fewsync.engines.threads import Threads
from fewsync.rounds.server import Server
from fewsync.simulation.cluster import Cluster
from fewsync.simulation.evaluation import Evaluator
from fewsync.simulation.model import RunModel
from fewsync.simulation.options import Options
from fewsync.simulation.population import Population
from fewsync.simulation.state import Weights

Scores = dict[str, float]


@dataclass
class ClientModels:
    """At one moment of a run. A client is known by its index in the user's sequence."""

    template: Template
    algorithm: Algorithm
    server: Weights
    memories: Mapping[int, State]
    population: Population | None
    """Only for fine-tuning, or a result would keep all the data alive."""
    options: Options

    def __call__(self, index: int) -> nn.Module:
        with (
            preserved_generators(self.server.x.device),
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
        if memory := under("memory", kept):
            x = self.algorithm.client_weights(x, memory)
        own = Weights(x, buffers | under("buffer", kept))
        if self.population is None or (client := self.population.number_of(index)) is None:
            return own
        return self._finetuned(own, self.population[client], client, engine)

    def _finetuned(
        self, start: Weights, examples: Examples, client: int, engine: LoopEngine
    ) -> Weights:
        """A round of FedAvg with this client alone. If that is not finite, it keeps `start`."""
        options, device = self.options, start.x.device
        if not examples.size:
            return start
        lr = self.algorithm.lr if options.finetune_lr is None else options.finetune_lr
        round = Round(1, lr, self.algorithm.weight_decay)
        seed = derive(options.seed, Purpose.FINETUNING, client)
        task = Task(0, 1.0, examples, options.finetune_epochs * examples.batches, seed, {})
        alone, tally = Server.start(engine.job.algorithm, *start), Tally(1, device)
        seed_globals(seed, device)
        engine.train_client(0, task, Sent(alone.broadcast(round), round), tally)
        stepped = alone.step(tally.total.mean(), round) if tally.stats[0, Stat.WEIGHT] else None
        return start if stepped is None else Weights(stepped.x, stepped.buffers)


def read_tests(given: Any, clients: int, read: Reader) -> dict[int, Examples]:
    """By each client's index, without those that have nothing to be tested on."""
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
    """Makes `ClientModels` from a run's state, whose memories are spread over the ranks."""

    def __init__(
        self,
        model: RunModel,
        algorithm: Algorithm,
        are_remembered: bool,
        tests: Mapping[int, Examples],
        population: Population,
        options: Options,
        cluster: Cluster,
        threads: Threads,
    ) -> None:
        self._model, self._algorithm, self._are_remembered = model, algorithm, are_remembered
        self._population, self._options, self._cluster = population, options, cluster
        self._tests = {i: t for i, t in tests.items() if cluster.owns(population.number_of(i) or 0)}
        self._next = dict[str, Examples]()
        # A metric such as AUC could fail on one client's few examples.
        self._evaluate = Evaluator(self._next, replace(options, metrics={}), threads)

    def gathered(self, weights: Weights, memories: dict[int, State]) -> ClientModels | None:
        """Every client's, on every rank. None if they all use the server's."""
        if self._are_remembered:
            return self._at(weights, self._cluster.share_states(memories))
        return self._at(weights, {}) if self._options.finetune_epochs else None

    def scores(self, weights: Weights, memories: dict[int, State], engine: Engine) -> list[Scores]:
        """Each rank scores the clients that it owns."""
        models, own = self._at(weights, memories).weights(self._tests), {}
        for (index, test), model in zip(self._tests.items(), models, strict=True):
            self._next["client"] = test
            scores = self._evaluate(engine, model, 0)
            own[index] = {name.removeprefix("client_"): value for name, value in scores.items()}
        found = {i: each for part in self._cluster.ranks.gather(own) for i, each in part.items()}
        return [found.get(index, {}) for index in range(self._population.count)]

    def _at(self, weights: Weights, memories: dict[int, State]) -> ClientModels:
        by_index = {self._population.ids[client]: kept for client, kept in memories.items()}
        data = self._population if self._options.finetune_epochs else None
        template = self._model.template
        return ClientModels(template, self._algorithm, weights, by_index, data, self._options)


def summary(scores: Sequence[Scores]) -> Scores:
    """For the history: the plain mean, the mean of the worst tenth, and the standard deviation."""
    record: Scores = {}
    for name, sign in (("loss", -1), ("accuracy", 1)):
        values = np.array([one[name] for one in scores if name in one])
        if name == "accuracy":  # A set with no label that counts has none.
            values = values[~np.isnan(values)]
        if len(values):
            worst = sign * np.sort(sign * values)[: math.ceil(len(values) / 10)]
            with np.errstate(invalid="ignore"):
                figures = {"": values.mean(), "_worst": worst.mean(), "_std": values.std()}
            record |= {f"client_{name}{ending}": float(v) for ending, v in figures.items()}
    return record
