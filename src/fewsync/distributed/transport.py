"""Sums and gathers over the ranks of a process group. Alone, a sum is what was put in."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fewsync.core.errors import FewsyncError
from fewsync.core.ranks import Ranks
from fewsync.core.state import State
from fewsync.rounds.aggregate import Aggregator, Message
from fewsync.rounds.compress import BLOCK

Shapes: TypeAlias = dict[str, tuple[torch.Size, torch.dtype]]

_SMALL = 1 << 20
"""Bytes up to which a gather is sent straight to each rank: gloo's ring has twice the headers."""


def shapes_of(tensors: Mapping[str, Tensor]) -> Shapes:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


class SyncError(FewsyncError, RuntimeError):
    """The ranks could not synchronise."""


@contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SyncError(
            "The sync failed: another rank has died, or left without calling finish(), or the "
            f"network is down. Restart all ranks from a checkpoint. The cause: {error}"
        ) from error


class Transport:
    def __init__(self, ranks: Ranks, bucket_bytes: int) -> None:
        self.ranks, self._bucket_bytes = ranks, bucket_bytes

    @failures_explained()
    def gather_numbers(self, row: Sequence[float]) -> list[list[float]]:
        if self.ranks.size == 1:
            return [list(row)]
        own = torch.tensor(row, dtype=torch.float64, device=self.ranks.device)
        return self._gather(own).tolist()

    @failures_explained()
    def gather_objects(self, own: Any) -> list[Any]:
        return self.ranks.gather(own)

    @failures_explained()
    def sum(self, message: Message, aggregator: Aggregator, shapes: Shapes) -> State:
        """The sum of every rank's message, in new tensors. Nothing is rounded a second time."""
        sums: State = {}
        for name, rows in message.coded.items():
            (length,), dtype = shapes[name]
            buckets = rows.split(max(1, self._bucket_bytes // rows.shape[1]))
            sums[name] = torch.cat([self._sum_rows(b, aggregator, dtype) for b in buckets])[:length]
        for name, packed in message.packed.items():
            total = packed.new_zeros(shapes[name][0], dtype=shapes[name][1])
            sums[name] = aggregator.add_packed(name, self._gather(packed), total)
        return sums | self._all_reduce(message.exact)

    def _all_reduce(self, tensors: Mapping[str, Tensor]) -> State:
        """They travel as one vector for each dtype, cut into buckets."""
        sums: State = {}
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
            alike = {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}
            vector = torch.cat([tensor.flatten() for tensor in alike.values()])
            if self.ranks.size > 1:
                buckets = vector.split(max(1, self._bucket_bytes // dtype.itemsize))
                group = self.ranks.group
                for work in [dist.all_reduce(b, group=group, async_op=True) for b in buckets]:
                    work.wait()
            pieces = vector.split([tensor.numel() for tensor in alike.values()])
            for (name, tensor), piece in zip(alike.items(), pieces, strict=True):
                sums[name] = piece.view(tensor.shape)
        return sums

    def _sum_rows(self, rows: Tensor, aggregator: Aggregator, dtype: torch.dtype) -> Tensor:
        size, row_bytes = self.ranks.size, rows.shape[1]
        if (size - 1) * row_bytes <= BLOCK * dtype.itemsize:
            return aggregator.sum_rows(self._gather(rows), dtype)
        # With many ranks, fewer bytes move if each sums one shard, and then shares that sum.
        shards = F.pad(rows, (0, 0, 0, -len(rows) % size)).view(size, -1, row_bytes)
        arrived = torch.empty_like(shards)
        dist.all_to_all_single(arrived, shards, group=self.ranks.group)
        return self._gather(aggregator.sum_rows(arrived, dtype)).flatten()[: len(rows) * BLOCK]

    def _gather(self, own: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return own[None]
        everyone = own.new_empty(self.ranks.size, *own.shape)
        if everyone.nbytes <= _SMALL:
            copies = own.expand_as(everyone).contiguous()
            dist.all_to_all_single(everyone, copies, group=self.ranks.group)
        else:
            dist.all_gather(list(everyone), own, group=self.ranks.group)
        return everyone
