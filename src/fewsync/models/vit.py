"""The vision Transformer (Dosovitskiy et al. 2021) in DeiT's tiny size (Touvron et al. 2021)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fewsync.models.network import Network

_WIDTH, _LAYERS, _HEADS, _PATCH = 192, 12, 3, 4


def vit_tiny(input_shape: Sequence[int], outputs: int) -> nn.Module:
    return Network(
        PatchTokens(input_shape),
        # `nn.TransformerEncoder` would start every layer from the same weights.
        *(_encoder_layer() for _ in range(_LAYERS)),
        ClassToken(),
        nn.LayerNorm(_WIDTH),
        nn.Linear(_WIDTH, outputs),
    )


class PatchTokens(nn.Module):
    """Turns an image into a class token and one token for each patch, with learned positions.

    The image is padded with zeros to whole patches.
    """

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        channels, height, width = input_shape
        margins = 0, -width % _PATCH, 0, -height % _PATCH
        patches = math.ceil(height / _PATCH) * math.ceil(width / _PATCH)
        self.pad = nn.ZeroPad2d(margins) if any(margins) else nn.Identity()
        self.embedding = nn.Conv2d(channels, _WIDTH, _PATCH, stride=_PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, _WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(1 + patches, _WIDTH))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embedding(self.pad(images)).flatten(2).transpose(1, 2)
        first = self.class_token.expand(images.shape[0], -1, -1)
        return torch.cat([first, patches], dim=1) + self.positions


class ClassToken(nn.Module):
    """Selects the class token, which is the first token of each sequence."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]


def _encoder_layer() -> nn.Module:
    return nn.TransformerEncoderLayer(
        _WIDTH,
        _HEADS,
        4 * _WIDTH,
        dropout=0.0,
        activation="gelu",
        batch_first=True,
        norm_first=True,
    )
