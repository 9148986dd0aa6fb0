"""The loop that people write for themselves: a copy of the model and a DataLoader a client."""

import copy
import math
import random
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.runners import torch_setup
from benchmarks.speed.runners.job import Job


def train_client(
    job: Job, model: nn.Module, client: TensorDataset, correction: list[Tensor] | None = None
) -> nn.Module:
    local = copy.deepcopy(model)
    optimizer = torch_setup.local_optimizer(job, local.parameters(), job.workload.lr)
    batches = DataLoader(client, job.workload.batch_size, shuffle=True)
    for _ in range(job.workload.epochs):
        for inputs, targets in batches:
            optimizer.zero_grad()
            F.cross_entropy(local(inputs), targets).backward()
            if correction:
                nn.utils.clip_grad_norm_(local.parameters(), job.workload.scaffold_clip)
                torch._foreach_add_([p.grad for p in local.parameters()], correction)
            optimizer.step()
    return local


class Scaffold:
    """The control variates, of equal clients."""

    def __init__(self, model: nn.Module) -> None:
        def zeros() -> list[Tensor]:
            return [torch.zeros_like(parameter) for parameter in model.parameters()]

        self.sent, self.next, self.own = zeros(), zeros(), defaultdict(zeros)

    def train_client(self, job: Job, model: nn.Module, client: TensorDataset) -> nn.Module:
        workload, own = job.workload, self.own[client]
        local = train_client(job, model, client, torch._foreach_sub(self.sent, own))
        rates = workload.lr * workload.epochs * math.ceil(len(client) / workload.batch_size)
        pairs = zip(model.parameters(), local.parameters(), self.sent, strict=True)
        changes = [(x - y).detach() / rates - c for x, y, c in pairs]
        torch._foreach_add_(own, changes)
        torch._foreach_add_(self.next, changes, alpha=1 / workload.clients)
        return local

    def end_round(self) -> None:
        torch._foreach_copy_(self.sent, self.next)


def run(job: Job) -> None:
    model = torch_setup.without_frozen_state(torch_setup.initial_model(job))
    clients = [TensorDataset(*client) for client in torch_setup.load_clients(job)]
    sampler = random.Random(0)
    scaffold = Scaffold(model) if job.workload.scaffold_clip else None
    train = scaffold.train_client if scaffold else train_client
    clock = torch_setup.start_clock(job)
    for _ in range(job.workload.rounds):
        cohort = sampler.sample(clients, job.workload.cohort)
        examples = sum(map(len, cohort))
        # A running mean: keeping every client's model would inflate the baseline for memory.
        # It is in floats even for BatchNorm's counter, which loading turns back into an integer.
        state = model.state_dict()
        mean = {name: torch.zeros_like(state[name], dtype=torch.float32) for name in state}
        for client in cohort:
            for name, value in train(job, model, client).state_dict().items():
                mean[name].add_(value, alpha=len(client) / examples)
        model.load_state_dict(mean, strict=False)  # frozen weights stay as they are
        if scaffold:
            scaffold.end_round()
        clock.tick()
    clock.report(torch_setup.score(job, model), "torch")


if __name__ == "__main__":
    run(Job.receive())
