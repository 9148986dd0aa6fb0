"""Communication among the ranks that share a simulation under `torchrun`."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch

from fewsync.core.errors import FewsyncError
from fewsync.core.ranks import launched_group
from fewsync.core.state import State
from fewsync.core.transport import Transport, pack
from fewsync.engines.accumulator import Accumulator
from fewsync.rounds.aggregate import check_same_shape

Value = TypeVar("Value")


class Cluster:
    """The ranks of one simulation, led by rank 0. With a single rank, nothing is sent."""

    def __init__(self, distributed: bool, device: torch.device) -> None:
        self.ranks = Transport.over(launched_group(device) if distributed else None, None, device)
        self.ranks.prefer_nccl(device)
        self.ranks.reports_waits = False  # It is usual to wait here, as while rank 0 evaluates.
        self.rank, self.size = self.ranks.rank, self.ranks.size

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def owns(self, client: int) -> bool:
        """Returns whether this rank is the one that keeps the state of `client`."""
        return client % self.size == self.rank

    def from_leader(self, compute: Callable[[], Value]) -> Value:
        """Calls `compute` on rank 0.

        Every rank returns its result, or raises its `FewsyncError`.

        The result must be something that `Transport.gather` can send.
        """
        if self.size == 1:
            return compute()
        try:
            result = compute() if self.leads else None
            message = pack(result)
        except FewsyncError as error:
            self.ranks.gather(error)
            raise
        first = self.ranks.exchange(message)[0]
        if isinstance(first, FewsyncError):
            raise first
        return cast(Value, result if self.leads else first)

    def reduce(self, accumulator: Accumulator, dtype: torch.dtype) -> None:
        """Sums `accumulator` over the ranks, in one all-reduce."""
        if self.size == 1:
            return
        # A rank may have been idle, or its clients may have made a buffer that others have not.
        sums = accumulator.total.tensors()
        for shapes in self.ranks.gather({name: part.shape for name, part in sums.items()}):
            for name, shape in shapes.items():
                if name not in sums:
                    sums[name] = accumulator.stats.new_zeros(shape, dtype=dtype)
                check_same_shape(name, sums[name].shape, torch.Size(shape))
        sums = dict(sorted(sums.items()))
        # Only one rank fills each cell of the stats, so a rounded value and its remainder keep the
        # cell's precision through the sum.
        coarse = accumulator.stats.to(dtype)
        parts = [*sums.values(), coarse, accumulator.stats - coarse]
        message = torch.cat([part.flatten().to(dtype) for part in parts])
        pieces = self.ranks.all_reduce(message).split([part.numel() for part in parts])
        *summed, coarse, fine = (
            piece.view(p.shape) for piece, p in zip(pieces, parts, strict=True)
        )
        accumulator.total.set_tensors(dict(zip(sums, summed, strict=True)))
        accumulator.stats = coarse.double() + fine

    def gather_memories(self, own: dict[int, State]) -> dict[int, State]:
        """Returns the state of every rank's clients on rank 0, and an empty dict on the others."""
        parts = self.ranks.gather(own, receivers=[0])
        return {client: state for part in parts for client, state in part.items()}

    def share_states(self, own: dict[int, State]) -> dict[int, State]:
        """Returns the entries of all ranks, on every rank."""
        return {key: state for part in self.ranks.gather(own) for key, state in part.items()}
