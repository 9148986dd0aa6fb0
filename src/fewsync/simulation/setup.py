"""The parts of a simulation, checked and put together."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.errors import InputError
from fewsync.core.layout import structure_of
from fewsync.core.settings import settings_of
from fewsync.core.state import cloned, size_in_bytes, under
from fewsync.core.storage import checksum
from fewsync.engines.choice import Chooser, Workload
from fewsync.engines.engine import Job
from fewsync.engines.examples import Reader, fingerprint
from fewsync.engines.objective import warn_of_dropout_left_off
from fewsync.engines.probe import Watch
from fewsync.engines.replica import Replica
from fewsync.rounds.aggregate import Aggregator
from fewsync.rounds.client import blank_update
from fewsync.rounds.server import Server
from fewsync.simulation.checks import (
    Fit,
    check_client_state,
    warn_of_ties_to_original,
    warn_of_untrained_loss,
)
from fewsync.simulation.cluster import Cluster
from fewsync.simulation.cohort import CohortTrainer
from fewsync.simulation.evaluation import Evaluator
from fewsync.simulation.model import RunModel
from fewsync.simulation.options import Options
from fewsync.simulation.population import Population
from fewsync.simulation.round import Rounds
from fewsync.simulation.schedule import make_schedule


class Setup:
    """A job that has passed every check that can be made before training."""

    def __init__(
        self,
        model: nn.Module,
        clients: Sequence[Any],
        algorithm: Algorithm,
        splits: Mapping[str, Any],
        read: Reader,
        options: Options,
        devices: list[torch.device],
        cluster: Cluster,
        is_saved: bool,
    ) -> None:
        self.options, self.cluster, self._algorithm = options, cluster, algorithm
        self._population = population = Population(clients, options, read)
        self._schedule = make_schedule(algorithm, population, options)
        self._splits = {n: read(data, f"the {n} set", is_scored=True) for n, data in splits.items()}
        for name, examples in self._splits.items():
            if not examples.size:
                raise InputError(f"The {name} set is empty.")
        if options.patience is not None and "validation" not in splits:
            raise InputError("Early stopping needs a validation set; the test set never drives it.")

        self.model = RunModel(model, options)
        self._settings = {
            **settings_of("algorithm", algorithm),
            **options.identity(),
            "clients": population.given,
            "the model's structure": structure_of(model),
        }
        advice = "For a separate simulation on each rank, pass distributed=False."
        cluster.ranks.check_agreement(self._settings | {"rounds": options.rounds}, advice)
        copy = self.model.template.model
        cluster.ranks.copy_from_first([*copy.parameters(), *copy.buffers()])
        self._check_data(devices[0])
        warn_of_dropout_left_off(model)
        warn_of_untrained_loss(model, options.loss)
        warn_of_ties_to_original(model, copy)

        replica = Replica(self.model.template, devices[0])
        self._server = Server.start(algorithm, replica.weights.y, cloned(replica.buffers()))
        aggregator = Aggregator(options.compression, algorithm.packings())
        keeps_state = self._check_state(aggregator, is_saved)
        job = Job(
            self.model.template,
            algorithm,
            devices,
            options.augment,
            aggregator,
            options.diagnostics,
        )
        self.trainer = CohortTrainer(
            job, self.model, self._samples[0].batch, population, options, cluster, keeps_state
        )
        self.rounds = Rounds(population, options, self._schedule, self.trainer, cluster)
        self.evaluate = Evaluator(self._splits, options, self.trainer.threads)

    def _check_data(self, device: torch.device) -> None:
        clients, template = self._population.inspected, self.model.template
        max(map(self.options.steps, clients))  # It refuses a round that is too long.
        with Watch(template.model, device):
            fit = Fit(Replica(template, device), self.options)
            self._samples = fit.check(clients)
            self._population.classification = fit.classification
            del fit
            for examples in self._splits.values():
                Fit(Replica(template, device, training=False), self.options).check([examples])
        self.model.probe(self._samples[0].batch, device)

    def _check_state(self, aggregator: Aggregator, is_saved: bool) -> bool:
        """Returns whether clients keep anything from round to round."""
        x, first = self._server.x, Round(1, lr=0.0)
        blank = blank_update(self._algorithm, self._server.broadcast(first), first)
        upload = size_in_bytes(under("upload", blank))
        memory = size_in_bytes(self._algorithm.init_memory(x))
        self._state_bytes = upload + memory
        kept = memory + upload * aggregator.keeps_residuals
        seen = min(len(self._population), self.options.rounds * self._schedule.size)
        # Ranks share the clients, but a checkpoint gathers them all.
        held = seen if is_saved else -(-seen // self.cluster.size)
        check_client_state(kept, held, is_saved, x.device)
        return kept > 0

    def take_server(self) -> Server:
        """Before round 1. It is as large as the model and soon out of date, so it is not kept."""
        server = self._server
        del self._server
        return server

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the original."""
        frozen = (p for p in self.model.template.model.parameters() if not p.requires_grad)
        data = [*self._population.inspected, *self._splits.values()]
        return self._settings | {
            "batch_size": data[0].batching.batch_size,  # A DataLoader may have set these.
            "drop_last": data[0].batching.drop_last,
            "the model's frozen weights": checksum(frozen),
            "the data": fingerprint(data),
        }

    def choose_engine(self, server: Server, stored: str | None, cores: int) -> None:
        options, clients = self.options, self._population.inspected
        load = Workload(
            cohort=-(-self._schedule.size // self.cluster.size),
            rows=max(examples.batch_size for examples in clients),
            state_bytes=self._state_bytes,
            cores=cores,
            threads_asked_for=options.workers != "auto",
            memory_budget=options.memory_budget,
            samples=self._samples,
        )
        round = Round(server.steps + 1, self._algorithm.lr, self._algorithm.weight_decay)
        self.trainer.start(Chooser(load, options.engine, stored), (server.broadcast(round), round))
