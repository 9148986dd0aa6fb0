"""Lowers weight norm, and layer, group and batch norm, which differ only in their axes."""

from collections.abc import Sequence
from typing import Any

from fewsync.engines.compiled.expressions import Expression, View, apply
from fewsync.engines.compiled.lowering.reductions import count
from fewsync.engines.compiled.lowering.rules import Lowering, number, rule

Three = tuple[View, View, View]
Gradients = Sequence[View | None]


def _moments(
    lowering: Lowering, x: View, axes: Sequence[int], pixels: Sequence[int] = ()
) -> tuple[View, View]:
    """Returns the mean and the variance of `x` over `axes`.

    The axes in `pixels` are summed first, for each example and channel. That sum runs in whole
    vectors whether the channels are first or last, and it keeps each sum short.
    """

    def mean(value: Expression) -> View:
        value = lowering.sum(value, pixels) if pixels else value
        return lowering.new(lowering.sum(value, axes) / count(x, axes))

    centre = mean(x)
    spread = _for_each_channel(lowering, centre, x, pixels)
    return centre, mean((x - spread) * (x - spread))


def _for_each_channel(
    lowering: Lowering, value: Expression, x: View, pixels: Sequence[int]
) -> View:
    """Stores `value` for each example and channel, so that a loop can run along all channels."""
    if not pixels:
        return value if isinstance(value, View) else lowering.new(value)
    shape = [1 if axis in pixels else size for axis, size in enumerate(x.shape)]
    return lowering.assign(lowering.empty(shape, x.dtype), value)


def _inverse_std(lowering: Lowering, variance: View, eps: Any) -> View:
    return lowering.new(1 / apply("sqrt", variance + number(eps, variance.dtype)))


def _affine(value: Expression, weight: View | None, bias: View | None) -> Expression:
    value = value if weight is None else value * weight
    return value if bias is None else value + bias


def _backward(
    lowering: Lowering,
    out: Gradients,
    grad: View,
    x: View,
    centre: View,
    inverse_std: View,
    weight: View | None,
    axes: Sequence[int] | None,
    pixels: Sequence[int] = (),
) -> None:
    """Writes the gradients of a normalisation's input, weight and bias to `out`.

    All the views broadcast against `x`. `axes` are the axes over which the mean and the variance
    were taken, or None if those are running statistics that do not depend on `x`.
    """

    def small(value: Expression) -> View:
        return _for_each_channel(lowering, value, x, pixels)

    normal = (x - small(centre)) * (inverse_std := small(inverse_std))
    terms: list[Expression] = [grad * normal, grad]
    terms = [lowering.sum(each, pixels) for each in terms] if pixels else terms
    for total, each in zip(out[1:], terms, strict=True):
        if total is not None:
            lowering.assign(lowering.assign(total, 0), each, "add")
    if out[0] is not None:
        scaled = _affine(grad, weight, None)
        if axes is not None:
            sums = [lowering.sum(_affine(each, weight, None), axes) for each in terms]
            stretch, shift = (small(each / count(x, axes)) for each in sums)
            scaled = scaled - shift - normal * stretch
        lowering.assign(out[0], scaled * inverse_std)


@rule("native_layer_norm")
def _layer_norm(
    lowering: Lowering,
    out: Three,
    x: View,
    normalized_shape: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: Any,
) -> None:
    centre, variance = _moments(lowering, x, range(len(x.shape))[-len(normalized_shape) :])
    lowering.assign(out[1], centre)
    lowering.assign(out[2], _inverse_std(lowering, variance, eps))
    lowering.assign(out[0], _affine((x - out[1]) * out[2], weight, bias))


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    lowering: Lowering,
    out: Gradients,
    grad: View,
    x: View,
    normalized_shape: Sequence[int],
    mean: View,
    rstd: View,
    weight: View | None,
    bias: View | None,
    output_mask: Sequence[bool],
) -> None:
    axes = range(len(x.shape))[-len(normalized_shape) :]
    _backward(lowering, out, grad, x, mean, rstd, weight, axes)


def _by_channel(view: View | None, x: View) -> Any:
    return None if view is None else view.unsqueeze(len(view.shape), len(x.shape) - 2)


