"""Compresses a worker's upload, after `Algorithm.finish` and before the weighted sum."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewsync.algorithms.interface import Packing
from fewsync.core.settings import Compression, checked
from fewsync.core.slabs import slab_length
from fewsync.core.state import State, size_in_bytes

BLOCK = 256
"""The number of values that share one scale in `Int8`. A vector may be split at any multiple."""


class Codec(ABC):
    """Encodes a vector as one row of bytes for each `BLOCK` values, and decodes those rows.

    A subclass works on one slab of whole blocks, and this class cuts a vector into such slabs.
    """

    has_residual = False
    row_bytes: int

    @abstractmethod
    def _encode(self, blocks: Tensor, residual: Tensor | None, rows: Tensor) -> None:
        """Fills `rows` with the code of `blocks`, and updates any `residual` in place."""

    @abstractmethod
    def _decode(self, rows: Tensor) -> Tensor:
        """Returns the blocks that `rows` encode, as a new float32 tensor."""

    def applies_to(self, values: Tensor) -> bool:
        """Returns whether to compress `values`. Short vectors, such as a step count, are not."""
        return values.numel() >= BLOCK

    def encode(self, values: Tensor, name: str, residuals: State) -> Tensor:
        """Returns the rows that encode `values`.

        A codec with error feedback replaces `residuals[name]` by a new tensor with its rounding
        error, which the worker keeps for its next upload.
        """
        if not self.has_residual:
            return self.encode_with(values, None)
        old = residuals.get(name)
        new = torch.zeros_like(values, dtype=torch.float32) if old is None else old.clone()
        residuals[name] = new
        return self.encode_with(values, new)

    @torch.no_grad()
    def encode_with(self, values: Tensor, residual: Tensor | None) -> Tensor:
        """Returns the rows that encode `values`, and updates the float32 `residual` in place."""
        rows = values.new_empty(math.ceil(len(values) / BLOCK), self.row_bytes, dtype=torch.uint8)
        for span, row_span in _slabs(values):
            own = None if residual is None else residual[span]
            carried = None if own is None else _blocks(own)
            self._encode(_blocks(values[span]), carried, rows[row_span])
            if own is not None and carried is not None and len(own) % BLOCK:
                own.copy_(carried.view(-1)[: len(own)])  # Padding made a copy.
        return rows

    def decode(self, rows: Tensor) -> Tensor:
        """Returns the float32 values of `rows`, including the padding of the last block."""
        return self.decode_sum(rows[None], rows.new_empty(len(rows) * BLOCK, dtype=torch.float32))

    def decode_sum(self, rows_by_client: Tensor, out: Tensor) -> Tensor:
        """Fills `out` with the sum of the clients' vectors, which are added in order."""
        for span, row_span in _slabs(out):
            (first, *others), total = rows_by_client[:, row_span], out[span]
            total.copy_(self._decode(first).view(-1)[: len(total)])
            for rows in others:
                total += self._decode(rows).view(-1)[: len(total)]
        return out


