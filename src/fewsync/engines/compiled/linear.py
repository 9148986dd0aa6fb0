"""Large linear layers by the product's kernel, within a forward pass that otherwise runs as usual.

It is for evaluation. On many CPUs, torch's BLAS reaches half the rate.
"""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewsync.engines.compiled.expressions import dense
from fewsync.engines.compiled.lowering import Lowering
from fewsync.engines.compiled.lowering.products import matmul
from fewsync.engines.compiled.program import Given, Machine, Program, Slots

_LEAST_PRODUCTS, _MOST_WEIGHTS = 1 << 24, 1 << 20


class _Thread(threading.local):
    def __init__(self) -> None:
        self.machine = Machine()


_THREAD = _Thread()


@lru_cache(maxsize=256)
def _program(rows: int, depth: int, columns: int, has_bias: bool) -> tuple[Program, np.ndarray]:
    shapes = (1, rows, columns), (1, rows, depth), (1, columns, depth), (columns,)
    out, x, weight, bias = (dense(Given(n), s, torch.float32) for n, s in enumerate(shapes))
    lowering = Lowering([], {}, [])
    matmul(lowering, out, x, weight.permute(0, 2, 1), bias if has_bias else None)
    program = Program(lowering.statements)
    return program, program.linked(Slots().__getitem__)


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested
    is_dense = is_dense and tensor.layout == torch.strided and tensor.is_contiguous()
    is_wrapped = is_dense and torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_dense and not is_wrapped and tensor.is_cpu and tensor.dtype == torch.float32


class CompiledLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_ours = func is F.linear and not kwargs and not torch.is_grad_enabled()
        if is_ours and not torch.is_autocast_enabled("cpu"):
            x, weight, *bias = tensors = [each for each in args if each is not None]
            if all(map(_is_plain, tensors)) and _suits(x, weight, bias):
                out = x.new_empty(*x.shape[:-1], len(weight))
                sizes = x.numel() // x.shape[-1], x.shape[-1], len(weight)
                program, table = _program(*sizes, bool(bias))
                row = [table.ctypes.data, *map(Tensor.data_ptr, (out, *tensors))]
                _THREAD.machine.run(np.array([row], np.int64), program.workspace)
                return out
        return func(*args, **kwargs or {})


def _suits(x: Tensor, weight: Tensor, bias: list[Tensor]) -> bool:
    fits = weight.dim() == 2 and x.shape[-1:] == weight.shape[1:]
    fits = fits and all(each.shape == weight.shape[:1] for each in bias)
    return fits and weight.numel() <= _MOST_WEIGHTS and x.numel() * len(weight) >= _LEAST_PRODUCTS
