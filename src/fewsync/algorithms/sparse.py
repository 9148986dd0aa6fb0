"""SparseLoCo's compression, which quantises and packs the largest values of each chunk."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fewsync.algorithms.interface import Packing
from fewsync.algorithms.subset_code import MIN_ROW_BYTES, SubsetCode
from fewsync.core.errors import InputError
from fewsync.core.slabs import slab_length

CHUNK = 4096
_CODED_AT_ONCE = 2048 * CHUNK
"""The coder takes one index of every chunk at a time, so it needs many chunks to be fast."""
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}

_code_for = lru_cache(maxsize=64)(SubsetCode)


def _chunked(vector: Tensor) -> Iterator[Tensor]:
    """Yields views of shape ``[..., chunks, length]`` that together cover `vector`.

    If the last chunk is shorter than `CHUNK`, it gets a view of its own.
    """
    size = vector.shape[-1]
    if whole := size - size % CHUNK:
        yield vector[..., :whole].unflatten(-1, (-1, CHUNK))
    if whole < size:
        yield vector[..., None, whole:]


def _batches(vector: Tensor) -> Iterator[Tensor]:
    """Yields the chunks of `vector`, as many at a time as are coded together."""
    for slab in vector.split(slab_length(vector, CHUNK, _CODED_AT_ONCE), -1):
        yield from _chunked(slab)


def _largest_places(chunks: Tensor, k: int) -> Tensor:
    """Returns the indices of each chunk's `k` largest magnitudes. NaN counts as the largest."""
    # A magnitude's bits are in the same order as its value, and integers compare faster.
    keys = chunks.abs().view(_INTEGERS[chunks.dtype.itemsize])
    # An engine's trace, which is a torch function mode, cannot record NumPy's work.
    if not keys.is_cpu or torch.overrides.has_torch_function((keys,)):
        return keys.topk(k, sorted=False).indices
    # On a CPU, `topk` takes several times as long as finding the k-th largest and comparing.
    rows, n = keys.reshape(-1, keys.shape[-1]), keys.shape[-1]
    chosen = rows.numpy() >= np.partition(rows.numpy(), n - k)[:, n - k, None]
    found, starts = np.flatnonzero(chosen), np.arange(len(rows))[:, None] * n
    if len(found) > len(rows) * k:  # Some chunks tie for the last place, and `topk` decides.
        (tied,) = np.nonzero(np.diff(found.searchsorted(starts[:, 0]), append=len(found)) > k)
        chosen[tied] = False
        chosen[tied[:, None], rows[tied].topk(k, sorted=False).indices.numpy()] = True
        found = np.flatnonzero(chosen)
    return torch.from_numpy(found.reshape(-1, k) - starts).view(*keys.shape[:-1], k)


def _nonzero(vector: Tensor) -> Tensor:
    """Returns the indices of the nonzero values. On a CPU, NumPy finds them much faster."""
    if vector.is_cpu:
        return torch.from_numpy(np.flatnonzero(_array(vector) != 0))
    return vector.nonzero()[:, 0]


def _array(values: Tensor) -> np.ndarray:
    """Returns `values` for NumPy, which has no bfloat16."""
    return values.to(torch.promote_types(values.dtype, torch.float32)).numpy(force=True)


