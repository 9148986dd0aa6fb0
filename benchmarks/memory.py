"""A rank's peak memory in copies of the model: `python -m benchmarks.memory`. It needs Linux.

It is the growth of the process's peak resident size, from before the model is made until two ranks
have made three syncs. Weights and gradients count; activations are next to nothing.

With `--shards 1 2 4`, each of the two sites has that many ranks, over which `fully_shard` divides
every layer. The model is then smaller, and malloc is told to return FSDP's freed buffers at once.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fewsync

SETTINGS = {
    "Local Adam": ("local-adam", False, {}),
    "Local Adam, int8": ("local-adam", False, {"compression": "int8"}),
    "Local Adam, int8, AdamW inside": ("local-adam", True, {"compression": "int8"}),
    "Local Adam, int8, overlap": ("local-adam", False, {"compression": "int8", "overlap": 1}),
    "DiLoCo, AdamW inside": ("diloco", True, {}),
    "DiLoCo, int8, AdamW inside": ("diloco", True, {"compression": "int8"}),
    "DiLoCo, int8, AdamW inside, overlap": ("diloco", True, {"compression": "int8", "overlap": 1}),
    "SparseLoCo": ("sparseloco", False, {}),
    "SparseLoCo, AdamW inside": ("sparseloco", True, {}),
    "SparseLoCo, AdamW inside, overlap": ("sparseloco", True, {"overlap": 1}),
}


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _layer(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh())


def _model(width: int, layers: int, mesh: object) -> nn.Module:
    if mesh is None:
        return nn.Sequential(*(_layer(width) for _ in range(layers)))
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(*(fully_shard(_layer(width), mesh=mesh) for _ in range(layers)))
    return fully_shard(model, mesh=mesh)


def _train(setting: str, width: int, layers: int, mesh: object = None, **more: object) -> int:
    name, wrapped, options = SETTINGS[setting]
    torch.manual_seed(0)
    model = _model(width, layers, mesh)
    inner = torch.optim.AdamW(model.parameters(), fused=True) if wrapped else None
    algorithm = fewsync.algorithm(name)
    optimizer = fewsync.LocalOptimizer(
        model, algorithm, sync_every=2, inner=inner, **options | more
    )
    for _ in range(6):
        optimizer.zero_grad()
        model(torch.randn(1, width)).sum().backward()
        optimizer.step()
    optimizer.finish()
    return sum(parameter.numel() * parameter.itemsize for parameter in model.parameters())


def peak_copies(setting: str, layers: int = 24, width: int = 1024, **more: object) -> float:
    """Every rank calls this."""
    _train(setting, 64, 2, **more)  # This pays for the imports and the threads.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    size = _train(setting, width, layers, **more)
    return (resident_bytes("VmHWM") - before) / size


def _rank(rank: int, store: Path, setting: str, shards: int, width: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2 * shards)
    mesh = None
    if shards > 1:
        mesh = dist.init_device_mesh("cpu", (2, shards), mesh_dim_names=("peers", "site"))["site"]
    peak = torch.tensor(peak_copies(setting, width=width, mesh=mesh))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"{setting}, on sites of {shards}: {peak:.1f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), metavar="SETTING")
    parser.add_argument("--shards", type=int, nargs="+")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    preloaded = ["torch._dynamo", "torch.distributed.fsdp", "fewsync._api"]
    multiprocessing.set_forkserver_preload(preloaded)
    if options.shards:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for setting, shards in product(options.settings, options.shards or [1]):
        with tempfile.TemporaryDirectory() as folder:
            arguments = Path(folder, "store"), setting, shards, 512 if options.shards else 1024
            start = torch.multiprocessing.start_processes
            start(_rank, arguments, 2 * shards, start_method="forkserver")
