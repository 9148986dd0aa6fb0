"""One rank's side. It reads runs, and prints what it measured of each, as lines of JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.language_model.methods import METHODS
from examples import char_transformer as example
from fewsync import LocalOptimizer

read_text = cache(example.read_text)

PACE = 0.04
"""The seconds of a step in a timed run. A fixed pace leaves time for the ranks to share cores."""


def bytes_on_the_link() -> int:
    """In both directions, as the interface counts them."""
    counters = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics")
    return sum(int((counters / name).read_text()) for name in ("tx_bytes", "rx_bytes"))


def paced(take_step: Callable[[int], None], optimizer: LocalOptimizer, steps: range) -> dict:
    """Takes the `steps` at `PACE`, and returns their seconds and the part of them spent waiting."""
    began, waited = time.perf_counter(), optimizer.stats.seconds_waiting
    for step in steps:
        due = time.perf_counter() - optimizer.stats.seconds_waiting + PACE
        take_step(step)
        time.sleep(max(0, due + optimizer.stats.seconds_waiting - time.perf_counter()))
    seconds, waiting = time.perf_counter() - began, optimizer.stats.seconds_waiting - waited
    # Slower steps would hide more of a sync, and so flatter overlap.
    too_slow = seconds - waiting > 1.05 * PACE * len(steps)
    return {"seconds": seconds, "waiting": waiting, "too_slow": too_slow}


def train(path: Path, method: str, settings: dict, seed: int, steps: int, stage: str) -> dict:
    used = time.process_time()
    text, symbols = read_text(path)
    training, validation, test = text.tensor_split([len(text) * 90 // 100, len(text) * 95 // 100])
    torch.manual_seed(seed)
    model, rank, measured = example.CharTransformer(symbols), dist.get_rank(), {}
    dist.barrier()
    counted = bytes_on_the_link()
    with METHODS[method].setup(model, **settings) as (module, optimizer, scheduled):
        scheduler = example.warm_up_and_decay(scheduled, steps)

        def take_step(step: int) -> None:
            optimizer.zero_grad()
            batch = example.draw_batch(training, seed * steps + step, rank)
            example.loss_on(module, batch).backward()
            optimizer.step()
            scheduler.step()

        if stage == "timed":  # The first third is left out, since it begins with no sync under way.
            paced(take_step, optimizer, range(steps // 3))
            measured = paced(take_step, optimizer, range(steps // 3, steps))
        else:
            for step in range(steps):
                take_step(step)
    dist.barrier()
    if stage == "final":
        measured["bytes"] = bytes_on_the_link() - counted
    if rank == 0 and stage != "timed":
        held_out = test if stage == "final" else validation
        measured["loss"] = example.validation_loss(model, held_out, at_most=len(held_out))
    return measured | {"core_seconds": time.process_time() - used}


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for line in sys.stdin:
        print(json.dumps(train(Path(sys.argv[1]), **json.loads(line))), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
