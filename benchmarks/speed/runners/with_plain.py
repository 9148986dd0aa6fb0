"""The loop that people write for themselves: a copy of the model and a DataLoader a client."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.runners import torch_setup
from benchmarks.speed.runners.job import Job


def train_client(job: Job, model: nn.Module, client: TensorDataset) -> nn.Module:
    local = copy.deepcopy(model)
    optimizer = torch_setup.local_optimizer(job, local.parameters(), job.workload.lr)
    batches = DataLoader(client, job.workload.batch_size, shuffle=True)
    for _ in range(job.workload.epochs):
        for inputs, targets in batches:
            optimizer.zero_grad()
            F.cross_entropy(local(inputs), targets).backward()
            optimizer.step()
    return local


def run(job: Job) -> None:
    model = torch_setup.initial_model(job)
    clients = [TensorDataset(*client) for client in torch_setup.load_clients(job)]
    sampler = random.Random(0)
    clock = torch_setup.start_clock(job)
    for _ in range(job.workload.rounds):
        cohort = sampler.sample(clients, job.workload.cohort)
        examples = sum(map(len, cohort))
        # A running mean: keeping every client's model would inflate the baseline for memory.
        mean = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
        for client in cohort:
            for name, value in train_client(job, model, client).state_dict().items():
                mean[name].add_(value, alpha=len(client) / examples)
        model.load_state_dict(mean)
        clock.tick()
    clock.report(torch_setup.score(job, model), "torch")


if __name__ == "__main__":
    run(Job.receive())
