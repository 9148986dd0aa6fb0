"""The loss of each client of a stack. Padding never counts."""

from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fewsync.simulation.examples import moved
from fewsync.simulation.options import Loss

IGNORED = -100
"""The target that `F.cross_entropy` skips."""


def is_cross_entropy(loss: Loss) -> bool:
    """Whether `loss` is cross-entropy with its default settings."""
    if type(loss) is nn.CrossEntropyLoss:
        settings = loss.weight, loss.ignore_index, loss.reduction, loss.label_smoothing
        return loss.weight is None and settings == (None, IGNORED, "mean", 0)
    return loss is F.cross_entropy


def stacked_loss(loss: Loss, outputs: Any, targets: Any, counts: list[int]) -> Tensor:
    """``[clients]``, from tensors ``[clients, examples, ...]`` of which `counts` rows are real."""
    padded = min(counts) != max(counts)
    if is_cross_entropy(loss) and outputs.dim() == 3 and targets.dim() == 2:
        # The commonest case skips `vmap`, whose cross-entropy costs as much as a small model.
        if padded:
            real = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
            targets = torch.where(moved(real, targets.device), targets, IGNORED)
        each = F.cross_entropy(outputs.mT, targets, reduction="none")
        return torch.div(each.sum(1), (targets != IGNORED).sum(1))
    if not padded:
        return torch.vmap(loss)(outputs, targets)

    # A loss need not be a mean over examples, so a mask would not do: it is given real rows only.
    groups = defaultdict(list)
    for row, count in enumerate(counts):
        groups[count].append(row)
    losses: dict[int, Tensor] = {}
    for count, rows in groups.items():
        leaves, structure = pytree.tree_flatten((outputs, targets))
        if len(rows) == 1:
            losses[rows[0]] = loss(*structure.unflatten([x[rows[0], :count] for x in leaves]))
        else:
            index = moved(torch.tensor(rows), leaves[0].device)
            real_rows = structure.unflatten([x[:, :count].index_select(0, index) for x in leaves])
            losses.update(zip(rows, torch.vmap(loss)(*real_rows), strict=True))
    return torch.stack([losses[row] for row in range(len(counts))])
