"""Sums over the ranks of a process group. Alone, a sum is what was put in."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fewsync.core.errors import FewsyncError
from fewsync.core.ranks import Ranks
from fewsync.core.state import State
from fewsync.rounds.compress import BLOCK, Codec


class SyncError(FewsyncError, RuntimeError):
    """The ranks could not synchronise."""


@contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SyncError(
            "The sync failed: another rank has died, or left without calling finish(), or the "
            f"link is down. Restart all ranks from a checkpoint. The cause: {error}"
        ) from error


class Link:
    def __init__(self, ranks: Ranks, bucket_bytes: int) -> None:
        self._ranks, self._bucket_bytes = ranks, bucket_bytes

    def table(self, row: Sequence[float]) -> list[list[float]]:
        """Every rank's `row`."""
        if self._ranks.size == 1:
            return [list(row)]
        own = torch.tensor(row, dtype=torch.float64, device=self._ranks.device)
        with failures_explained():
            return self._gathered(own).tolist()

    def objects(self, own: Any) -> list[Any]:
        with failures_explained():
            return self._ranks.gather(own)

    def sum(self, tensors: Mapping[str, Tensor]) -> State:
        """New tensors. They travel as one message for each dtype, cut into buckets."""
        sums: State = {}
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
            alike = {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}
            message = torch.cat([tensor.flatten() for tensor in alike.values()])
            if self._ranks.size > 1:
                buckets = message.split(max(1, self._bucket_bytes // dtype.itemsize))
                with failures_explained():
                    group = self._ranks.group
                    for work in [dist.all_reduce(b, group=group, async_op=True) for b in buckets]:
                        work.wait()
            pieces = message.split([tensor.numel() for tensor in alike.values()])
            for (name, tensor), piece in zip(alike.items(), pieces, strict=True):
                sums[name] = piece.view(tensor.shape)
        return sums

    def sum_encoded(self, rows: Tensor, codec: Codec, like: Tensor) -> Tensor:
        """The sum of what every rank's `rows` decode to. Nothing is rounded a second time."""
        buckets = rows.split(max(1, self._bucket_bytes // rows.shape[1]))
        with failures_explained():
            return torch.cat([self._sum_bucket(b, codec, like.dtype) for b in buckets])[: len(like)]

    def _sum_bucket(self, rows: Tensor, codec: Codec, dtype: torch.dtype) -> Tensor:
        def total(parts: Tensor) -> Tensor:
            first, *others = parts
            result = codec.decode(first).to(dtype)
            for part in others:
                result += codec.decode(part)
            return result

        size, row_bytes = self._ranks.size, rows.shape[1]
        if size == 1:
            return total(rows[None])
        if (size - 1) * row_bytes <= BLOCK * dtype.itemsize:
            return total(self._gathered(rows))
        # With many ranks, fewer bytes move if each sums one shard, and then shares that sum.
        shards = F.pad(rows, (0, 0, 0, -len(rows) % size)).view(size, -1, row_bytes)
        arrived = torch.empty_like(shards)
        dist.all_to_all_single(arrived, shards, group=self._ranks.group)
        return self._gathered(total(arrived)).flatten()[: len(rows) * BLOCK]

    def _gathered(self, own: Tensor) -> Tensor:
        everyone = own.new_empty(self._ranks.size, *own.shape)
        dist.all_gather(list(everyone), own, group=self._ranks.group)
        return everyone
