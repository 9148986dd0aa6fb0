"""The floor under every contender: a round's FLOPs, and the device's best matrix-product rate."""

import platform
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed import arrays
from benchmarks.speed.runners import torch_setup
from benchmarks.speed.runners.job import Job, reply
from benchmarks.speed.runners.torch_models import NextCharacter


def flops_per_example(job: Job) -> int:
    """The products and convolutions of one forward and backward pass."""
    model = torch_setup.initial_model(job)
    if isinstance(model, NextCharacter):
        # The counter cannot see inside the fused LSTM. Each use of a weight is a multiplication
        # and an addition, three times over: forward, the input's gradient, the weight's gradient.
        recurrent = sum(weight.numel() for weight in model.lstm.parameters() if weight.ndim == 2)
        return 6 * (arrays.WINDOW * recurrent + model.head.weight.numel())
    inputs, _ = arrays.load(job.arrays, "test")
    # Nor can it see inside the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.from_numpy(inputs[:1]).to(job.device)).sum().backward()
    return counter.get_total_flops()


def peak_flops(device: str) -> float:
    """The fastest of a second's worth of large fp32 products, in each of torch's libraries."""
    size = 8192 if device == "cuda" else 2048
    left, right, product = torch.randn(3, size, size, device=device)
    ways = [lambda: torch.mm(left, right, out=product)[0, 0].item()]  # `item` waits for a GPU
    if device == "cpu" and torch.backends.mkldnn.is_available():
        # Convolutions run on oneDNN, which on some CPUs is far faster than `mm`'s BLAS.
        ways.append(partial(F.linear, left.to_mkldnn(), right.to_mkldnn()))
    return 2 * size**3 / min(map(_least_seconds, ways))


def _least_seconds(work: Callable[[], object]) -> float:
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < 1:
        started = time.perf_counter()
        work()
        durations.append(time.perf_counter() - started)
    return min(durations)


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.machine()


if __name__ == "__main__":
    job = Job.receive()
    reply(
        flops_per_round=flops_per_example(job) * job.workload.examples_per_round,
        peak_flops=peak_flops(job.device),
        device_name=device_name(job.device),
    )
