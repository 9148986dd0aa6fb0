"""Builds a run from the arguments of `simulate`, and checks all that can be checked in advance."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from fewsync.adapters.batch import Batch
from fewsync.adapters.objective import warn_of_dropout_left_off
from fewsync.adapters.replica import Replica, Template
from fewsync.algorithms.interface import Round
from fewsync.core.layout import structure_of
from fewsync.core.settings import settings_of
from fewsync.core.state import cloned, size_in_bytes, under
from fewsync.core.transport import Transport
from fewsync.engines.choice import Chooser, Workload
from fewsync.engines.engine import Job
from fewsync.engines.heap import workspaces_kept
from fewsync.engines.private_gradient import check_takes_dp_sgd
from fewsync.engines.probe import Watch
from fewsync.engines.threads import Threads
from fewsync.rounds.client import blank_update
from fewsync.rounds.personal import personalise
from fewsync.rounds.server import Server
from fewsync.runs.folder import RunFolder
from fewsync.simulation.aggregation import Aggregation
from fewsync.simulation.attack import check_attack
from fewsync.simulation.checkpoints import Checkpoints, Start, UserCode
from fewsync.simulation.checks import (
    Fit,
    check_client_state,
    check_no_buffer_leaks,
    warn_of_ties_to_original,
    warn_of_untrained_loss,
)
from fewsync.simulation.client_models import OwnModels
from fewsync.simulation.cohort import CohortTrainer
from fewsync.simulation.data import RunData
from fewsync.simulation.evaluation import Evaluator
from fewsync.simulation.lora import lora_rule
from fewsync.simulation.model import RunModel
from fewsync.simulation.options import Arguments, Options, options_among
from fewsync.simulation.round import RoundRunner, next_sent
from fewsync.simulation.schedule import make_schedule
from fewsync.simulation.spending import Spending
from fewsync.simulation.state import RunState
from fewsync.simulation.supervisor import Supervisor


class Parts(NamedTuple):
    """The parts of a run that is ready for its next round."""

    start: Start
    initial: Server
    """The server as it was before round 1."""
    runner: RoundRunner
    supervisor: Supervisor
    model: RunModel
    data: RunData
    code: UserCode
    evaluate: Evaluator
    own_models: OwnModels
    checkpoints: Checkpoints | None


def build_parts(
    arguments: Arguments, given: Collection[str], devices: list[torch.device], stack: ExitStack
) -> Parts:
    """Builds the parts of a run. Each part is built from earlier ones only.

    `given` names the arguments that the caller passed. The run's threads and the lock on its folder
    last as long as `stack`.
    """
    options, original, device = options_among(vars(arguments)), arguments.model, devices[0]
    if arguments.algorithm.counts_equally:
        options = replace(options, weighting="uniform")
    folder, cluster = _folder(arguments), Transport.for_simulation(arguments.distributed, device)
    code = UserCode(arguments)  # It comes first, since calling the code may change its state.
    lora = lora_rule(original, arguments.algorithm, options, device)
    options = lora.options
    data = RunData(arguments, options, options.reader(original, device, given))
    population = data.population
    schedule = make_schedule(arguments.algorithm, population, options)

    model = RunModel(original, arguments.algorithm, options, lora.frozen)
    personal = personalise(lora.algorithm, model.template.model, options.personal or ())
    settings = {
        **settings_of("algorithm", arguments.algorithm),
        **options.identity(),
        "clients": population.count,
        "the model's structure": structure_of(original),
    }
    _agree_among_ranks(cluster, settings | {"rounds": options.rounds}, model.template, data)
    sample = _check_fit(model.template, data, options, device)
    with code.noting_scratch():
        model.probe(sample, device)
    warn_of_dropout_left_off(original)
    warn_of_untrained_loss(original, options.loss)
    warn_of_ties_to_original(original, model.template.model)

    replica = Replica(model.template, device)
    server = Server.start(
        personal.algorithm, personal.layout, replica.weights.y, cloned(replica.buffers())
    )
    del replica
    spending = None
    if privacy := options.example_privacy:
        spending = Spending(privacy, options.rounds, server, population, cluster, folder)
        with Watch(model.template.model, device):
            check_takes_dp_sgd(model.template, [*population.inspected], options.augment, device)
    aggregation = Aggregation(
        options, server, personal.names, population.count, schedule.size, cluster, spending
    )
    if options.client_privacy is not None:
        with Watch(model.template.model, device):
            check_no_buffer_leaks(Replica(model.template, device), sample, personal.names)
    own_buffers = {name: b for name, b in server.buffers.items() if name in personal.names}
    upload, memory = _upload_and_memory_bytes(server)
    kept = memory + size_in_bytes(own_buffers) + upload * aggregation.uplink.keeps_residuals
    seen = min(len(population), options.rounds * schedule.size)
    # Ranks share the clients, but a checkpoint gathers them all.
    check_client_state(kept, seen if folder else -(-seen // cluster.size), bool(folder), device)

    server = lora.start(server, model, population.count)
    clip = options.client_privacy.clip if options.client_privacy else None
    start = Start(RunState(server, clip=clip))
    checkpoints = None
    if folder is not None:
        checkpoints = Checkpoints(folder, settings, options, code, data, model, cluster)
        start = checkpoints.open(stack, start, arguments.resume)
    aggregation.start(start.noise_multiplier, start.state.round, start.repeated)

    cores = torch.get_num_threads() if options.workers == "auto" else options.workers
    if options.workers == "auto" and start.cores:  # Rounding depends on the sharing of work.
        cores = min(cores, start.cores)
    load = Workload(
        cohort=-(-schedule.size // cluster.size),
        rounds=max(options.rounds, options.sweep_rounds or 0),
        steps=fmean(population.inspected.values()),
        rows=max(examples.batch_size for examples in population.inspected),
        state_bytes=upload + memory,
        cores=cores,
        threads_asked_for=options.workers != "auto",
        memory_budget=options.memory_budget,
    )
    job = Job(
        model.template,
        personal.algorithm,
        devices,
        options.augment,
        aggregation.uplink,
        options.diagnostics,
        frozenset(own_buffers),
        dp_sgd=spending is not None,
    )
    threads = Threads(job.cancelled)
    stack.enter_context(threads.open())
    trainer = CohortTrainer(job, population, options, cluster, threads, kept > 0, spending)
    chooser = Chooser(load, options.engine, start.engine)
    supervisor = Supervisor(job, chooser, trainer, model, sample, next_sent(start.state, options))
    if supervisor.engine.allocates_each_step:
        stack.enter_context(workspaces_kept(model.template.model))

    unsent = personal.parameters * server.x.element_size() + size_in_bytes(own_buffers)
    runner = RoundRunner(
        population, options, schedule, supervisor, cluster, aggregation, unsent, lora
    )
    # A private run's server has untrained personal tensors, and so no model to score.
    scored = {} if options.client_privacy and personal.names else data.splits
    own_models = OwnModels(
        model,
        personal.algorithm,
        personal.names,
        data.client_tests,
        population,
        options,
        cluster,
        threads,
    )
    if checkpoints is not None:
        checkpoints.begin(start, supervisor.engine.name, cores, aggregation.multiplier)
    evaluate = Evaluator(scored, options, threads)
    return Parts(
        start, server, runner, supervisor, model, data, code, evaluate, own_models, checkpoints
    )


def _folder(arguments: Arguments) -> RunFolder | None:
    path = arguments.checkpoint
    if path is None or isinstance(path, RunFolder):
        return path
    return RunFolder(Path(path).expanduser(), arguments.privacy is not None)


def _agree_among_ranks(
    cluster: Transport, settings: dict[str, object], template: Template, data: RunData
) -> None:
    """Refuses ranks that were given different jobs, and gives them all rank 0's weights."""
    advice, copy = "For a separate simulation on each rank, pass distributed=False.", template.model
    cluster.check_agreement(settings, advice, model=copy)
    if cluster.size > 1:
        advice = f"Every rank needs all the clients, and trains its share of them. {advice}"
        cluster.check_agreement(data.sampled_checksums(), advice)
    cluster.copy_from_first([*copy.parameters(), *copy.buffers()])


def _check_fit(template: Template, data: RunData, options: Options, device: torch.device) -> Batch:
    """Checks that the model and the loss run on every set, and returns a batch that they accept."""
    population = data.population
    steps = population.inspected
    with Watch(template.model, device):
        fit = Fit(Replica(template, device), options, steps)
        sample, population.classification = fit.check(list(steps)), fit.classification
        del fit
        held_out = [[each] for each in data.splits.values()] + [list(data.client_tests.values())]
        for sets in filter(None, held_out):
            Fit(Replica(template, device, training=False), options, {}).check(sets)
    if options.attack is not None:
        check_attack(options.attack, population.count, population.classification)
    return sample


def _upload_and_memory_bytes(server: Server) -> tuple[int, int]:
    """Returns the sizes of one client's upload, and of what it remembers between rounds."""
    first = Round(1, lr=0.0, layout=server.layout)
    blank = blank_update(server.algorithm, server.broadcast(first), first)
    memory = server.algorithm.init_memory(server.x)
    return size_in_bytes(under("upload", blank)), size_in_bytes(memory)
