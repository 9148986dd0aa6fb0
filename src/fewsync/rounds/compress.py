"""Compression of one worker's upload. It sits between `Algorithm.finish` and the weighted sum."""

from abc import ABC, abstractmethod
from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from fewsync.core.settings import checked
from fewsync.core.state import State

Compression: TypeAlias = Literal["bf16", "int8"]

BLOCK = 256
"""Values that share one scale in `Int8`. A vector may be cut at any multiple of this."""


class Codec(ABC):
    """Turns a vector into the bytes that travel, and back."""

    has_residual = False

    @abstractmethod
    def encode(self, values: Tensor, name: str, residuals: State) -> Tensor:
        """Rows of bytes, one row for each `BLOCK` values. `residuals` is the worker's to keep."""

    @abstractmethod
    def decode(self, rows: Tensor) -> Tensor:
        """The float32 values of `rows`, with the padding that filled the last block."""

    def applies_to(self, values: Tensor) -> bool:
        """Short vectors, such as a count of steps, travel as they are."""
        return values.numel() >= BLOCK


def _blocks(values: Tensor) -> Tensor:
    return F.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)


class BFloat16(Codec):
    def encode(self, values: Tensor, name: str, residuals: State) -> Tensor:
        return _blocks(values).bfloat16().view(torch.uint8)

    def decode(self, rows: Tensor) -> Tensor:
        return rows.view(torch.bfloat16).float().flatten()


class Int8(Codec):
    """One byte a value and one float32 scale a block, with error feedback.

    What rounding loses is added to the worker's next upload. Blocks with no negative value, such
    as Adam's v, are coded on a logarithmic scale: on a linear one their small values would round
    to zero, and Adam divides by them. A negative scale marks such a block.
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
