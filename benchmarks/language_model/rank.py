"""One rank's side. It reads runs, and prints what it measured of each, as lines of JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.language_model.methods import METHODS
from examples import char_transformer as example
from fewsync.algorithms.sparse import Sparse


def bytes_on_the_link() -> int:
    """In both directions, as the interface counts them."""
    counters = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics")
    return sum(int((counters / name).read_text()) for name in ("tx_bytes", "rx_bytes"))


class Stopwatch:
    """The processor time spent in some methods of a class."""

    def __init__(self, cls: type, *names: str) -> None:
        self.seconds = 0.0
        for name in names:
            setattr(cls, name, self._timed(getattr(cls, name)))

    def _timed(self, method: Callable) -> Callable:
        def timed(*args: object, **kwargs: object) -> object:
            began = time.thread_time()
            result = method(*args, **kwargs)
            self.seconds += time.thread_time() - began
            return result

        return timed


CODING = Stopwatch(Sparse, "largest", "pack", "add")


def train(path: Path, method: str, settings: dict, seed: int, steps: int, stage: str) -> dict:
    text, symbols = example.read_text(path)
    # Settings are chosen on one held-out part, and results are reported on another.
    training, tuning, final = text.tensor_split([len(text) * 90 // 100, len(text) * 95 // 100])
    torch.manual_seed(seed)
    model, rank = example.CharTransformer(symbols), dist.get_rank()
    dist.barrier()
    counted = bytes_on_the_link()
    with METHODS[method].setup(model, **settings) as (module, optimizer, scheduled):
        scheduler = example.warm_up_and_decay(scheduled, steps)
        began, used, CODING.seconds = time.perf_counter(), time.thread_time(), 0.0
        for step in range(seed * steps, (seed + 1) * steps):
            optimizer.zero_grad()
            example.loss_on(module, example.draw_batch(training, step, rank)).backward()
            optimizer.step()
            scheduler.step()
        measured = {"seconds": time.perf_counter() - began}
        measured["coding"] = CODING.seconds / (time.thread_time() - used)
    dist.barrier()
    measured["bytes"] = bytes_on_the_link() - counted
    if stats := getattr(optimizer, "stats", None):
        measured |= {"uploaded": stats.bytes_sent, "seconds_waiting": stats.seconds_waiting}
    if rank == 0:
        held_out = tuning if stage == "tuning" else final
        measured["loss"] = example.validation_loss(model, held_out, at_most=len(held_out))
    return measured


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for line in sys.stdin:
        print(json.dumps(train(Path(sys.argv[1]), **json.loads(line))), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
