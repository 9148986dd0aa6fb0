"""What one rank of a site runs. It reports each step, and its weights at the end."""

import ctypes
import logging
import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fewsync
from benchmarks.slow_link import DEVICE
from fewsync.core.storage import checksum
from fewsync.core.transport import Transport
from fewsync.distributed.all_reduce import AllReduce

STEP = 0.05
"""Seconds for which a step sleeps, so that four processes can share a core."""
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Job:
    algorithm: str = "diloco"
    settings: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    timeout: float = 10.0
    width: int = 2048
    ranks: int = 1
    """The number of ranks at each site."""
    sharded: bool = False
    """Whether those ranks use FSDP, and not DDP."""


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, width), nn.Tanh(), nn.Linear(width, 1))
        # Every site moves this alike, so under FedAvg it counts the steps that reached the model.
        self.odometer = nn.Parameter(torch.zeros(1))

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (self.layers(inputs) - targets).square().mean() - self.odometer.sum()


def spread_over_site(model: nn.Module, job: Job, store: str, rank: int) -> nn.Module:
    if job.ranks == 1:
        return model
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=job.ranks)
    if not job.sharded:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (job.ranks,)))


def enter(namespace: str) -> None:
    """As `ip netns exec` does, for a process that has already paid for importing torch."""
    with Path("/run/netns", namespace).open() as file:
        if ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(f"Could not enter the network namespace {namespace}.")
    os.environ |= {"GLOO_SOCKET_IFNAME": DEVICE, "TORCH_CPP_LOG_LEVEL": "ERROR"}
    os.environ["FEWSYNC_SECRET"] = "nothing outside can reach these namespaces"


def die_in_the_next_sum() -> None:
    """With its upload on the way."""
    post, add = Transport._start_by_gloo, AllReduce.__call__

    def post_and_die(*arguments: object) -> None:
        works = post(*arguments)  # noqa: F841
        time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)

    def add_and_die(*arguments: object) -> int:
        Transport._start_by_gloo = post_and_die
        return add(*arguments)

    AllReduce.__call__ = add_and_die


def run(namespace: str, lighthouse: str, job: Job, seed: int, store: str, rank: int, pipe) -> None:
    enter(namespace)
    try:
        train(lighthouse, job, seed, store, rank, namespace.rpartition("-")[2], pipe)
    except RuntimeError as error:  # as when another rank of the site has died
        pipe.send({"time": time.monotonic(), "step": 0, "sites": (), "lines": [repr(error)]})


def train(lighthouse: str, job: Job, seed: int, store: str, rank: int, name: str, pipe) -> None:
    torch.set_num_threads(1)
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("fewsync").addHandler(handler)

    torch.manual_seed(0)
    truth = torch.randn(32, 1) / 6
    torch.manual_seed(seed)  # Each site begins with weights of its own.
    model = spread_over_site(Model(job.width), job, store, rank)
    torch.manual_seed(1000 * seed + rank)
    algorithm = fewsync.algorithm(job.algorithm, **{"lr": 1e-3} | job.settings)
    options = {"sync_every": 10, "timeout": job.timeout, "lighthouse": lighthouse} | job.options
    optimizer = fewsync.LocalOptimizer(model, algorithm, site=name, **options)

    def report(**more: object) -> None:
        progress = {"step": optimizer.steps, "sites": optimizer.stats.sites, "lines": lines[:]}
        pipe.send({"time": time.monotonic()} | progress | more)
        lines.clear()

    orders = {"pause": STEP, "last step": float("inf")}
    while optimizer.steps < orders["last step"]:
        inputs = torch.randn(16, 32)
        optimizer.zero_grad()
        model(inputs, inputs @ truth).backward()
        optimizer.step()
        report()
        while pipe.poll():
            orders |= pipe.recv()
        if orders.pop("die in a sum", False):
            die_in_the_next_sum()
        time.sleep(orders.pop("hang", 0) + orders["pause"])
    optimizer.finish()
    odometer, *others = (p.full_tensor() if job.sharded else p for p in model.parameters())
    report(weights=checksum([odometer, *others]), odometer=odometer.item() / 1e-3)
