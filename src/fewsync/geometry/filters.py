"""Filter normalisation (Li et al. 2018), which measures a move against the size of the weights.

A filter is a slice along the first axis of a tensor with two or more dimensions.
"""

import torch
from torch import Tensor

from fewsync.core.layout import Layout


def filter_sizes(flat: Tensor, layout: Layout) -> Tensor:
    """For each entry of `flat`, the root mean square of its filter, or 0 if it is in none."""
    sizes = torch.zeros_like(flat)
    for tensor, out in zip(layout.views(flat), layout.views(sizes), strict=True):
        if tensor.dim() > 1:
            out.copy_(tensor.square().mean(tuple(range(1, tensor.dim())), keepdim=True).sqrt())
    return sizes


def filter_normalised(direction: Tensor, weights: Tensor, layout: Layout) -> Tensor:
    """`direction`, with each filter as long as that of `weights`, and 0 elsewhere."""
    own = filter_sizes(direction, layout)
    return torch.where(own > 0, direction / own * filter_sizes(weights, layout), 0)
