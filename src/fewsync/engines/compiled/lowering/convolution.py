"""Lowers convolutions in one and two dimensions, and their gradients."""

from collections.abc import Sequence
from typing import Any

from fewsync.engines.compiled.expressions import View
from fewsync.engines.compiled.lowering.rules import Lowering, rule
from fewsync.engines.compiled.statements import Convolution, ConvolutionGradient
from fewsync.engines.compiled.windows import Window, as_images
from fewsync.engines.trace import Unsupported


def _window(
    x: View, weight: View, result: View, settings: Sequence[Sequence[int]], transposed: bool
) -> Window:
    """Returns a convolution's window. `settings` are the stride, the padding and the dilation."""
    if transposed or not x.size:
        raise Unsupported("a transposed convolution")
    if len(x.shape) == 3:
        settings = [(first, each[0]) for first, each in zip((1, 0, 1), settings, strict=True)]
    return Window.of(as_images(result), as_images(weight).shape[1:3], *settings)


@rule("convolution")
def _forward(
    lowering: Lowering,
    out: View,
    x: View,
    weight: View,
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> None:
    window = _window(x, weight, out, (stride, padding, dilation), transposed)
    result, images, filters = map(as_images, (out, x, weight))
    bias = bias and lowering.contiguous(bias)
    lowering.emit(Convolution(result, images, filters, bias, window, groups))


@rule("convolution_backward")
def _backward(
    lowering: Lowering,
    out: Sequence[View | None],
    grad: View,
    x: View,
    weight: View,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Any,
    groups: int,
    output_mask: Sequence[bool],
) -> None:
    window = _window(x, weight, grad, (stride, padding, dilation), transposed)
    of_x, of_weight, of_bias = (o if on else None for o, on in zip(out, output_mask, strict=True))
    results = of_x and as_images(of_x), of_weight and as_images(of_weight), of_bias
    gradient, images, filters = map(as_images, (grad, x, weight))
    lowering.emit(ConvolutionGradient(*results, gradient, images, filters, window, groups))
