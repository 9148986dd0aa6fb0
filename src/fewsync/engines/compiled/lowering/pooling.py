"""Pooling, and what it lets the convolution before it save.

A convolution that is max-pooled, with or without a ReLU between, runs an image at a time, so that
its result never leaves the cache. The gradient is kept as the pool got it, with the winners.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fewsync.engines.compiled.expressions import Constant, Expression, View, positions, where
from fewsync.engines.compiled.lowering.rules import Lowering, rule
from fewsync.engines.compiled.lowering.windows import Window, as_images
from fewsync.engines.trace import NoShortcut

_MOST_TAPS = 256


class Convolved(NamedTuple):
    """Of a convolution's result."""

    into: Callable[[View], None]
    """Within a `Repeat`: compute this turn's image again, in another place."""
    sources: Sequence[View]
    is_rectified: bool = False


class Maxima(NamedTuple):
    """Of a pool's input, and of its indices."""

    window: Window
    values: View
    winners: View
    """The number of each maximum's tap."""


class Unpooled(NamedTuple):
    """Of a gradient that is zero except at the maxima."""

    maxima: Maxima
    gradient: View


@contextmanager
def rectified(lowering: Lowering, out: View, x: View) -> Iterator[None]:
    """Around a ReLU, which may be in place."""
    convolved = lowering.recall(x, Convolved)
    yield
    if convolved is not None:
        lowering.remember(out, convolved._replace(is_rectified=True), *convolved.sources)


def _planes(view: View) -> View:
    return as_images(view.unsqueeze(0, 4 - len(view.shape)))


def _window(result: View, size: Sequence[int], stride: Sequence[int], *others: Any) -> Window:
    window = Window.of(result, size, stride or size, *others)
    if len(window.taps) > _MOST_TAPS:
        raise NoShortcut("so large a window")
    return window


def _find_maxima(
    lowering: Lowering, taps: Sequence[Expression], values: View, winners: View
) -> None:
    best = taps[0]
    winner: Expression = Constant(0, torch.int32)
    for number, tap in enumerate(taps[1:], 1):
        wins = (tap > best) | tap.ne(tap)
        winner = lowering.new(where(wins, Constant(number, torch.int32), winner))
        best = lowering.new(where(wins, tap, best))
    lowering.assign(values, best)
    lowering.assign(winners, winner)


