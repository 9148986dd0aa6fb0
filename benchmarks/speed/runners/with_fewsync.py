"""fewsync through its public API, at its defaults unless the variant forces an engine."""

from functools import partial

import fewsync
from benchmarks.speed.runners import torch_setup
from benchmarks.speed.runners.job import Job, reply
from benchmarks.speed.workloads import JOB_ROUNDS


def run(job: Job) -> None:
    workload = job.workload
    algorithm = fewsync.LocalAdam if workload.optimizer == "adam" else fewsync.FedAvg
    if workload.scaffold_clip:
        algorithm = partial(fewsync.SCAFFOLD, clip_norm=workload.scaffold_clip)
    model, clients = torch_setup.initial_model(job), torch_setup.load_clients(job)
    forced = {"engine": job.variant} if job.variant else {}
    clock = torch_setup.start_clock(job)
    try:
        result = fewsync.simulate(
            model,
            clients,
            algorithm(lr=workload.lr),
            rounds=max(JOB_ROUNDS, workload.rounds),
            clients_per_round=workload.cohort,
            local_epochs=workload.epochs,
            batch_size=workload.batch_size,
            device=job.device,
            callbacks=[lambda record, model: clock.tick() or len(clock.ticks) == workload.rounds],
            **forced,
        )
    except ValueError as error:
        if not forced or clock.ticks:  # only a forced engine may decline, and only at the start
            raise
        reply(unsupported=str(error))
    else:
        clock.report(torch_setup.score(job, result.model), "fewsync", "torch")


if __name__ == "__main__":
    run(Job.receive())
