"""What one sync costs a rank: `python -m benchmarks.sync_cost`. It needs Linux.

Two ranks with one thread each sync a model of one tensor over loopback, through `LocalOptimizer`.

- "Computing" is the processor time of the thread that calls `sync`, outside the transport.
  "Sending" is the rest of the process's time. Both are medians of a few syncs after the first, on
  the slower rank.
- The operations are torch's in one further sync, apart from views, allocations and transfers. They
  are counted on the CPU, with `is_cpu` made false, so that fewsync does what it would on a GPU.
- The memory is the growth of the peak resident size, in copies of the model. It includes the
  weights, the gradient and the optimizer's state.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fewsync
from benchmarks.memory import resident_bytes
from fewsync.core.transport import Transport

SETTINGS = {
    "uncompressed": ("fedavg", True, None),
    "int8": ("fedavg", True, "int8"),
    "SparseLoCo": ("sparseloco", True, None),
    "SparseLoCo, own AdamW": ("sparseloco", False, None),
    "Local Adam": ("local-adam", False, None),
    "Local Adam, int8": ("local-adam", False, "int8"),
}
"""Each has an algorithm, whether torch's AdamW takes the local steps, and a compression.

The first three send one vector and have the same server. Local Adam sends three vectors.
"""


class Launches(TorchDispatchMode):
    """Counts the operations that would launch a kernel on a GPU."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "aten" and not func.is_view and "empty" not in str(func)
        return func(*args, **kwargs or {})


def timed_sync(optimizer: fewsync.LocalOptimizer) -> tuple[float, float]:
    """Syncs, and returns the seconds of computing and of sending."""
    gather, transfers = Transport.gather_tensor, []

    def timed_gather(*args: object, **kwargs: object) -> torch.Tensor:
        began = time.thread_time()
        gathered = gather(*args, **kwargs)
        transfers.append(time.thread_time() - began)
        return gathered

    with patch.object(Transport, "gather_tensor", timed_gather):
        process, thread = time.process_time(), time.thread_time()
        optimizer.sync()
        computing = time.thread_time() - thread - sum(transfers)
        return computing, time.process_time() - process - computing


def measure(setting: str, size: int, syncs: int) -> list[float]:
    """Returns the figures of one row of the table. Every rank calls this."""
    name, wrapped, compression = SETTINGS[setting]
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    model = nn.ParameterList([torch.zeros(size)])
    inner = torch.optim.AdamW(model.parameters(), fused=True) if wrapped else None
    optimizer = fewsync.LocalOptimizer(
        model, fewsync.algorithm(name), sync_every=1000, inner=inner, compression=compression
    )
    model[0].grad = torch.empty(size)

    def train() -> None:
        # Adam's first step has the same size everywhere, so the first sync is not a typical one.
        model[0].grad.uniform_(-1, 1)
        optimizer.step()
        dist.barrier()

    seconds = []
    for _ in range(1 + syncs):
        train()
        seconds.append(timed_sync(optimizer))
    copies = (resident_bytes("VmHWM") - before) / model[0].nbytes
    train()
    as_if_on_gpu = patch.object(torch.Tensor, "is_cpu", False)
    with as_if_on_gpu, patch("torch.accelerator.synchronize"), Launches() as launches:
        optimizer.sync()
    sent = optimizer.stats.bytes_sent / optimizer.stats.syncs / 1e6
    return [*map(median, zip(*seconds[1:], strict=True)), launches.count, copies, sent]


def _rank(rank: int, store: Path, setting: str, size: int, syncs: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    measure(setting, 10_000, 1)  # This pays for the imports and the threads.
    figures = torch.tensor(measure(setting, size, syncs))
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if rank == 0:
        row = "| {} | {:.3f} | {:.3f} | {:,.0f} | {:.1f} | {:,.1f} |"
        print(row.format(setting, *figures.tolist()), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", type=float, default=100, help="the model's parameters")
    parser.add_argument("--syncs", type=int, default=3, help="how many syncs are timed")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "fewsync._api"])
    print("| sync | computing, s | sending, s | operations | peak memory | MB sent |")
    print("|---|--:|--:|--:|--:|--:|")
    for setting in arguments.settings:
        with tempfile.TemporaryDirectory() as folder:
            given = Path(folder, "store"), setting, int(arguments.millions * 1e6), arguments.syncs
            torch.multiprocessing.start_processes(_rank, given, 2, start_method="forkserver")


if __name__ == "__main__":
    main()
