"""What one site runs. It reports each step, and its weights at the end."""

import ctypes
import logging
import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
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


def run(namespace: str, lighthouse: str, job: Job, seed: int, pipe) -> None:
    enter(namespace)
    torch.set_num_threads(1)
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("fewsync").addHandler(handler)

    torch.manual_seed(0)
    truth = torch.randn(32, 1) / 6
    torch.manual_seed(seed)  # Each site begins with weights of its own.
    model = nn.Sequential(nn.Linear(32, job.width), nn.Tanh(), nn.Linear(job.width, 1))
    # Every site moves this alike, so under FedAvg it counts the steps that reached the model.
    model.odometer = nn.Parameter(torch.zeros(()))
    algorithm = fewsync.algorithm(job.algorithm, **{"lr": 1e-3} | job.settings)
    options = {"sync_every": 10, "timeout": job.timeout, "lighthouse": lighthouse} | job.options
    optimizer = fewsync.LocalOptimizer(model, algorithm, **options)

    orders = {"pause": STEP, "last step": float("inf")}
    while optimizer.steps < orders["last step"]:
        inputs = torch.randn(16, 32)
        optimizer.zero_grad()
        loss = (model(inputs) - inputs @ truth).square().mean()
        (loss - model.odometer).backward()
        optimizer.step()
        pipe.send({"time": time.monotonic(), "step": optimizer.steps, "lines": lines[:]})
        lines.clear()
        while pipe.poll():
            orders |= pipe.recv()
        if orders.pop("die in a sum", False):
            die_in_the_next_sum()
        time.sleep(orders.pop("hang", 0) + orders["pause"])
    optimizer.finish()
    end = {"weights": checksum(model.parameters()), "odometer": model.odometer.item() / 1e-3}
    pipe.send(end | {"time": time.monotonic(), "step": optimizer.steps, "lines": lines})
