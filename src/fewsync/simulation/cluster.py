"""The ranks that share a simulation under `torchrun`. Alone, every method here is trivial."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from fewsync.core.errors import FewsyncError
from fewsync.core.ranks import Ranks, launched_ranks
from fewsync.core.state import State
from fewsync.engines.batch import CPU
from fewsync.engines.tally import Tally
from fewsync.rounds.aggregate import check_same_shape

Value = TypeVar("Value")


class Cluster:
    def __init__(self, distributed: bool, device: torch.device) -> None:
        self.ranks = launched_ranks(device) if distributed else Ranks(None, device)
        self.rank, self.size = self.ranks.rank, self.ranks.size

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def owns(self, client: int) -> bool:
        return client % self.size == self.rank

    def from_leader(self, compute: Callable[[], Value]) -> Value:
        """Call `compute` on rank 0. Every rank gets its result, or its `FewsyncError`."""
        if self.size == 1:
            return compute()
        box: list[Any] = [None]
        if self.leads:
            try:
                box[0] = compute()
            except FewsyncError as error:
                box[0] = error
        dist.broadcast_object_list(box)
        if isinstance(box[0], FewsyncError):
            raise box[0]
        return cast(Value, box[0])

    def reduce(self, tally: Tally, dtype: torch.dtype) -> None:
        """Sum `tally` over the ranks, in one all-reduce."""
        if self.size == 1:
            return
        # A rank may have been idle, or its clients may have made a buffer that others have not.
        sums = dict(tally.total.sums)
        for shapes in self.ranks.gather({name: part.shape for name, part in sums.items()}):
            for name, shape in shapes.items():
                if name not in sums:
                    sums[name] = tally.stats.new_zeros(shape, dtype=dtype)
                check_same_shape(name, sums[name].shape, shape)
        sums = dict(sorted(sums.items()))
        # One rank alone fills each cell of the stats, so two floats carry it without loss.
        coarse = tally.stats.to(dtype)
        parts = [*sums.values(), coarse, tally.stats - coarse]
        message = torch.cat([part.flatten().to(dtype) for part in parts])
        dist.all_reduce(message)
        pieces = message.split([part.numel() for part in parts])
        *summed, coarse, fine = (
            piece.view(p.shape) for piece, p in zip(pieces, parts, strict=True)
        )
        tally.total.sums = dict(zip(sums, summed, strict=True))
        tally.stats = coarse.double() + fine

    def gather_memories(self, own: dict[int, State]) -> dict[int, State]:
        """Every rank's clients' state, on rank 0."""
        if self.size == 1:
            return own
        parts: list[Any] = [{}] * self.size
        dist.gather_object(_on_host(own), parts if self.leads else None)
        return {client: state for part in parts for client, state in part.items()}

    def share_states(self, own: dict[int, State]) -> dict[int, State]:
        """Every rank's entries, on every rank."""
        if self.size == 1:
            return own
        return {key: s for part in self.ranks.gather(_on_host(own)) for key, s in part.items()}


def _on_host(states: dict[int, State]) -> dict[int, State]:
    return {key: {n: v.to(CPU) for n, v in state.items()} for key, state in states.items()}