def _slabs(vector: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yields the range of each slab in `vector`, and the range of the rows that encode it."""
    length = slab_length(vector, BLOCK)
    for start in range(0, len(vector), length):
        stop = min(start + length, len(vector))
        yield slice(start, stop), slice(start // BLOCK, math.ceil(stop / BLOCK))


def _blocks(values: Tensor) -> Tensor:
    """Returns `values` in rows of `BLOCK`. This is a view, unless the last row needs padding."""
    padding = -len(values) % BLOCK
    return (F.pad(values, (0, padding)) if padding else values).view(-1, BLOCK)


def _where(condition: Tensor, yes: Callable[[], Tensor], no: Callable[[], Tensor]) -> Tensor:
    """Returns ``torch.where(condition, yes(), no())``, without computing a side that is unused.

    A GPU computes both sides, since reading `condition` would make the host wait.
    """
    if condition.is_cpu and (count := int(condition.count_nonzero())) in (0, len(condition)):
        return yes() if count else no()
    return torch.where(condition, yes(), no())


class BFloat16(Codec):
    row_bytes = 2 * BLOCK

    def _encode(self, blocks: Tensor, residual: Tensor | None, rows: Tensor) -> None:
        rows.view(torch.bfloat16).copy_(blocks.float())

    def _decode(self, rows: Tensor) -> Tensor:
        return rows.view(torch.bfloat16).float()


class Int8(Codec):
    """Encodes each value in one byte, with a float32 scale for each block and error feedback.

    The rounding error is added to the worker's next upload. A block with no negative value, such as
    part of Adam's v, is encoded on a logarithmic scale. On a linear scale its small values would
    round to zero, and Adam divides by them. A negative scale marks such a block, and there the code
    −128 stands for zero.
    """

    has_residual = True
    row_bytes = 4 + BLOCK
    _LEVELS_PER_OCTAVE = 6

    def _encode(self, blocks: Tensor, residual: Tensor | None, rows: Tensor) -> None:
        if residual is None:
            residual = torch.zeros_like(blocks, dtype=torch.float32)
        unsigned = blocks.amin(1, keepdim=True).float() >= 0
        summed = residual.add_(blocks)
        # The residual must not push a second moment to zero or below.
        wanted = _where(unsigned, lambda: summed.maximum(blocks.float() / 2), lambda: summed)
        self._quantise(wanted, unsigned, rows)
        torch.sub(wanted, self._decode(rows), out=residual)

    def _quantise(self, wanted: Tensor, unsigned: Tensor, rows: Tensor) -> None:
        scale = wanted.abs().amax(1, keepdim=True)
        ratio = (wanted / scale).nan_to_num_(0)
        codes = _where(unsigned, lambda: self._logarithmic(ratio), lambda: ratio.mul_(127).round_())
        rows[:, :4] = torch.where(unsigned, -scale, scale).view(torch.uint8)
        rows[:, 4:].view(torch.int8).copy_(codes)

    def _decode(self, rows: Tensor) -> Tensor:
        scale = rows[:, :4].clone(memory_format=torch.contiguous_format).view(torch.float32)
        codes = rows[:, 4:].view(torch.int8).float()
        return _where(
            scale < 0, lambda: self._powers(codes).mul_(-scale), lambda: codes.mul_(scale / 127)
        )

    # The next two methods single out zero by arithmetic, since a CPU takes far longer over a mask.

    def _logarithmic(self, ratio: Tensor) -> Tensor:
        levels = ratio.log2().mul_(self._LEVELS_PER_OCTAVE).add_(127).clamp_(min=-127).round_()
        return levels.add_(ratio.sign()).sub_(1)

    def _powers(self, codes: Tensor) -> Tensor:
        powers = codes.sub(127).div_(self._LEVELS_PER_OCTAVE).exp2_()
        return powers.mul_(codes.add(128).clamp_(max=1))


def codec_for(compression: Compression | None) -> Codec | None:
    if compression is None:
        return None
    return {"bf16": BFloat16(), "int8": Int8()}[checked("compression", compression, Compression)]


class Message(NamedTuple):
    """An upload in the form in which it is sent."""

    exact: State
    """The uncompressed tensors, which can be summed in transit."""
    coded: State
    """A `Codec`'s rows of bytes, which must be gathered and decoded before they are summed."""
    packed: State
    """The bytes of the algorithm's own `Packing`. Each entry must be gathered in one piece."""

    @property
    def nbytes(self) -> int:
        return sum(map(size_in_bytes, self))


class Uplink:
    """Encodes and decodes uploads, using the compression and the algorithm's packings.

    `gathers` says that uploads are collected one by one, instead of being summed in transit.
    """

    def __init__(
        self,
        compression: Compression | None = None,
        packings: Mapping[str, Packing] | None = None,
        gathers: bool = False,
    ) -> None:
        self.codec, self.packings, self.gathers = codec_for(compression), packings or {}, gathers

    @property
    def keeps_residuals(self) -> bool:
        return self.codec is not None and self.codec.has_residual

    def encode(self, upload: Mapping[str, Tensor], residuals: State) -> Message:
        """Returns one client's `upload` as a message, and stores rounding errors in `residuals`.

        The entries of `residuals` are replaced, so the old tensors stay unchanged.
        """
        message, codec = Message({}, {}, {}), self.codec
        for name, values in upload.items():
            if packing := self.packings.get(name):
                message.packed[name] = packing.pack(values)
            elif codec is not None and codec.applies_to(values):
                message.coded[name] = codec.encode(values.flatten(), name, residuals)
            else:
                message.exact[name] = values
        return message

    def decode(self, message: Message, like: Mapping[str, Tensor]) -> State:
        """Returns the tensors in `message`, with the shapes and dtypes of `like`."""
        arrived = dict(message.exact)
        for name, rows in message.coded.items():
            assert self.codec is not None
            values = rows.new_empty(like[name].numel(), dtype=like[name].dtype)
            arrived[name] = self.codec.decode_sum(rows[None], values).view_as(like[name])
        for name, packed in message.packed.items():
            arrived[name] = self.packings[name].add(packed[None], torch.zeros_like(like[name]))
        return arrived