def _bytes(values: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    return torch.from_numpy(values).to(dtype).view(torch.uint8).numpy()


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
        """Fills `out` with each chunk's largest values, quantised, and with zeros elsewhere.

        This makes a temporary as large as `values`, so give it a long vector in slabs.
        """
        for chunks, target in zip(_chunked(values), _chunked(out.zero_()), strict=True):
            places = _largest_places(chunks, self._kept(chunks))
            kept = chunks.gather(-1, places)
            sizes = kept.abs()
            if self.bits == 1:
                sizes = sizes.mean(-1, keepdim=True)
            elif self.bits == 2:
                large = sizes > sizes.mean(-1, keepdim=True)
                sizes = torch.where(large, _mean_where(large, sizes), _mean_where(~large, sizes))
            target.scatter_(-1, places, kept.sign() * sizes)
        return out

    def nbytes(self, like: Tensor) -> int:
        return sum(chunks.shape[-2] * self._row_bytes(chunks) for chunks in _chunked(like))

    def pack(self, values: Tensor) -> Tensor:
        rows = [torch.from_numpy(self._pack(chunks)).flatten() for chunks in _batches(values)]
        return torch.cat([torch.empty(0, dtype=torch.uint8), *rows]).to(values.device)

    def add(self, messages: Tensor, total: Tensor) -> Tensor:
        batches = list(_batches(total))
        parts = messages.cpu().split([len(c) * self._row_bytes(c) for c in batches], dim=1)
        for chunks, part in zip(batches, parts, strict=True):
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
        return max(values, MIN_ROW_BYTES) + _code_for(chunks.shape[-1], k).nbytes

    def _pack(self, chunks: Tensor) -> np.ndarray:
        n, k = chunks.shape[-1], self._kept(chunks)
        nonzero = _nonzero(vector := chunks.flatten())
        found, edges = nonzero.numpy(force=True), np.arange(len(chunks) + 1) * n
        counts = np.diff(found.searchsorted(edges))[:, None]
        if counts.max() > k:
            raise self._misfit()
        # A chunk with fewer than k nonzero values is padded, with an index of n.
        is_real, places = np.arange(k) < counts, edges[1:, None].repeat(k, 1)
        places[is_real] = found
        places -= edges[:-1, None]
        kept = _array(vector.index_select(0, nonzero))
        values = np.zeros(places.shape, kept.dtype)
        values[is_real] = kept
        # Pad with the chunk's first value, so that padding adds no new magnitude.
        np.copyto(values, values[:, :1].copy(), where=~is_real)
        rows = self._value_bytes(values, chunks.dtype)
        rows = np.pad(rows, [(0, 0), (0, max(0, MIN_ROW_BYTES - rows.shape[1]))])
        return _code_for(n, k).append(rows, places)

    def _value_bytes(self, values: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        if not self.bits:
            return _bytes(values, dtype)
        sizes = np.abs(values)
        low, high = sizes.min(1, keepdims=True), sizes.max(1, keepdims=True)
        is_small = sizes < high
        if (is_small & (sizes > low) if self.bits == 2 else is_small).any():
            raise self._misfit()
        levels = _bytes(np.hstack([high, low][: self.bits]), dtype)
        flags = np.packbits(np.hstack([values < 0, is_small][: self.bits]), axis=1)
        return np.hstack([levels, flags])

    def _misfit(self) -> InputError:
        return InputError(
            f"The upload has more values, or more magnitudes, than density={self.density} and "
            f"bits={self.bits} can send. If finish changes it so, override packings too."
        )

    def _unpack(self, coded: Tensor, chunks: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's indices and values. Padding becomes a zero at the last index."""
        n, k, size = chunks.shape[-1], self._kept(chunks), chunks.dtype.itemsize
        rows, places = _code_for(n, k).split(coded.numpy())
        # The values are put together from their bits, since `where` mispredicts half its branches.
        word = np.dtype(f"i{size}")
        if self.bits:
            levels, flags = np.hsplit(rows, [self.bits * size])
            levels, flags = levels.copy().view(word), np.unpackbits(flags, 1, self.bits * k)
            high, low = levels[:, :1], levels[:, -1:]
            values = high ^ (high ^ low) * flags[:, -k:]
            values ^= flags[:, :k].astype(word) << (8 * size - 1)
        else:
            values = rows[:, : k * size].copy().view(word)
        is_padding = places == n
        values[is_padding], places[is_padding] = 0, n - 1
        found = torch.from_numpy(places), torch.from_numpy(values).view(chunks.dtype)
        return found[0].to(chunks.device), found[1].to(chunks.device)
