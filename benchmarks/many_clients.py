"""A round's time and the peak memory with 10,000 and with 1,000,000 lazily loaded clients.

Run it with `python -m benchmarks.many_clients`. It needs Linux, for the peak memory.
"""

import resource
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

import fewsync
from benchmarks.speed.runners.torch_models import mlp

COHORT, EXAMPLES, BATCH, PASSES = 1000, 60, 10, 3


class Clients(Sequence[tuple[Tensor, Tensor]]):
    """Each client is made when asked for, from a pool of examples, as if read from a disk."""

    def __init__(self, count: int, pool: tuple[Tensor, Tensor]) -> None:
        self._count, self._pool = count, pool

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self._pool
        random = torch.Generator().manual_seed(index)
        rows = torch.randint(len(targets), (EXAMPLES,), generator=random)
        return inputs.index_select(0, rows), targets.index_select(0, rows)


def main() -> None:
    torch.manual_seed(0)
    inputs = torch.randn(10_000, 784)
    pool = inputs, inputs[:, :10].argmax(1)
    seconds: dict[int, list[float]] = {10_000: [], 1_000_000: []}
    for _ in range(PASSES):
        for count, times in seconds.items():
            clients = Clients(count, pool)
            history = fewsync.simulate(
                mlp(),
                clients,
                fewsync.FedAvg(),
                rounds=3,
                clients_per_round=COHORT,
                batch_size=BATCH,
            ).history
            times += [record["seconds"] for record in history[1:]]
    for count, times in seconds.items():
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"{count:>9,} clients: {statistics.median(times):.2f} s a round ({spread})")
    few, many = map(statistics.median, seconds.values())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"ratio {many / few:.2f}; peak memory {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
