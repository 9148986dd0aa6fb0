"""Expands convolutions and max-pools into the statements that have kernels.

The modules are::

    fusion.py    fuses a convolution with the ReLU and the max-pool that follow it
    direct.py    computes a convolution as a matmul over patches
    winograd.py  computes a convolution with fewer multiplications, where its sizes allow
    sparse.py    computes the gradients of a pooled convolution, and skips their zeros
"""

import math
from collections.abc import Sequence

import torch

from fewsync.engines.compiled.convolutions.direct import Direct, Part, Pointwise
from fewsync.engines.compiled.convolutions.sparse import Sparse
from fewsync.engines.compiled.convolutions.winograd import Winograd, best_tile
from fewsync.engines.compiled.expressions import Constant, Expression, View, where
from fewsync.engines.compiled.statements import (
    Builder,
    Convolution,
    ConvolutionGradient,
    MaxPool,
    Statement,
    Unpool,
)


def expanded(statements: Sequence[Statement], cores: int) -> list[Statement]:
    """Returns `statements` with each convolution and max-pool replaced by simpler statements.

    The work is cut into blocks that `cores` cores can share evenly.
    """
    builder = Builder()
    for statement in statements:
        match statement:
            case Convolution():
                _convolve(builder, statement, cores)
            case ConvolutionGradient():
                _differentiate(builder, statement, cores)
            case MaxPool(out, winners, images, window):
                padded = builder.padded(window, images, -math.inf)
                _maxima(builder, [window.tap(padded, tap) for tap in window.taps], out, winners)
            case Unpool(out, gradient, winners, window):
                numbers = (Constant(n, torch.int32) for n in range(len(window.taps)))
                builder.spread(out, window, [where(winners.eq(n), gradient, 0) for n in numbers])
            case _:
                builder.statements.append(statement)
    return builder.statements


def _dense(
    builder: Builder, c: Convolution | ConvolutionGradient, cores: int
) -> Direct | Pointwise | Winograd:
    """Picks the cheapest method for a convolution, among those that do not skip zeros."""
    if (c.window.size, c.window.padding, c.groups) == ((1, 1), (0, 0), 1):
        return Pointwise(builder, c)
    side = best_tile(c.window, c.images, c.filters.shape[0]) if c.groups == 1 else None
    return Direct(builder, c) if side is None else Winograd(builder, c, side, cores)


def _convolve(builder: Builder, c: Convolution, cores: int) -> None:
    def place(part: Part) -> View:
        """Returns the view that receives the results for the images that `part` selects.

        A pooled convolution gets a small scratch buffer, so its results never leave the cache.
        """
        if c.pool is None and c.out.is_contiguous:
            return part(c.out)
        return builder.empty(
            (part(c.out).shape[0], *c.window.output_size, c.out.shape[3]), c.out.dtype
        )

    for part, result in _dense(builder, c, cores).forward(place, c.bias):
        if c.pool is not None and c.winners is not None:
            taps: list[Expression] = [c.pool.tap(result, tap) for tap in c.pool.taps]
            taps = [where(tap < 0, 0, tap) for tap in taps] if c.rectifies else taps
            _maxima(builder, taps, part(c.out), part(c.winners))
        elif result != part(c.out):
            builder.assign(part(c.out), result)


def _differentiate(builder: Builder, c: ConvolutionGradient, cores: int) -> None:
    def store(filters: View, gradient: View) -> None:
        """Stores the gradient of some filters, or applies it to them as a step of SGD.

        The convolution does not read these filters again, so it is safe to overwrite them.
        """
        if c.scale is None:
            builder.assign(filters, gradient)
            return
        # The gradient is copied first, because only a pure copy has a vectorised transpose.
        change = builder.assign(builder.empty_like(filters), gradient) * c.scale.to(filters.dtype)
        stays = filters if c.keep is None else filters * c.keep.to(filters.dtype)
        builder.assign(filters, stays + change)

    gradient = builder.contiguous(c.gradient)
    method = _dense(builder, c, cores) if c.pool is None else Sparse(builder, c)
    method.backward(gradient, c.of_images, c.of_filters, store)
    if c.of_bias is not None:
        by_image = builder.sum(gradient, [1, 2])
        builder.assign(c.of_bias, builder.sum(by_image, [0, 1, 2]).reshape(c.of_bias.size))


def _maxima(builder: Builder, taps: Sequence[Expression], values: View, winners: View) -> None:
    """Writes the elementwise maximum of `taps` to `values`, and its tap's number to `winners`.

    A NaN wins over any number, as in torch.
    """
    best = taps[0]
    winner: Expression = Constant(0, torch.int32)
    for number, tap in enumerate(taps[1:], 1):
        wins = (tap > best) | tap.ne(tap)
        winner = builder.new(where(wins, Constant(number, torch.int32), winner))
        best = builder.new(where(wins, tap, best))
    builder.assign(values, best)
    builder.assign(winners, winner)
