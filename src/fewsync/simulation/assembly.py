"""Checking a job, choosing how to run it, and building the parts that do."""

import copy
import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.algorithms.rehearsal import blank_upload
from fewsync.core.buffers import shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import structure_of, trainable_parameters
from fewsync.core.ranks import local_gpu
from fewsync.core.settings import settings_of
from fewsync.core.state import cloned, size_in_bytes
from fewsync.rounds.compress import codec_for
from fewsync.simulation import identity
from fewsync.simulation.checks import check_client_state, check_fit, checked_device, sample_batch
from fewsync.simulation.cluster import Cluster
from fewsync.simulation.cohort import CohortTrainer
from fewsync.simulation.engines.plan import Plan, Planner, Workload
from fewsync.simulation.engines.trial import Trial
from fewsync.simulation.evaluation import Evaluator
from fewsync.simulation.examples import as_examples
from fewsync.simulation.lanes import Lanes
from fewsync.simulation.options import EngineName, Options
from fewsync.simulation.population import Population
from fewsync.simulation.replica import Replica
from fewsync.simulation.schedule import make_schedule
from fewsync.simulation.server import Server
from fewsync.simulation.state import RunState, Weights
from fewsync.simulation.worker_lane import WorkerLane

_WORTH_COLLECTING = 8 << 20


def devices_for(
    model: nn.Module, asked: str | torch.device | None, options: Options
) -> list[torch.device]:
    """The CPU, or the GPUs that share the clients. The first holds the server."""
    if asked is None:
        asked = next(iter(trainable_parameters(model).values())).device
    elif str(asked) == "cuda" and local_gpu() is not None:
        asked = f"cuda:{local_gpu()}"
    first = checked_device(asked)
    if first.type == "cpu" or options.workers == "auto":
        return [first]
    return [checked_device(f"cuda:{first.index + lane}") for lane in range(options.workers)]


class Assembly:
    """A job that has passed every check that can be made before training."""

    def __init__(
        self,
        model: nn.Module,
        clients: Sequence[Any],
        algorithm: Algorithm,
        splits: Mapping[str, Any],
        options: Options,
        devices: list[torch.device],
        cluster: Cluster,
        saved: bool,
    ) -> None:
        self.algorithm, self.options, self.cluster = algorithm, options, cluster
        self.device, self._devices = devices[0], devices
        self.population = Population(clients, options, self.device)
        self._schedule = make_schedule(algorithm, self.population, options)
        self._splits = {
            n: as_examples(data, f"the {n} set", self.device) for n, data in splits.items()
        }
        for name, examples in self._splits.items():
            if not examples.size:
                raise InputError(f"The {name} set is empty.")
        if options.patience is not None and "validation" not in splits:
            raise InputError("Early stopping needs a validation set; the test set never drives it.")

        self.model = copy.deepcopy(model)
        """The copy that the user gets back."""
        advice = "For a separate simulation on each rank, pass distributed=False."
        cluster.ranks.check_agreement(self._settings() | {"rounds": options.rounds}, advice)
        cluster.ranks.copy_from_first([*self.model.parameters(), *self.model.buffers()])
        self._replica = replica = self._new_replica()
        self._layout = replica.layout
        x = self._layout.flatten(replica.parameters)
        weights = Weights(x, cloned(shared_buffers(replica.module)))
        self.initial = RunState(weights, algorithm.init_server(x))
        self._check_data()
        self._check_state(saved)

    def _new_replica(self, lane: int = 0) -> Replica:
        device = self._devices[lane % len(self._devices)]
        return Replica(self.model, self.options.loss, device, self.options.autocast)

    def _check_data(self) -> None:
        self._inspected = self.population.inspectable()
        named = {f"client {index}": examples for index, examples in self._inspected.items()}
        # It refuses a round that is too long.
        self.options.steps(max(examples.size for examples in self._inspected.values()))
        self._trial_size = check_fit(self._replica, named, self.options)
        for name, examples in self._splits.items():
            replica = self._new_replica()
            replica.module.eval()
            check_fit(replica, {f"the {name} set": examples}, self.options)

    def _check_state(self, saved: bool) -> None:
        algorithm, x, first = self.algorithm, self.initial.weights.x, Round(1, lr=0.0)
        received = algorithm.broadcast(self.initial.server, first)
        upload = size_in_bytes(blank_upload(algorithm, x, received, first))
        memory = size_in_bytes(algorithm.init_memory(x))
        self._state_bytes = upload + memory
        codec = codec_for(self.options.compression)
        kept = memory + (upload if codec is not None and codec.has_residual else 0)
        self._stateful = kept > 0
        seen = min(len(self.population), self.options.rounds * self._schedule.size)
        # Ranks share the clients, but a checkpoint gathers them all.
        check_client_state(
            kept, seen if saved else -(-seen // self.cluster.size), saved, self.device
        )

    def _settings(self) -> dict[str, Any]:
        return {
            **settings_of("algorithm", self.algorithm),
            **self.options.identity(),
            "clients": self.population.given,
            "the model's structure": structure_of(self.model),
        }

    def identity(self) -> dict[str, Any]:
        data = [*self._inspected.values(), *self._splits.values()]
        return self._settings() | {
            "the model's frozen weights": identity.frozen_weights_of(self.model),
            "the data": identity.fingerprint(data),
        }

    def build(self, engine: EngineName, cores: int) -> tuple[Plan, Lanes, Server, Evaluator]:
        options, (x, buffers) = self.options, self.initial.weights
        largest = max(self._inspected.values(), key=lambda examples: examples.size)
        batches = [
            sample_batch(largest, self._trial_size, self._replica, options, start)
            for start in (0, self._trial_size)
        ]
        trial = Trial(self._replica, x, buffers, batches, coarse=options.autocast or x.is_cuda)
        activations = trial.activation_bytes
        load = Workload(
            cohort=-(-self._schedule.size // self.cluster.size),
            client_bytes=self._state_bytes + activations * options.batch_of(largest.size),
            cores=cores,
            threads_asked_for=options.workers != "auto",
            memory_budget=options.memory_budget,
        )
        plan = Planner(self._new_replica, self.algorithm, trial, load).plan(engine)
        del self._replica, trial
        if x.nbytes > _WORTH_COLLECTING:  # The trial's copies of the weights sit in cycles.
            gc.collect()

        lanes = Lanes(plan.lanes, plan.cores)
        workers = [
            WorkerLane(plan.build(self._new_replica(lane)), self.algorithm, options, lanes.check)
            for lane in range(plan.lanes)
        ]
        common = self.algorithm, self.population, options
        trainer = CohortTrainer(*common, plan, lanes, workers, self.cluster, self._stateful)
        server = Server(*common, self._schedule, trainer, lanes, self.cluster)
        evaluator = Evaluator(
            self._new_replica, self._splits, options, plan, lanes, self.initial.weights, activations
        )
        return plan, lanes, server, evaluator

    def model_at(self, weights: Weights) -> nn.Module:
        self._layout.write(weights.x, list(trainable_parameters(self.model).values()))
        for name, value in weights.buffers.items():
            self.model.get_buffer(name).detach().copy_(value)
        return self.model
