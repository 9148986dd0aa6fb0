"""The share of time that two ranks wait on 10 Mbit/s: `python -m benchmarks.waiting`, as root.

A step is a pause, as when a GPU does the work. The syncs are real: DiLoCo on 0.24M parameters.
"""

import multiprocessing
import time

import torch
import torch.distributed as dist
from torch import nn

import fewsync
from benchmarks.failures.site import STEP, enter
from benchmarks.slow_link import Host, slow_link

RUNS = {
    "every 24": ({"sync_every": 24}, 1),
    "every 24, overlap 18": ({"sync_every": 24, "overlap": 18}, 1),
    "auto, int8": ({"sync_every": "auto", "compression": "int8"}, 1),
    "auto, int8, one rank three times slower": ({"sync_every": "auto", "compression": "int8"}, 3),
}
SETTLING, MEASURED = 3, 5
"""In syncs."""


def measure(options: dict, pause: float) -> tuple[float, float]:
    """The share of the time spent waiting, and the steps in a round."""
    model = nn.ParameterList([torch.zeros(240_000)])
    model[0].grad = torch.randn(240_000)
    optimizer = fewsync.LocalOptimizer(model, fewsync.DiLoCo(), **options)
    for syncs in (SETTLING, SETTLING + MEASURED):
        began, waited, steps = time.perf_counter(), optimizer.stats.seconds_waiting, 0
        while optimizer.stats.syncs < syncs:
            time.sleep(pause)
            optimizer.step()
            steps += 1
    share = (optimizer.stats.seconds_waiting - waited) / (time.perf_counter() - began)
    optimizer.finish()
    return share, steps / MEASURED


def rank_on(hosts: tuple[Host, Host], rank: int) -> None:
    enter(hosts[rank].namespace)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://{hosts[0].address}:29500", rank=rank, world_size=2)
    for name, (options, slowness) in RUNS.items():
        share, steps = measure(options, STEP * slowness**rank)
        print(f"{name}: rank {rank} waits {share:.1%}, in rounds of {steps:.0f} steps", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch._dynamo", "fewsync._api"])
    with slow_link("10mbit") as hosts, multiprocessing.get_context("forkserver").Pool(2) as pool:
        pool.starmap(rank_on, [(hosts, 0), (hosts, 1)], chunksize=1)
