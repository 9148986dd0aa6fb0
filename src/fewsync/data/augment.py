"""Augmentation of whole batches, on the device that holds them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError


@dataclass(frozen=True)
class FlipCrop:
    """Augments a batch of images with random horizontal flips and random crops.

    Each image is flipped with probability ½ and, independently, cropped with probability ½. A crop
    pads the image with zeros on all sides, and then cuts out a window of the original size at a
    random position.

    Args:
        padding: This many pixels, from 0 to 256, are added on each side before a crop.

    Examples:
        >>> import torch
        >>> from fewsync.data import FlipCrop
        >>> FlipCrop()(torch.randn(50, 3, 32, 32), torch.Generator().manual_seed(0)).shape
        torch.Size([50, 3, 32, 32])
    """

    padding: int = 4

    def __post_init__(self) -> None:
        if not isinstance(self.padding, int) or not 0 <= self.padding <= 256:
            raise InputError(f"padding must be an integer from 0 to 256, not {self.padding!r}.")

    def __call__(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """Returns an augmented copy of the NCHW batch `inputs`.

        `generator` must be a CPU generator, so that every device gives the same result.
        """
        if inputs.ndim != 4:
            raise InputError(f"FlipCrop needs a batch of NCHW images, not {tuple(inputs.shape)}.")
        # Random choices are drawn on the CPU and never read back, so nothing waits for the device.
        flip, crop = torch.rand(2, len(inputs), generator=generator, device="cpu") < 0.5
        corners = torch.randint(
            2 * self.padding + 1, (2, len(inputs)), generator=generator, device="cpu"
        )
        batch = _crop(inputs, self.padding, corners.where(crop, self.padding))
        flipped = flip.nonzero()[:, 0].to(inputs.device, non_blocking=True)
        return batch.index_copy_(0, flipped, batch.index_select(0, flipped).flip(3))


def _crop(images: Tensor, padding: int, corners: Tensor) -> Tensor:
    padded = nn.functional.pad(images, [padding] * 4).contiguous()
    image_stride, *strides = padded.stride()
    top, left = corners
    starts = torch.arange(len(images), device="cpu") * image_stride + top * strides[1] + left
    # A view whose i-th item is the crop that starts i elements into the padded batch.
    count = max(starts.tolist(), default=-1) + 1
    windows = padded.as_strided((count, *images.shape[1:]), (1, *strides))
    if images.is_cpu:
        return windows.index_select(0, starts)  # Copies whole rows, so it beats indexing.
    return windows[starts.to(images.device, non_blocking=True)]