@rule("max_pool2d_with_indices")
def _max_pool(
    lowering: Lowering,
    out: tuple[View, View],
    x: View,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> None:
    images, result = _planes(x), _planes(out[0])
    window = _window(result, kernel_size, stride, padding, dilation)
    values, winners = (lowering.empty_like(result, dtype) for dtype in (x.dtype, torch.int32))
    convolved = lowering.recall(x, Convolved) if len(x.shape) == 4 else None
    if convolved is not None and window.padded_shape(images) == images.shape:
        with lowering.repeat(images.shape[0]):
            convolved.into(image := lowering.empty(images.shape[1:], x.dtype))
            taps: list[Expression] = [window.tap(image, tap) for tap in window.taps]
            if convolved.is_rectified:
                taps = [where(tap < 0, 0, tap) for tap in taps]
            _find_maxima(lowering, taps, values.each(), winners.each())
    else:
        padded = window.padded(lowering, images, -math.inf)
        _find_maxima(lowering, [window.tap(padded, tap) for tap in window.taps], values, winners)
    lowering.copy(result, values)

    def start(n: int) -> Expression:
        return (
            positions(window.places[n]).unsqueeze(1, 2 - n) * window.stride[n] - window.padding[n]
        )

    row = ((winners + 0.5) / window.size[1]).to(torch.int64)
    column = (winners - row * window.size[1]) * window.dilation[1] + start(1)
    index = (row * window.dilation[0] + start(0)) * images.shape[2] + column
    lowering.assign(_planes(out[1]), index)
    maxima = Maxima(window, values, winners)
    for view in (x, out[1]):
        lowering.remember(view, maxima)


def _spread(lowering: Lowering, out: View, window: Window, parts: Sequence[Expression]) -> None:
    """Add each part to its tap of the images `out`."""
    shape = window.padded_shape(out)
    padded = out if shape == out.shape else lowering.empty(shape, out.dtype)
    lowering.assign(padded, 0)
    for tap, part in zip(window.taps, parts, strict=True):
        lowering.assign(window.tap(padded, tap), part, "add")
    if padded is not out:
        lowering.assign(out, window.interior(padded, out))


def _unpool(lowering: Lowering, out: View, maxima: Maxima, value: Expression) -> None:
    gradient = lowering.assign(lowering.empty_like(maxima.values), value)
    numbers = (Constant(n, torch.int32) for n in range(len(maxima.window.taps)))
    parts = [where(maxima.winners.eq(number), gradient, 0) for number in numbers]
    _spread(lowering, _planes(out), maxima.window, parts)
    lowering.remember(out, Unpooled(maxima, gradient))


@rule("max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward")
def _max_pool_backward(
    lowering: Lowering, out: View, grad: View, x: View, indices: View, **window: Any
) -> None:
    """The window is the one that made `indices`."""
    if (maxima := lowering.recall(indices, Maxima)) is None:
        raise NoShortcut("indices from elsewhere")
    _unpool(lowering, out, maxima, _planes(grad))


def threshold_gradient(
    lowering: Lowering, out: View, grad: View, x: View, threshold: Expression
) -> bool:
    """Returns whether `x` was pooled and `grad` came of that, so that only the maxima matter."""
    unpooled = lowering.recall(grad, Unpooled)
    if unpooled is None or lowering.recall(x, Maxima) is not unpooled.maxima:
        return False
    maxima = unpooled.maxima
    _unpool(lowering, out, maxima, where(maxima.values <= threshold, 0, unpooled.gradient))
    return True


def _divisor(
    lowering: Lowering, window: Window, images: View, counts_padding: bool, override: int | None
) -> Expression | int:
    if override is not None:
        return override

    def length(n: int) -> Expression:
        first = (
            positions(window.places[n]).unsqueeze(1, 2 - n) * window.stride[n] - window.padding[n]
        )
        margin, end = window.padding[n] * counts_padding, first + window.size[n]
        last = images.shape[n + 1] + margin
        return where(end > last, last, end) - where(first < -margin, -margin, first)

    return lowering.new((length(0) * length(1)).to(images.dtype))


@rule("avg_pool2d")
def _average_pool(
    lowering: Lowering,
    out: View,
    x: View,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> None:
    images, result = _planes(x), _planes(out)
    window = _window(result, kernel_size, stride, padding, [1])
    padded = window.padded(lowering, images, 0)
    total = lowering.assign(lowering.empty_like(result), 0)
    for tap in window.taps:
        lowering.assign(total, window.tap(padded, tap), "add")
    divisor = _divisor(lowering, window, images, count_include_pad, divisor_override)
    lowering.assign(result, total / divisor)


@rule("avg_pool2d_backward")
def _average_pool_backward(
    lowering: Lowering,
    out: View,
    grad: View,
    x: View,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> None:
    images, gradient = _planes(out), _planes(grad)
    window = _window(gradient, kernel_size, stride, padding, [1])
    divisor = _divisor(lowering, window, images, count_include_pad, divisor_override)
    _spread(lowering, images, window, [lowering.new(gradient / divisor)] * len(window.taps))


def _even_window(images: View, result: View) -> list[int]:
    sides = list(zip(images.shape[-2:], result.shape[-2:], strict=True))
    if any(not places or length % places for length, places in sides):
        raise NoShortcut("windows of unequal sizes")
    return [length // places for length, places in sides]


@rule("_adaptive_avg_pool2d")
def _adaptive_average(lowering: Lowering, out: View, x: View, output_size: Any) -> None:
    _average_pool(lowering, out, x, _even_window(x, out), [], [0], False, True, None)


@rule("_adaptive_avg_pool2d_backward")
def _adaptive_average_backward(lowering: Lowering, out: View, grad: View, x: View) -> None:
    _average_pool_backward(
        lowering, out, grad, x, _even_window(x, grad), [], [0], False, True, None
    )


@rule("adaptive_max_pool2d")
def _adaptive_max(lowering: Lowering, out: tuple[View, View], x: View, output_size: Any) -> None:
    _max_pool(lowering, out, x, _even_window(x, out[0]), [], [0], [1], False)
