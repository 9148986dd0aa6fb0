"""Filter normalisation (Li et al. 2018), which measures a move against the size of the weights.

A filter is a slice along the first axis of a tensor with two or more dimensions.
"""

import torch
from torch import Tensor

from fewsync.core.layout import Layout


def filter_sizes(flat: Tensor, layout: Layout) -> Tensor:
    """Returns the root mean square of each weight's filter, or 0 for a weight in no filter."""
    sizes = torch.zeros_like(flat)
    for tensor, out in zip(layout.views(flat), layout.views(sizes), strict=True):
        if tensor.dim() > 1:
            out.copy_(tensor.square().mean(tuple(range(1, tensor.dim())), keepdim=True).sqrt())
    return sizes


def filter_normalised(direction: Tensor, weights: Tensor, layout: Layout) -> Tensor:
    """Rescales each filter of `direction` to the norm of the matching filter of `weights`.

    Entries that are in no filter, such as biases, become 0.
    """
    own = filter_sizes(direction, layout)
    return torch.where(own > 0, direction / own * filter_sizes(weights, layout), 0)
