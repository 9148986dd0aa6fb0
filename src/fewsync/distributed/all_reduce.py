"""Sums the ranks' tensors in place, one bucket at a time, so that little extra memory is needed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fewsync.algorithms.interface import Packing
from fewsync.algorithms.sparse import CHUNK, Sparse
from fewsync.core.state import State
from fewsync.core.transport import Transport
from fewsync.rounds.compress import BLOCK, Message, Uplink

SMALL = 1 << 20
"""Tensors of up to this many bytes are sent together.

This is also the smallest size to which a bucket is shrunk to save memory.
"""
_COMPRESSED = "upload/", "inner/"


@dataclass(frozen=True)
class AllReduce:
    """Sums tensors over the ranks, compressing the uploads but never the sums.

    Every rank adds in the same order, so all get the same bits.
    """

    uplink: Uplink
    bucket_bytes: int
    weights: Sequence[float] = ()
    """Each rank's factor in the sum, unless all are 1. It is applied after any compression."""

    def __call__(self, transport: Transport, tensors: State, residuals: State | None) -> int:
        """Replaces the contiguous `tensors` with their sums, and returns the upload's bytes.

        `residuals` is updated in place with the rounding errors of compression.
        """
        uplink, nbytes = self.uplink, 0
        packings = {f"upload/{name}": packing for name, packing in uplink.packings.items()}
        small: dict[torch.dtype, list[Tensor]] = {}
        for name, values in tensors.items():
            codec = uplink.codec if name.startswith(_COMPRESSED) else None
            if packing := packings.get(name):
                packed = packing.pack(values)
                self._unpack(packing, transport.gather_tensor(packed), values)
                nbytes += packed.nbytes
            elif codec is not None and codec.applies_to(values):
                vector = values.view(-1)
                if codec.has_residual and residuals is not None and name not in residuals:
                    residuals[name] = torch.zeros_like(vector, dtype=torch.float32)
                nbytes += self._sum_compressed(transport, vector, (residuals or {}).get(name))
            elif values.nbytes > SMALL:
                nbytes += self._sum_uncompressed(transport, values.view(-1))
            else:
                small.setdefault(values.dtype, []).append(values.view(-1))
        for alike in small.values():
            nbytes += self._sum_uncompressed(transport, vector := torch.cat(alike))
            for values, piece in zip(alike, vector.split(list(map(len, alike))), strict=True):
                values.copy_(piece)
        return nbytes

    def unit(self, name: str, values: Tensor) -> int:
        """Returns the length at whose multiples `values` can be split, and still be coded alike."""
        if packing := self.uplink.packings.get(name.removeprefix("upload/")):
            is_by_chunk = type(packing) is Sparse and values.dim() == 1
            return CHUNK if is_by_chunk else values.numel() + 1
        return BLOCK if self.uplink.codec and name.startswith(_COMPRESSED) else 1

    def gather(
        self, transport: Transport, upload: State, residuals: State | None
    ) -> tuple[list[State], int]:
        """Returns every rank's `upload` as it arrives, instead of their sum, and the bytes sent."""
        message = self.uplink.encode(upload, {} if residuals is None else residuals)
        parts = [{n: transport.gather_tensor(v) for n, v in part.items()} for part in message]
        # A view in the server's state would keep every rank's tensor alive, so each is cloned.
        messages = (
            Message._make({n: v[rank].clone() for n, v in part.items()} for part in parts)
            for rank in range(transport.size)
        )
        return [self.uplink.decode(each, upload) for each in messages], message.nbytes

    def _bucket_bytes_for(self, values: Tensor) -> int:
        return min(self.bucket_bytes, max(SMALL, values.nbytes // 16))

    def _sum_uncompressed(self, transport: Transport, values: Tensor) -> int:
        if self.weights:
            values.mul_(self.weights[transport.rank])
        length = max(1, self._bucket_bytes_for(values) // values.itemsize)
        for bucket in values.split(length) if transport.size > 1 and len(values) else ():
            if transport.size == 2:
                torch.add(*transport.gather_tensor(bucket), out=bucket)
                continue
            # With more ranks, fewer bytes move if each sums one shard, and then shares that sum.
            shards = F.pad(bucket, (0, -len(bucket) % transport.size)).view(transport.size, -1)
            total, *others = transport.all_to_all(shards)
            for shard in others:
                total += shard
            bucket.copy_(transport.gather_tensor(total).view(-1)[: len(bucket)])
        return values.nbytes

    def _sum_compressed(self, transport: Transport, values: Tensor, residual: Tensor | None) -> int:
        codec, nbytes = self.uplink.codec, 0
        assert codec is not None
        length = BLOCK * max(1, self._bucket_bytes_for(values) // 2 // BLOCK)
        for start in range(0, len(values), length):
            bucket = values[start : start + length]
            carried = None if residual is None else residual[start : start + length]
            rows = codec.encode_with(bucket, carried)
            nbytes += rows.nbytes
            # Send every rank all the rows, unless summing by shards moves fewer bytes.
            if (transport.size - 1) * rows.shape[1] <= BLOCK * values.itemsize:
                self._decode(transport.gather_tensor(rows), bucket)
                continue
            shards = F.pad(rows, (0, 0, 0, -len(rows) % transport.size))
            arrived = transport.all_to_all(shards.view(transport.size, -1, rows.shape[1]))
            total = self._decode(arrived, values.new_empty(arrived.shape[1] * BLOCK))
            bucket.copy_(transport.gather_tensor(total).view(-1)[: len(bucket)])
        return nbytes

    def _decode(self, rows_by_rank: Tensor, out: Tensor) -> Tensor:
        codec = self.uplink.codec
        assert codec is not None
        if not self.weights:
            return codec.decode_sum(rows_by_rank, out)
        scratch = torch.empty_like(out.zero_())
        for rows, weight in zip(rows_by_rank.split(1), self.weights, strict=True):
            out.add_(codec.decode_sum(rows, scratch), alpha=weight)
        return out

    def _unpack(self, packing: Packing, messages: Tensor, out: Tensor) -> None:
        if not self.weights:
            packing.add(messages, out.zero_())
            return
        # A packing can only add, so the sum is kept in units of the latest rank's weight.
        unit = 0.0
        for message, weight in zip(messages.split(1), self.weights, strict=True):
            packing.add(message, out.mul_(unit / weight))
            unit = weight
        out.mul_(unit)
