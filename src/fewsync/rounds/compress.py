"""Compresses a worker's upload, after `Algorithm.finish` and before the weighted sum."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewsync.algorithms.interface import Packing
from fewsync.core.settings import Compression, checked
from fewsync.core.state import State, size_in_bytes

BLOCK = 256
"""The number of values that share one scale in `Int8`. A vector may be split at any multiple."""


class Codec(ABC):
    """Encodes a vector as bytes for sending, and decodes those bytes."""

    has_residual = False

    @abstractmethod
    def encode(self, values: Tensor, name: str, residuals: State) -> Tensor:
        """Returns one row of bytes for each `BLOCK` values.

        A codec with error feedback stores its rounding error in `residuals[name]`, which the worker
        keeps for its next upload.
        """

    @abstractmethod
    def decode(self, rows: Tensor) -> Tensor:
        """Returns the float32 values of `rows`, including the padding of the last block."""

    def applies_to(self, values: Tensor) -> bool:
        """Returns whether to compress `values`. Short vectors, such as a step count, are not."""
        return values.numel() >= BLOCK


def _blocks(values: Tensor) -> Tensor:
    return F.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)


class BFloat16(Codec):
    def encode(self, values: Tensor, name: str, residuals: State) -> Tensor:
        return _blocks(values).bfloat16().view(torch.uint8)

    def decode(self, rows: Tensor) -> Tensor:
        return rows.view(torch.bfloat16).float().flatten()


class Int8(Codec):
    """Encodes each value in one byte, with a float32 scale for each block and error feedback.

    The rounding error is added to the worker's next upload. A block with no negative value, such as
    part of Adam's v, is encoded on a logarithmic scale. On a linear scale its small values would
    round to zero, and Adam divides by them. A negative scale marks such a block.
    """

    has_residual = True
    _LEVELS_PER_OCTAVE = 6

    def encode(self, values: Tensor, name: str, residuals: State) -> Tensor:
        original = _blocks(values)
        unsigned = original.amin(1, keepdim=True) >= 0
        wanted = _blocks(values + residuals.get(name, 0))
        # The residual must not push a second moment to zero or below.
        wanted = torch.where(unsigned, torch.maximum(wanted, original / 2), wanted)
        scale = wanted.abs().amax(1, keepdim=True)
        ratio = (wanted / scale).nan_to_num_(0)
        levels = (ratio.log2() * self._LEVELS_PER_OCTAVE + 127).clamp_(min=-127)
        codes = torch.where(unsigned, levels.masked_fill_(ratio == 0, -128), ratio * 127)
        scale = torch.where(unsigned, -scale, scale)
        rows = torch.cat([scale.view(torch.int8), codes.round_().to(torch.int8)], dim=1)
        rows = rows.view(torch.uint8)
        residuals[name] = (wanted.flatten() - self.decode(rows))[: len(values)]
        return rows

    def decode(self, rows: Tensor) -> Tensor:
        scale = rows[:, :4].contiguous().view(torch.float32)
        codes = rows[:, 4:].view(torch.int8).float()
        powers = torch.exp2((codes - 127) / self._LEVELS_PER_OCTAVE).masked_fill_(codes == -128, 0)
        return torch.where(scale < 0, powers * -scale, codes * (scale / 127)).flatten()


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
            values = self.codec.decode(rows)[: like[name].numel()]
            arrived[name] = values.view_as(like[name]).to(like[name].dtype)
        for name, packed in message.packed.items():
            arrived[name] = self.packings[name].add(packed[None], torch.zeros_like(like[name]))
        return arrived

    def sum_rows(self, rows_by_client: Tensor, dtype: torch.dtype) -> Tensor:
        """Decodes and sums several clients' rows. The sum includes the last block's padding."""
        assert self.codec is not None
        first, *others = rows_by_client
        total = self.codec.decode(first).to(dtype)
        for rows in others:
            total += self.codec.decode(rows)
        return total
