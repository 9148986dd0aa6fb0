"""Checks a simulation's arguments, and builds its parts from them."""

from collections.abc import Mapping, Sequence
from operator import is_not
from statistics import fmean
from typing import Any

import torch
from torch import nn

from fewsync.adapters.examples import Examples, Reader, TensorExamples, fingerprint
from fewsync.adapters.objective import warn_of_dropout_left_off
from fewsync.adapters.replica import Replica
from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.errors import InputError
from fewsync.core.layout import structure_of
from fewsync.core.settings import settings_of
from fewsync.core.state import cloned, size_in_bytes, under
from fewsync.core.storage import checksum
from fewsync.core.transport import Transport
from fewsync.engines.choice import Chooser, Workload
from fewsync.engines.engine import Job
from fewsync.engines.probe import Watch
from fewsync.rounds.client import blank_update
from fewsync.rounds.compress import Uplink
from fewsync.rounds.personal import personalise
from fewsync.rounds.server import Server
from fewsync.simulation.aggregation import Aggregation
from fewsync.simulation.attack import check_attack
from fewsync.simulation.checks import (
    Fit,
    check_client_state,
    check_no_buffer_leaks,
    warn_of_ties_to_original,
    warn_of_untrained_loss,
)
from fewsync.simulation.client_models import OwnModels, read_tests
from fewsync.simulation.cohort import CohortTrainer
from fewsync.simulation.evaluation import Evaluator
from fewsync.simulation.fingerprint import fingerprints
from fewsync.simulation.loads import Loads, Role, sampled_checksum, watched
from fewsync.simulation.model import RunModel
from fewsync.simulation.options import Options
from fewsync.simulation.population import Population
from fewsync.simulation.round import RoundRunner
from fewsync.simulation.schedule import make_schedule
from fewsync.simulation.state import RunState

_LAZY_CLIENTS_COMPARED, _ROWS_COMPARED = 64, 4096
"""How many lazy clients and `Dataset` rows are sampled to check that all ranks have the same data.

Tensors are compared in full.
"""


