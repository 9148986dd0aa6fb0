"""Lowers reflection and replication padding, nearest upsampling and adaptive average pools.

Each of these is a linear map that treats every axis separately. A table for each axis therefore
lists the positions that the operation reads, and its gradient adds to those same positions.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fewsync.engines.compiled.expressions import (
    Constant,
    Constants,
    Expression,
    Index,
    View,
    dense,
)
from fewsync.engines.compiled.lowering.rules import Lowering, rule
from fewsync.engines.trace import Unsupported, aten


def _axes(tables: Sequence[np.ndarray], dtype: torch.dtype) -> list[View]:
    """Returns the tables as constant views, each of which runs along one of the last axes."""
    views = (dense(Constants(table), table.shape, dtype) for table in tables)
    return [view.unsqueeze(1, len(tables) - n) for n, view in enumerate(views, 1)]


def _at(x: View, tables: Sequence[np.ndarray]) -> View:
    """Returns a view of `x` in which each of the last axes is indexed by one of `tables`."""
    first = len(x.shape) - len(tables)
    indices = map(Index, _axes(tables, torch.int64), x.strides[first:], x.shape[first:])
    rest = x.strided(x.shape[:first], x.strides[:first])
    return rest.unsqueeze(first, len(tables)).at(*indices)


def _numbered(length: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns the sequence 0, 1, ..., `length` − 1, with the shape ``[1, 1, length]``.

    Applying torch's one-dimensional operation to this sequence gives the table for that axis.
    """
    if length * torch.finfo(dtype).eps > 1:
        raise Unsupported("so long an axis")
    return torch.arange(length, dtype=dtype, device="cpu").view(1, 1, length)


def _padding_tables(operation: Any, x: View, padding: Sequence[int]) -> list[np.ndarray]:
    pairs = [padding[at : at + 2] for at in range(0, len(padding), 2)][::-1]
    sides = zip(x.shape[-len(pairs) :], pairs, strict=True)
    return [operation(_numbered(n, torch.float64), pair)[0, 0].long().numpy() for n, pair in sides]


def _pad(operation: Any, lowering: Lowering, out: View, x: View, padding: Sequence[int]) -> None:
    lowering.assign(out, _at(x, _padding_tables(operation, x, padding)))


def _pad_backward(
    operation: Any, lowering: Lowering, out: View, grad: View, x: View, padding: Sequence[int]
) -> None:
    tables = _padding_tables(operation, x, padding)
    lowering.assign(_at(lowering.assign(out, 0), tables), grad, "add")


def _nearest_tables(
    family: str, x: View, result: View, scales: dict[str, Expression | None]
) -> list[np.ndarray]:
    forward, backward = getattr(aten, f"{family}1d"), getattr(aten, f"{family}1d_backward")
    dtype = torch.promote_types(x.dtype, torch.float32)  # torch computes positions in this dtype.
    tables = []
    for old, new, scale in zip(x.shape[2:], result.shape[2:], scales.values(), strict=True):
        if scale is not None and not isinstance(scale, Constant):
            raise Unsupported("a scale that may change")
        factor = None if scale is None else scale.value
        places = forward(_numbered(old, dtype), [new], factor)
        table = places[0, 0].long().numpy()
        # torch has two formulas for the positions, and its forward pass picks one by the layout.
        # Its gradient always uses the second, so check that the two agree.
        counts = backward(torch.ones_like(places), [new], [1, 1, old], factor)[0, 0].numpy()
        if not np.array_equal(counts, np.bincount(table, minlength=old)):
            raise Unsupported("sizes at which torch's own kernels disagree")
        tables.append(table)
    return tables


def _upsample(
    family: str, lowering: Lowering, out: View, x: View, output_size: Any, **scales: Any
) -> None:
    lowering.assign(out, _at(x, _nearest_tables(family, x, out, scales)))


def _upsample_backward(
    family: str,
    lowering: Lowering,
    out: View,
    grad: View,
    output_size: Any,
    input_size: Any,
    **scales: Any,
) -> None:
    tables = _nearest_tables(family, out, grad, scales)
    lowering.assign(_at(lowering.assign(out, 0), tables), grad, "add")


for _rank in "1d", "2d", "3d":
    for _family in "reflection_pad", "replication_pad":
        _on_one_axis = getattr(aten, f"{_family}1d")
        rule(f"{_family}{_rank}")(partial(_pad, _on_one_axis))
        rule(f"{_family}{_rank}_backward")(partial(_pad_backward, _on_one_axis))
    for _family in "upsample_nearest", "_upsample_nearest_exact":
        rule(f"{_family}{_rank}")(partial(_upsample, _family))
        rule(f"{_family}{_rank}_backward")(partial(_upsample_backward, _family))


def _window_members(length: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts an axis into `count` adaptive windows, and lists the members of every window.

    Returns each member's position, its window's number, and its weight in the window's mean.
    """
    numbers = np.arange(count)
    starts, ends = numbers * length // count, -(-(numbers + 1) * length // count)
    places = np.concatenate(list(map(np.arange, starts, ends)))
    windows = numbers.repeat(ends - starts)
    return places, windows, 1 / (ends - starts)[windows]


def _windows(lowering: Lowering, x: View, means: View, rank: int) -> tuple[View, View, Expression]:
    """Returns views of `x` and `means` that pair each member of a window with the window's mean.

    The third result is each member's weight in that mean.
    """
    if not (x.size and means.size):
        raise Unsupported("an empty tensor")
    sides = list(zip(x.shape[-rank:], means.shape[-rank:], strict=True))
    if any(length % count for length, count in sides):
        places, windows, shares = zip(*(_window_members(*side) for side in sides), strict=True)
        first, *others = _axes(shares, torch.float64)
        share = lowering.new(math.prod(others, start=first).to(x.dtype))
        return _at(x, places), _at(means, windows), share
    # Equal windows need no tables, so their loop reads whole vectors.
    size = x.size // means.size
    for axis in reversed(range(len(x.shape) - rank, len(x.shape))):
        x = x.split(axis, means.shape[axis], x.shape[axis] // means.shape[axis])
        means = means.unsqueeze(axis + 1)
    return x, means, Constant(1 / size, x.dtype)


def _average(rank: int, lowering: Lowering, out: View, x: View, output_size: Any) -> None:
    members, means, share = _windows(lowering, x, lowering.assign(out, 0), rank)
    lowering.assign(means, members * share, "add")


def _average_backward(rank: int, lowering: Lowering, out: View, grad: View, x: View) -> None:
    members, means, share = _windows(lowering, lowering.assign(out, 0), grad, rank)
    lowering.assign(members, means * share, "add")


for _count in 2, 3:
    rule(f"_adaptive_avg_pool{_count}d")(partial(_average, _count))
    rule(f"_adaptive_avg_pool{_count}d_backward")(partial(_average_backward, _count))
