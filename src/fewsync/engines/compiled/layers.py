"""Runs large linear layers and convolutions on the compiler's kernels during evaluation.

The rest of the forward pass runs in torch as usual. This is faster because torch has no Winograd
convolution, and because its BLAS is slow on many CPUs.
"""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewsync.engines.compiled.convolutions.winograd import best_tile
from fewsync.engines.compiled.expressions import Argument, View
from fewsync.engines.compiled.lowering import Lowering
from fewsync.engines.compiled.lowering.matmul import matmul
from fewsync.engines.compiled.planning import planned
from fewsync.engines.compiled.program import Program
from fewsync.engines.compiled.runtime import Runtime, Slots
from fewsync.engines.compiled.statements import Convolution
from fewsync.engines.compiled.windows import Window, as_images

_MIN_MULTIPLICATIONS, _MAX_WEIGHTS = 1 << 24, 1 << 20


class _Thread(threading.local):
    def __init__(self) -> None:
        self.runtime = Runtime()


_THREAD = _Thread()


class CompiledLayers(TorchFunctionMode):
    """A context in which suitable calls of `F.linear` and `torch.conv2d` run on the kernels.

    It acts only while gradients and autocast are off.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        layer, result = _LAYERS.get(func), None
        if layer and not (kwargs or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")):
            result = layer(*args) if all(map(_is_plain, args[:2])) else None
        return func(*args, **kwargs or {}) if result is None else result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Returns `F.linear` of the arguments, or None if torch should compute it."""
    fits = weight.dim() == 2 and x.shape[-1:] == weight.shape[1:] and _fits(bias, weight)
    if not (fits and x.is_contiguous() and weight.is_contiguous()):
        return None
    if weight.numel() > _MAX_WEIGHTS or x.numel() * len(weight) < _MIN_MULTIPLICATIONS:
        return None
    out = x.new_empty(*x.shape[:-1], len(weight))
    _run(None, out.view(1, -1, len(weight)), x.view(1, -1, x.shape[-1]), weight.t()[None], bias)
    return out


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any
) -> Tensor | None:
    """Returns `torch.conv2d` of the arguments, or None if torch should compute it.

    `settings` are the stride, the padding, the dilation and the groups, as `nn.Conv2d` passes them.
    """
    match settings:
        case (int(), int()) as stride, (int(), int()) as padding, (1, 1), 1:
            fits = x.dim() == weight.dim() == 4 and x.shape[1] == weight.shape[1]
        case _:
            return None
    if not (fits and _fits(bias, weight)) or min(stride) < 1 or min(padding) < 0:
        return None
    size = weight.shape[2], weight.shape[3]
    rows, columns = ((x.shape[2 + n] + 2 * padding[n] - size[n]) // stride[n] + 1 for n in (0, 1))
    if min(rows, columns) < 1 or len(x) * rows * columns * weight.numel() < _MIN_MULTIPLICATIONS:
        return None
    window = Window(size, (stride[0], stride[1]), (padding[0], padding[1]), (1, 1), (rows, columns))
    if best_tile(window, as_images(_view(0, x)), len(weight)) is None:
        return None
    # The result gets the layout that torch would give it, since the model may take a view of it.
    is_last = not (x.is_contiguous() and weight.is_contiguous())
    layout = torch.channels_last if is_last else torch.contiguous_format
    if not all(
        each.is_contiguous() or each.is_contiguous(memory_format=layout) for each in (x, weight)
    ):
        return None
    out = torch.empty(len(x), len(weight), rows, columns, dtype=x.dtype, memory_format=layout)
    _run(window, out, x, weight, bias)
    return out


_LAYERS: dict[Any, Callable[..., Tensor | None]] = {F.linear: _linear, torch.conv2d: _convolution}


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested
    is_dense = is_dense and tensor.layout == torch.strided
    is_wrapped = is_dense and torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_dense and not is_wrapped and tensor.is_cpu and tensor.dtype == torch.float32


def _fits(bias: Tensor | None, weight: Tensor) -> bool:
    return bias is None or (
        _is_plain(bias) and bias.shape == weight.shape[:1] and bias.is_contiguous()
    )


def _view(column: int, tensor: Tensor) -> View:
    return View(Argument(column), 0, tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _run(window: Window | None, *operands: Tensor | None) -> None:
    tensors = [each for each in operands if each is not None]
    program, table = _program(window, tuple(_view(*each) for each in enumerate(tensors)))
    row = [table.ctypes.data, *map(Tensor.data_ptr, tensors)]
    _THREAD.runtime.run(np.array([row], np.int64), program.workspace)


@lru_cache(maxsize=256)
def _program(window: Window | None, views: Sequence[View]) -> tuple[Program, np.ndarray]:
    """Returns the program and the linked table of a convolution, or of a matmul if `window` is
    None.

    `views` are the result, the input, the weight and, optionally, the bias.
    """
    lowering, bias = Lowering([], {}, []), views[3] if len(views) > 3 else None
    out, x, weight = views[:3] if window is None else map(as_images, views[:3])
    if window is None:
        matmul(lowering, out, x, weight, bias)
    else:
        lowering.emit(Convolution(out, x, weight, bias, window, 1))
    program = Program(planned(lowering.statements))
    return program, program.linked(Slots().__getitem__)
