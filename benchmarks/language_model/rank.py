"""One rank's side: it trains each run that it is given, and rank 0 writes down the curves."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.language_model.methods import COMMON_PERIOD, METHODS
from examples import char_transformer as example


def bytes_on_the_link() -> int:
    """In both directions, as the interface counts them."""
    counters = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics")
    return sum(int((counters / name).read_text()) for name in ("tx_bytes", "rx_bytes"))


def train(text: Tensor, symbols: int, method: str, lr: float, steps: int, stage: str) -> list[dict]:
    # Rates are chosen on one held-out part, and results are reported on another.
    training, tuning, final = text.tensor_split([len(text) * 90 // 100, len(text) * 95 // 100])
    torch.manual_seed(0)
    model = example.CharTransformer(symbols)
    module, optimizer, scheduled = METHODS[method](model, lr)
    scheduler = example.warm_up_and_decay(scheduled, steps)
    period = steps if stage == "tuning" else COMMON_PERIOD
    curve, seconds, sent = [], 0.0, 0
    for start in range(0, steps, period):
        dist.barrier()
        began, counted = time.perf_counter(), bytes_on_the_link()
        for step in range(start, start + period):
            optimizer.zero_grad()
            example.loss_on(module, example.draw_batch(training, step, dist.get_rank())).backward()
            optimizer.step()
            scheduler.step()
        dist.barrier()
        seconds += time.perf_counter() - began
        sent += bytes_on_the_link() - counted
        loss = example.validation_loss(model, tuning if stage == "tuning" else final)
        curve.append({"step": start + period, "seconds": seconds, "bytes": sent, "loss": loss})
    return curve


def main() -> None:
    text_path, results_path, runs = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    text, symbols = example.read_text(text_path)
    for run in runs:
        curve = train(text, symbols, **run)
        if dist.get_rank() == 0:
            print(run, curve[-1], flush=True)
            with results_path.open("a") as file:
                file.write(json.dumps(run | {"curve": curve}) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
