"""Lowers max-pools and average pools, and their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fewsync.engines.compiled.expressions import Expression, View, positions, where
from fewsync.engines.compiled.lowering.rules import Lowering, rule
from fewsync.engines.compiled.statements import MaxPool, Unpool
from fewsync.engines.compiled.windows import Window, as_images
from fewsync.engines.trace import Unsupported

_MAX_TAPS = 256


class _Winners(NamedTuple):
    """A max-pool's indices in the form that `Unpool` needs: the number of each maximum's tap."""

    window: Window
    taps: View


def _planes(view: View) -> View:
    return as_images(view.unsqueeze(0, 4 - len(view.shape)))


def _window(result: View, size: Sequence[int], stride: Sequence[int], *others: Any) -> Window:
    window = Window.of(result, size, stride or size, *others)
    if len(window.taps) > _MAX_TAPS:
        raise Unsupported("so large a window")
    return window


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
    lowering.emit(MaxPool(values, winners, images, window))
    lowering.copy(result, values)

    def start(n: int) -> Expression:
        return (
            positions(window.output_size[n]).unsqueeze(1, 2 - n) * window.stride[n]
            - window.padding[n]
        )

    row = ((winners + 0.5) / window.size[1]).to(torch.int64)
    column = (winners - row * window.size[1]) * window.dilation[1] + start(1)
    index = (row * window.dilation[0] + start(0)) * images.shape[2] + column
    lowering.assign(_planes(out[1]), index)
    lowering.remember(out[1], _Winners(window, winners))


@rule("max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward")
def _max_pool_backward(
    lowering: Lowering, out: View, grad: View, x: View, indices: View, **window: Any
) -> None:
    """Lowers a max-pool's gradient, using the window of the pool that computed `indices`."""
    if (winners := lowering.recall(indices, _Winners)) is None:
        raise Unsupported("indices from elsewhere")
    gradient = lowering.assign(lowering.empty_like(winners.taps, grad.dtype), _planes(grad))
    lowering.emit(Unpool(_planes(out), gradient, winners.taps, winners.window))


def _divisor(
    lowering: Lowering, window: Window, images: View, counts_padding: bool, override: int | None
) -> Expression | int:
    if override is not None:
        return override

    def length(n: int) -> Expression:
        first = (
            positions(window.output_size[n]).unsqueeze(1, 2 - n) * window.stride[n]
            - window.padding[n]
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
    padded = lowering.padded(window, images, 0)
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
    lowering.spread(images, window, [lowering.new(gradient / divisor)] * len(window.taps))


def _even_window(images: View, result: View) -> list[int]:
    sides = list(zip(images.shape[-2:], result.shape[-2:], strict=True))
    if any(not places or length % places for length, places in sides):
        raise Unsupported("windows of unequal sizes")
    return [length // places for length, places in sides]


@rule("adaptive_max_pool2d")
def _adaptive_max(lowering: Lowering, out: tuple[View, View], x: View, output_size: Any) -> None:
    _max_pool(lowering, out, x, _even_window(x, out[0]), [], [0], [1], False)
