"""A site: the ranks that average their gradients at every step, and so act as one worker.

A site sends one copy of each tensor. Rank r takes the r-th share of the tensor's values, and
exchanges it with its *peers*, which are rank r of every other site. The shares are consecutive runs
of the whole tensor, wherever FSDP has cut it, so compression gives the same bits as on one rank.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from fewsync.core.storage import checksum
from fewsync.core.transport import SyncError, Transport
from fewsync.distributed.fsdp import as_sharded, local_of, mesh_of
from fewsync.distributed.sharded import Sharded
from fewsync.distributed.spread import Shards, Span

Value = TypeVar("Value")


class SiteError(SyncError):
    """Raised when a rank of this very site has failed, so that trying again cannot help."""


class Site(Shards):
    """The ranks of this rank's site. Without DDP or FSDP, this rank is the only one.

    Args:
        mesh: This is the device mesh of a sharded model, or else None.
        layout: This describes how the ranks hold the model. It is empty for a single plain rank.
    """

    def __init__(
        self, transport: Transport, shard_of: Sequence[int], mesh: Any = None, layout: str = ""
    ) -> None:
        super().__init__(transport, shard_of)
        self.mesh, self.layout, self.leads = mesh, layout, transport.leads

    def together(self, exchange: Callable[[], Value]) -> Value:
        """Calls `exchange`, which talks to peers, and raises on all ranks if it fails on any.

        No rank of the site therefore commits a round that another rank has to drop.
        """
        if self.size == 1:
            return exchange()
        failure = None
        try:
            value = exchange()
        except SyncError as error:
            failure = str(error)  # The error itself would keep the failed connections open.
        if failure := next(filter(None, self.transport.gather(failure)), None):
            raise SyncError(failure)
        return value

    def shares(self, size: int, unit: int) -> list[Span]:
        """Returns each rank's share of `size` values.

        A share is a multiple of `unit` values, and the last rank also takes what is left over.
        """
        starts = [size // unit * rank // self.size * unit for rank in range(self.size)]
        return list(pairwise([*starts, size]))

    def take(self, tensor: Tensor, unit: int = 1) -> Tensor:
        """Returns this rank's share of a contiguous tensor. It may be a view of that tensor."""
        shares = self.shares(tensor.numel(), unit)
        if isinstance(tensor, Sharded):
            share = self.collect(tensor.span, shares)
        else:
            share = tensor.view(-1)[slice(*shares[self.rank])]
        return share.view(tensor.shape) if len(share) == tensor.numel() else share

    def put(self, share: Tensor, tensor: Tensor, unit: int = 1) -> None:
        """Writes every rank's `share` into `tensor`, which undoes `take`."""
        shares, share = self.shares(tensor.numel(), unit), share.view(-1)
        if isinstance(tensor, Sharded):
            self.distribute(share, tensor.span, shares)
            return
        parts = {rank: tensor.view(-1)[slice(*span)] for rank, span in enumerate(shares)}
        parts.pop(self.rank).copy_(share)
        self.transport.exchange(dict.fromkeys(parts, share), parts)

    @torch.no_grad()
    def copy_from_first(self, peers: Transport, tensors: Sequence[Tensor]) -> bool:
        """Gives `tensors` the first site's values, sending only those that differ anywhere.

        Returns whether this site's values changed.
        """
        if self.size == 1 and self.mesh is None:
            return peers.copy_from_first(tensors)
        own = self.transport.gather([checksum([local_of(tensor)]) for tensor in tensors])
        sites, changed = self.together(lambda: peers.gather(own)), False
        for i, tensor in enumerate(tensors):
            sources = [self.source_of(r) if mesh_of(tensor) else 0 for r in range(self.size)]
            first = [sites[0][source][i] for source in sources]
            changed |= [rank[i] for rank in own] != first
            if any([rank[i] for rank in site] != first for site in sites):
                # Through `data`, so that a graph which the user has yet to differentiate survives.
                self._copy_from_first(peers, as_sharded(tensor.data, self))
        return changed

    def _copy_from_first(self, peers: Transport, tensor: Tensor) -> None:
        dense = tensor if isinstance(tensor, Sharded) else self.transport.from_first(tensor)
        share = self.take(dense)
        self.put(self.together(lambda: peers.from_first(share)), dense)
        tensor.copy_(dense)
