"""SparseLoCo's compression, which quantises and packs the largest values of each chunk."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fewsync.algorithms.interface import Packing
from fewsync.algorithms.subset_code import SubsetCode
from fewsync.core.errors import InputError

CHUNK = 4096
_SLAB = 1024 * CHUNK
"""The number of values that are processed at once, so that no temporary is as large as a model."""

_code_for = lru_cache(maxsize=64)(SubsetCode)


def _chunked(vector: Tensor) -> Iterator[Tensor]:
    """Yields views of shape ``[..., chunks, length]`` that together cover `vector`.

    If the last chunk is shorter than `CHUNK`, it gets a view of its own.
    """
    size = vector.shape[-1]
    whole = size - size % CHUNK
    for start in range(0, whole, _SLAB):
        yield vector[..., start : min(start + _SLAB, whole)].unflatten(-1, (-1, CHUNK))
    if whole < size:
        yield vector[..., None, whole:]


def _mean_where(chosen: Tensor, values: Tensor) -> Tensor:
    return (values * chosen).sum(-1, keepdim=True) / chosen.sum(-1, keepdim=True).clamp(min=1)


@dataclass(frozen=True)
class Sparse(Packing):
    """Packs a vector in which at most a fraction `density` of each chunk is nonzero.

    A chunk is sent as its one or two magnitudes, `bits` bits for each kept value, and the indices
    of those values. If `bits` is None, the kept values are sent at full precision.
    """

    density: float
    bits: int | None
    always_fits: bool = False

    def largest(self, values: Tensor, out: Tensor) -> Tensor:
        """Fills `out` with each chunk's largest values, quantised, and with zeros elsewhere."""
        for chunks, target in zip(_chunked(values), _chunked(out.zero_()), strict=True):
            sizes, places = chunks.abs().topk(self._kept(chunks), sorted=False)
            if self.bits == 1:
                sizes = sizes.mean(-1, keepdim=True)
            elif self.bits == 2:
                large = sizes > sizes.mean(-1, keepdim=True)
                sizes = torch.where(large, _mean_where(large, sizes), _mean_where(~large, sizes))
            target.scatter_(-1, places, chunks.gather(-1, places).sign() * sizes)
        return out

    def nbytes(self, like: Tensor) -> int:
        return sum(chunks.shape[-2] * self._row_bytes(chunks) for chunks in _chunked(like))

    def pack(self, values: Tensor) -> Tensor:
        rows = [torch.from_numpy(self._pack(chunks)).flatten() for chunks in _chunked(values)]
        return torch.cat(rows).to(values.device)

    def add(self, messages: Tensor, total: Tensor) -> Tensor:
        slabs = list(_chunked(total))
        parts = messages.cpu().split([len(c) * self._row_bytes(c) for c in slabs], dim=1)
        for chunks, part in zip(slabs, parts, strict=True):
            places, values = self._unpack(part.reshape(len(part) * len(chunks), -1), chunks)
            # Add one message at a time, so that every rank adds in the same order, even on a GPU.
            for own in zip(places.split(len(chunks)), values.split(len(chunks)), strict=True):
                chunks.scatter_add_(1, *own)
        return total

    def _kept(self, chunks: Tensor) -> int:
        return math.ceil(self.density * chunks.shape[-1])

    def _row_bytes(self, chunks: Tensor) -> int:
        k, size = self._kept(chunks), chunks.dtype.itemsize
        values = self.bits * size + math.ceil(self.bits * k / 8) if self.bits else k * size
        return values + _code_for(chunks.shape[-1], k).nbytes

    def _pack(self, chunks: Tensor) -> np.ndarray:
        n, k = chunks.shape[-1], self._kept(chunks)
        seen = chunks.bool().cumsum(1, dtype=torch.int32)
        wanted = torch.arange(1, k + 1).to(seen).repeat(len(chunks), 1)
        # An index of n means that the chunk has no more nonzero values.
        places = torch.searchsorted(seen, wanted)
        kept = chunks.gather(1, places.clamp(max=n - 1))
        # Pad with the chunk's first value, so that padding adds no new magnitude.
        values = torch.where(places < n, kept, kept[:, :1]).numpy(force=True)
        rows, fits = values.view(np.uint8), bool((seen[:, -1] <= k).all())
        if self.bits:
            sizes = np.abs(values)
            low, high = sizes.min(1, keepdims=True), sizes.max(1, keepdims=True)
            fits &= not ((sizes < high) & ((sizes > low) | (self.bits == 1))).any()
            levels = np.hstack([high, low][: self.bits]).view(np.uint8)
            flags = np.hstack([values < 0, sizes < high][: self.bits])
            rows = np.hstack([levels, np.packbits(flags, axis=1)])
        if not fits:
            raise InputError(
                f"The upload has more values, or more magnitudes, than density={self.density} and "
                f"bits={self.bits} can send. If finish changes it so, override packings too."
            )
        return _code_for(n, k).append(rows, places.numpy(force=True))

    def _unpack(self, coded: Tensor, chunks: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's indices and values. Padding becomes a zero at the last index."""
        n, k = chunks.shape[-1], self._kept(chunks)
        dtype = np.dtype(f"f{chunks.dtype.itemsize}")
        rows, places = _code_for(n, k).split(coded.numpy())
        if self.bits:
            levels, flags = np.hsplit(rows, [self.bits * dtype.itemsize])
            levels, flags = levels.copy().view(dtype), np.unpackbits(flags, 1, self.bits * k)
            sizes = np.where(flags[:, -k:], levels[:, -1:], levels[:, :1])
            values = np.where(flags[:, :k], -sizes, sizes)
        else:
            values = np.ascontiguousarray(rows).view(dtype)
        found = places.clip(max=n - 1), np.where(places < n, values, 0)
        return torch.from_numpy(found[0]).to(chunks.device), torch.from_numpy(found[1]).to(chunks)
