"""Flattens an inner optimizer's state into one vector for each name, such as exp_avg."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from fewsync.core.state import State

Slot: TypeAlias = tuple[str, int]
"""Identifies an entry of the optimizer's state, by its name and its parameter's index."""
InnerTensors: TypeAlias = dict[Slot, Tensor]


def flattened(own: InnerTensors, shapes: Mapping[Slot, torch.Size], like: Tensor) -> State:
    """Returns the vectors to sum, with zeros for entries of `shapes` that only other ranks hold."""
    if not shapes:
        return {}
    vectors = {"holders": like.new_tensor([slot in own for slot in sorted(shapes)])}
    for name, slots in _by_vector(shapes).items():
        vectors[name] = like.new_zeros(sum(shapes[slot].numel() for slot in slots))
    for slot, view in _views(vectors, shapes).items():
        if slot in own:
            view.copy_(own[slot].to_dense())
    return vectors


def means(sums: State, shapes: Mapping[Slot, torch.Size]) -> InnerTensors:
    """Returns each entry's mean over the ranks that hold it, overwriting `sums`."""
    views = _views(sums, shapes)
    holders = sums["holders"].tolist() if shapes else []
    return {slot: views[slot].div_(n) for slot, n in zip(sorted(shapes), holders, strict=True)}


def _by_vector(shapes: Mapping[Slot, torch.Size]) -> dict[str, list[Slot]]:
    # Scalars, such as step counts, get their own vector, since compression must not round them.
    vectors: dict[str, list[Slot]] = {}
    for slot in sorted(shapes):
        vectors.setdefault(f"inner/{slot[0]}" if shapes[slot] else "scalars", []).append(slot)
    return vectors


def _views(vectors: State, shapes: Mapping[Slot, torch.Size]) -> InnerTensors:
    views: InnerTensors = {}
    for name, slots in _by_vector(shapes).items():
        pieces = vectors[name].split([shapes[slot].numel() for slot in slots])
        views |= {slot: piece.view(shapes[slot]) for slot, piece in zip(slots, pieces, strict=True)}
    return views