def _grouped(view: View | None, axis: int, groups: int) -> Any:
    return None if view is None else view.split(axis, groups, view.shape[axis] // groups)


@rule("native_group_norm")
def _group_norm(
    lowering: Lowering,
    out: Three,
    x: View,
    weight: View | None,
    bias: View | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: Any,
) -> None:
    weight, bias = (_grouped(_by_channel(each, x), 0, group) for each in (weight, bias))
    x = _grouped(x, 1, group)
    pixels = range(3, len(x.shape))
    centre, variance = _moments(lowering, x, range(2, len(x.shape)), pixels)
    inverse_std = _inverse_std(lowering, variance, eps)
    lowering.assign(_by_channel(out[1], x), centre)
    lowering.assign(_by_channel(out[2], x), inverse_std)
    centre, inverse_std = (_for_each_channel(lowering, v, x, pixels) for v in (centre, inverse_std))
    lowering.assign(_grouped(out[0], 1, group), _affine((x - centre) * inverse_std, weight, bias))


@rule("native_group_norm_backward")
def _group_norm_backward(
    lowering: Lowering,
    out: Gradients,
    grad: View,
    x: View,
    mean: View,
    rstd: View,
    weight: View | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    output_mask: Sequence[bool],
) -> None:
    weight, *own = (_grouped(_by_channel(each, x), 0, group) for each in (weight, *out[1:]))
    first, grad, x = (_grouped(each, 1, group) for each in (out[0], grad, x))
    statistics = _by_channel(mean, x), _by_channel(rstd, x)
    axes = range(2, len(x.shape))
    _backward(lowering, [first, *own], grad, x, *statistics, weight, axes, axes[1:])


@rule("native_batch_norm")
def _batch_norm(
    lowering: Lowering,
    out: Three,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_var: View | None,
    training: bool,
    momentum: Any,
    eps: Any,
) -> None:
    axes, share = [0, *range(2, len(x.shape))], number(momentum, x.dtype)
    running = _by_channel(running_mean, x), _by_channel(running_var, x)
    centre, variance = running
    if training:
        centre, variance = (each.select(0, 0) for each in _moments(lowering, x, axes, axes[1:]))
    inverse_std = _inverse_std(lowering, variance, eps)
    if training:
        lowering.assign(_by_channel(out[1], x), centre)
        lowering.assign(_by_channel(out[2], x), inverse_std)
        unbiased = variance * count(x, axes) / (count(x, axes) - 1)
        for old, new in zip(running, (centre, unbiased), strict=True):
            if old is not None:
                lowering.assign(old, new * share + old * (1 - share))
    normal = (x - centre) * inverse_std
    lowering.assign(out[0], _affine(normal, _by_channel(weight, x), _by_channel(bias, x)))


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    lowering: Lowering,
    out: Gradients,
    grad: View,
    x: View,
    weight: View | None,
    running_mean: View,
    running_var: View,
    save_mean: View,
    save_invstd: View,
    train: bool,
    eps: Any,
    output_mask: Sequence[bool],
) -> None:
    if not train:
        save_mean, save_invstd = running_mean, _inverse_std(lowering, running_var, eps)
    own = [_by_channel(each, x) for each in (*out[1:], save_mean, save_invstd, weight)]
    axes = [0, *range(2, len(x.shape))] if train else None
    _backward(
        lowering, [out[0], *own[:2]], grad, x, own[2], own[3], own[4], axes, range(2, len(x.shape))
    )


def _all_but(dim: int, x: View) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis != dim % len(x.shape)]


@rule("_weight_norm_interface")
def _weight_norm(lowering: Lowering, out: tuple[View, View], v: View, g: View, dim: int) -> None:
    """Lowers weight norm, which needs a rule of its own for a `v` with one axis.

    torch's decomposition would take the norm of that whole vector, and not of each element.
    """
    weight, norms = out
    squares = lowering.sum(v * v, axes) if (axes := _all_but(dim, v)) else v * v
    lowering.assign(norms, apply("sqrt", squares))
    lowering.assign(weight, v * lowering.new(g / norms))


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(
    lowering: Lowering,
    out: tuple[View, View],
    grad_w: View,
    saved_v: View,
    saved_g: View,
    saved_norms: View,
    dim: int,
) -> None:
    grad_v, grad_g = out
    products = grad_w * saved_v
    dots = lowering.sum(products, axes) if (axes := _all_but(dim, saved_v)) else products
    lowering.assign(grad_g, dots / saved_norms)
    along_v, scale = lowering.new(grad_g / saved_norms), lowering.new(saved_g / saved_norms)
    lowering.assign(grad_v, (grad_w - saved_v * along_v) * scale)
