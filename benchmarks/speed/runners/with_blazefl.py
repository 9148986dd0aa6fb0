"""BlazeFL's federated averaging, with its serial, thread-pool or process-pool trainer."""

import copy
import functools
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from blazefl import contrib
from blazefl.core import IPCMode
from torch import Tensor, nn

from benchmarks.speed.runners import torch_setup
from benchmarks.speed.runners.job import Job, cores

# The process pool pickles its selector and dataset for every client. They stay small by looking
# the model and the data up here, where forked workers find them already loaded.
load_clients = functools.cache(torch_setup.load_clients)
this_thread = threading.local()


@functools.cache
def initial_model(job: Job) -> nn.Module:
    return torch_setup.without_frozen_state(torch_setup.initial_model(job))


@dataclass
class ReusedModels:
    """The pools ask for a model for every client and overwrite its weights, so one is enough."""

    job: Job

    def select_model(self, model_name: str) -> nn.Module:
        if not hasattr(this_thread, model_name):
            setattr(this_thread, model_name, copy.deepcopy(initial_model(self.job)))
        return getattr(this_thread, model_name)


@dataclass
class ShuffledBatches:
    """Stands in for a DataLoader, which would fetch and stack the examples one by one."""

    dataset: tuple[Tensor, Tensor]
    batch_size: int
    generator: torch.Generator

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        inputs, targets = self.dataset
        order = torch.randperm(len(targets), generator=self.generator).to(inputs.device)
        for rows in order.split(self.batch_size):
            yield inputs.index_select(0, rows), targets.index_select(0, rows)


@dataclass
class Partitions:
    job: Job

    def get_dataloader(
        self, type_: str, cid: int, batch_size: int, generator: torch.Generator
    ) -> ShuffledBatches:
        return ShuffledBatches(load_clients(self.job)[cid], batch_size, generator)

    def set_dataset(self, type_: str, cid: int, dataset: object) -> None:
        """Training does not change a client's data, so there is nothing to store."""


class SerialTrainer(contrib.FedAvgBaseClientTrainer):
    """Takes the workload's optimizer. The pools build SGD inside their training loops."""

    def train(self, *args: Any) -> contrib.FedAvgUplinkPackage:
        job = self.dataset.job
        if job.workload.optimizer != "sgd":  # one client's moments must not reach the next
            self.optimizer = torch_setup.local_optimizer(job, self.model.parameters(), self.lr)
        return super().train(*args)


def make_trainer(job: Job, scratch: Path, **settings: Any) -> Any:
    settings.update(model_name="client", epochs=job.workload.epochs, lr=job.workload.lr)
    if job.variant == "serial":
        return SerialTrainer(**settings)
    torch.set_num_threads(cores() // job.parallel_clients)
    settings.update(num_parallels=job.parallel_clients)
    if job.variant == "threads":
        return contrib.FedAvgThreadPoolClientTrainer(**settings)
    return contrib.FedAvgProcessPoolClientTrainer(
        share_dir=scratch, state_dir=scratch, ipc_mode=IPCMode.SHARED_MEMORY, **settings
    )


def run(job: Job, scratch: Path) -> None:
    workload = job.workload
    settings = {
        "model_selector": ReusedModels(job),
        "dataset": Partitions(job),
        "num_clients": workload.clients,
        "batch_size": workload.batch_size,
        "device": job.device,
        "seed": 0,
    }
    trainer = make_trainer(job, scratch, **settings)
    server = contrib.FedAvgBaseServerHandler(
        model_name="server",
        global_round=workload.rounds,
        sample_ratio=(workload.cohort + 0.5) / workload.clients,  # BlazeFL rounds the cohort down
        **settings,
    )
    load_clients(job)
    clock = torch_setup.start_clock(job)
    while not server.if_stop():
        trainer.local_process(server.downlink_package(), server.sample_clients())
        for upload in trainer.uplink_package():
            server.load(upload)
        clock.tick()
    clock.report(torch_setup.score(job, server.model), "blazefl", "torch")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run(Job.receive(), Path(folder))