class Setup:
    """The parts of a simulation, which have passed every check that can be made before training."""

    def __init__(
        self,
        model: nn.Module,
        clients: Sequence[Any],
        algorithm: Algorithm,
        splits: Mapping[str, Any],
        client_test: Sequence[Any] | None,
        read: Reader,
        options: Options,
        devices: list[torch.device],
        cluster: Transport,
        is_saved: bool,
    ) -> None:
        personal = personalise(algorithm, model, options.personal)
        self.options, self.cluster, self._algorithm = options, cluster, personal.algorithm
        self._clients = clients
        self._tensors: list[tuple[torch.Tensor, int]] = []
        self._given = {"the model": model, "the algorithm": algorithm}
        self.loads = loads = Loads() if is_saved else None
        # Take the fingerprints first, since calling the user's code may change its state.
        self.fingerprints = self.fingerprints_now() if is_saved else {}
        self._population = population = Population(clients, options, read, loads)
        self.client_count = population.count
        self._listed = list(clients) if isinstance(clients, list) else None
        plain = (each for each in population.loaded or () if isinstance(each, TensorExamples))
        tensors = (x for each in plain for x in each.whole.tensors if not x.is_inference())
        self._tensors = [(x, x._version) for x in tensors]
        self._schedule = make_schedule(algorithm, population, options)
        self._splits = {
            name: watched(loads, read(data, f"the {name} set", is_scored=True), Role[name.upper()])
            for name, data in splits.items()
        }
        for name, examples in self._splits.items():
            if not examples.size:
                raise InputError(f"The {name} set is empty.")
        if options.patience is not None and "validation" not in splits:
            raise InputError("Early stopping needs a validation set; the test set never drives it.")
        tests = {} if client_test is None else read_tests(client_test, population.count, read)
        self.client_tests = {i: watched(loads, t, Role.CLIENT_TEST, i) for i, t in tests.items()}

        self.model = RunModel(model, algorithm, options)
        self._settings = {
            **settings_of("algorithm", algorithm),
            **options.identity(),
            "clients": population.count,
            "the model's structure": structure_of(model),
        }
        advice = "For a separate simulation on each rank, pass distributed=False."
        cluster.check_agreement(self._settings | {"rounds": options.rounds}, advice, model=model)
        if cluster.size > 1:
            advice = f"Every rank needs all the clients, and trains its share of them. {advice}"
            cluster.check_agreement(self._data_on_this_rank(), advice)
        copy = self.model.template.model
        cluster.copy_from_first([*copy.parameters(), *copy.buffers()])
        self._check_data(devices[0])
        warn_of_dropout_left_off(model)
        warn_of_untrained_loss(model, options.loss)
        warn_of_ties_to_original(model, copy)

        replica = Replica(self.model.template, devices[0])
        self._server = Server.start(self._algorithm, replica.weights.y, cloned(replica.buffers()))
        own_buffers = {n: b for n, b in self._server.buffers.items() if n in personal.names}
        self.aggregation = Aggregation(
            options, self._server, personal.names, population.count, self._schedule.size, cluster
        )
        if options.privacy is not None:
            with Watch(self.model.template.model, devices[0]):
                checked = Replica(self.model.template, devices[0])
                check_no_buffer_leaks(checked, self._sample, personal.names)
        uplink = self.aggregation.uplink
        keeps_state = self._check_state(uplink, size_in_bytes(own_buffers), is_saved)
        job = Job(
            self.model.template,
            self._algorithm,
            devices,
            options.augment,
            uplink,
            options.diagnostics,
            frozenset(own_buffers),
        )
        self.trainer = CohortTrainer(
            job, self.model, self._sample, population, options, cluster, keeps_state
        )
        unsent = personal.parameters * self._server.x.element_size() + size_in_bytes(own_buffers)
        self.runner = RoundRunner(
            population, options, self._schedule, self.trainer, cluster, self.aggregation, unsent
        )
        # A private run's server has untrained personal tensors, and so no model to score.
        scored = {} if options.privacy is not None and personal.names else self._splits
        self.evaluate = Evaluator(scored, options, self.trainer.threads)
        self.own_models = OwnModels(
            self.model,
            self._algorithm,
            personal.names,
            self.client_tests,
            population,
            options,
            cluster,
            self.trainer.threads,
        )

    def _check_data(self, device: torch.device) -> None:
        clients, template = self._population.inspected, self.model.template
        max(map(self.options.steps, clients))  # `steps` raises if a round is too long.
        with Watch(template.model, device):
            fit = Fit(Replica(template, device), self.options)
            self._sample = fit.check(clients)
            self._population.classification = fit.classification
            del fit
            after_a_pass = self.fingerprints_now() if self.fingerprints else {}
            for examples in self._splits.values():
                Fit(Replica(template, device, training=False), self.options).check([examples])
            if tests := list(self.client_tests.values()):
                Fit(Replica(template, device, training=False), self.options).check(tests)
        if (attack := self.options.attack) is not None:
            check_attack(attack, self._population.count, self._population.classification)
        self.model.probe(self._sample, device)
        after_two = self.fingerprints_now() if self.fingerprints else {}
        self.scratch = {
            name
            for name, value in after_two.items()
            if self.fingerprints[name] != value == after_a_pass[name]
        }
        """The names of the fingerprints that every forward pass overwrites with the same values.

        A hook that stores activations is an example.
        """

    def _check_state(self, uplink: Uplink, buffer_bytes: int, is_saved: bool) -> bool:
        """Checks that the clients' state fits in memory, and returns whether they keep any."""
        x, first = self._server.x, Round(1, lr=0.0)
        blank = blank_update(self._algorithm, self._server.broadcast(first), first)
        upload = size_in_bytes(under("upload", blank))
        memory = size_in_bytes(self._algorithm.init_memory(x))
        self._state_bytes = upload + memory
        kept = memory + buffer_bytes + upload * uplink.keeps_residuals
        seen = min(len(self._population), self.options.rounds * self._schedule.size)
        # Ranks share the clients, but a checkpoint gathers them all.
        held = seen if is_saved else -(-seen // self.cluster.size)
        check_client_state(kept, held, is_saved, x.device)
        return kept > 0

    def take_server(self) -> Server:
        """Returns the server as it is before round 1, and drops this object's reference to it.

        The server is as large as the model, and is out of date after one round.
        """
        server = self._server
        del self._server
        return server

    def _data_on_this_rank(self) -> dict[str, int]:
        population = self._population
        spread = range(0, population.count, -(-population.count // _LAZY_CLIENTS_COMPARED))
        clients = population.loaded or [population.load(index) for index in spread]
        return {
            "the checksum of the clients' data": sampled_checksum(clients, _ROWS_COMPARED),
            "the checksum of client_test": sampled_checksum(
                self.client_tests.values(), _ROWS_COMPARED
            ),
        }

    def check_clients_kept(self) -> None:
        """Raises `InputError` if a callback has changed the list of clients.

        The list is read only once, so the change could not take effect.
        """
        listed = self._listed
        if listed and (
            len(listed) != len(self._clients) or any(map(is_not, listed, self._clients))
        ):
            raise InputError(
                "A callback changed the list of clients, which is read only once. For data that "
                "changes during a run, pass collections.UserList(clients), whose items are read "
                "each time that they train."
            )

    def identity(self) -> dict[str, Any]:
        """Returns the settings and checksums that a resumed run must share with the original."""
        frozen = (p for p in self.model.template.model.parameters() if not p.requires_grad)
        data, tests = [*self._population.inspected, *self._splits.values()], self.client_tests
        return self._settings | {
            "batch_size": data[0].batching.batch_size,  # A DataLoader may have set these.
            "drop_last": data[0].batching.drop_last,
            "the model's frozen weights": checksum(frozen),
            "the data": fingerprint(data),
            "the clients' test data": fingerprint(tests.values()) if tests else None,
        }

    def fingerprints_now(self) -> dict[str, int]:
        """Returns the fingerprints of the user's code, and of the Python values that it reads."""
        model = self._given["the model"]
        assert isinstance(model, nn.Module)
        found = fingerprints(self._given | self.options.code(), model)
        for name, metric in self.options.metrics.items():  # Apart, since metrics may be added.
            found |= fingerprints({f"the metric {name}": metric}, model)
        # A layer in eval mode trains in eval mode, unless the whole model is in eval mode.
        frozen = [name for name, part in model.named_modules() if model.training > part.training]
        found["the clients' data"] = int(any(x._version != was for x, was in self._tensors))
        return found | fingerprints({"the set of layers in eval mode": frozen})

    def open_set(self, role: Role, number: int) -> Examples:
        """Returns the set of examples that a `Load` with this `role` and `number` refers to."""
        if role is Role.CLIENT:
            return self._population.load(number)
        return (
            self.client_tests[number]
            if role is Role.CLIENT_TEST
            else self._splits[role.name.lower()]
        )

    def choose_engine(self, state: RunState, stored: str | None, cores: int) -> None:
        """Chooses the engine for this workload. `stored` names the engine of a resumed run."""
        options, clients = self.options, self._population.inspected
        load = Workload(
            cohort=-(-self._schedule.size // self.cluster.size),
            rounds=options.rounds,
            steps=fmean(map(options.steps, clients)),
            rows=max(examples.batch_size for examples in clients),
            state_bytes=self._state_bytes,
            cores=cores,
            threads_asked_for=options.workers != "auto",
            memory_budget=options.memory_budget,
        )
        self.trainer.start(Chooser(load, options.engine, stored), self.runner.sent(state))
