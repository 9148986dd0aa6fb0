"""Carries each rank's own state through `torch.distributed.checkpoint`, under a single key.

That library assumes that values with the same key are equal on all ranks, and stores only one of
them. Keys of their own for the ranks would not do either, since it fails on a key that the
checkpoint lacks, as after the number of ranks has grown. So a `Parcel` presents itself as one
sharded tensor of bytes, through the hooks that DTensor uses, in which each rank writes one row.

The rows differ in length, whereas the library demands that shards fill their tensor. The tensor
therefore has a third axis of length zero, which makes it empty as far as any other reader can tell.
"""

import copy
import io
from collections import OrderedDict
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ROWS_PER_SITE = _MAX_SITES = 1 << 12
_MAX_BYTES = 1 << 38
_SHAPE = torch.Size([_MAX_SITES * _ROWS_PER_SITE, _MAX_BYTES, 0])


class Address(NamedTuple):
    """A rank's site, its rank within that site, and the site's number of ranks."""

    site: int
    rank: int
    ranks: int

    def rows(self, site: int) -> range:
        """Returns the rows that this rank reads. It writes the first of them.

        A site's ranks divide its rows evenly, so each row has one reader, whatever their number.
        """
        start, stop = (rank * _ROWS_PER_SITE // self.ranks for rank in (self.rank, self.rank + 1))
        return range(site * _ROWS_PER_SITE + start, site * _ROWS_PER_SITE + stop)


class Parcel(Tensor):
    """An empty tensor that holds the `states` of some ranks. It pickles as a plain dict of them."""

    address: Address
    maker: object = None
    """Identifies the optimizer that made this parcel. A loaded state belongs to that optimizer."""
    _states: list[Any]
    _bytes: Tensor
    _arrived: dict[int, list[Tensor]] | None = None

    @classmethod
    def of(cls, states: list[Any], address: Address) -> "Parcel":
        parcel = torch.empty(_SHAPE, dtype=torch.uint8, device="cpu").as_subclass(cls)
        parcel._states, parcel.address = states, address
        return parcel

    @property
    def was_loaded(self) -> bool:
        return self._arrived is not None

    def states(self) -> list[Any]:
        """Returns this rank's state or, after a load, the states of any number of saved ranks.

        Those ranks belonged to this site, or to the first site if the checkpoint lacks this one.
        """
        if self._arrived is None:
            return self._states
        rows = self._arrived[self.address.site] or self._arrived[0]
        files = (io.BytesIO(row.numpy().data) for row in rows)
        # `torch.distributed.checkpoint` itself unpickles whatever is not a tensor.
        return [state for file in files for state in torch.load(file, "cpu", weights_only=False)]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        torch.save(self.states(), file := io.BytesIO())
        self._bytes = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)[None]
        offsets = torch.Size([self.address.rows(self.address.site).start, 0, 0])
        chunk = metadata.ChunkStorageMetadata(offsets, torch.Size([*self._bytes.shape, 0]))
        data = planner.TensorWriteData(chunk, metadata.TensorProperties(torch.uint8), _SHAPE)
        index = metadata.MetadataIndex(key, offsets)
        return [planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        self._arrived = {site: [] for site in (self.address.site, 0)}
        # The request leaves out the empty axis, on which nothing could overlap.
        return [
            ChunkStorageMetadata(torch.Size([rows.start, 0]), torch.Size([len(rows), _MAX_BYTES]))
            for rows in map(self.address.rows, self._arrived)
        ]

    def __get_tensor_shard__(self, index: Any) -> Any:
        if self._arrived is None or len(index.offset) == len(_SHAPE):
            return vars(self).pop("_bytes")
        return _Inbox(self._arrived[index.offset[0] // _ROWS_PER_SITE])

    def copy_(self, other: Any, non_blocking: bool = False) -> "Parcel":
        """Takes a copy of the other parcel's states, which is how `async_save` stages them."""
        vars(self).update(copy.deepcopy(vars(other)))
        return self

    def detach(self) -> "Parcel":
        return self  # A new tensor would have no states.

    def __deepcopy__(self, memo: Any) -> "Parcel":
        return Parcel.of([], self.address).copy_(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `torch.load` accepts this class by default.
        return OrderedDict, (), None, None, iter([("states", self.states())])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parcel({self.address})"


class _Inbox:
    """Stands for the rows that a rank reads, and makes room for each once its length is known."""

    def __init__(self, rows: list[Tensor]) -> None:
        self._rows = rows

    def size(self, axis: int) -> int:
        return _MAX_BYTES

    def narrow(self, axis: int, start: int, length: int) -> Any:
        if axis == 0:
            return self
        self._rows.append(torch.empty(length, dtype=torch.uint8, device="cpu"))
        return self._rows[-1][None]


# `async_save` may hand the state to another process, where it must still be a parcel.
ForkingPickler.register(Parcel, lambda parcel: (Parcel.of, (parcel.states(), parcel.address)))
