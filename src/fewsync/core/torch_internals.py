"""Guarded imports of torch's private modules, which any release may move.

The rest of fewsync must import them from here.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import torch

__all__ = [
    "TorchDispatchMode",
    "announced_tracing",
    "decompositions",
    "pytree",
    "without_overrides",
]

try:
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError as error:
    raise ImportError(
        f"fewsync does not work with torch {torch.__version__} ({error}). "
        "Upgrade fewsync, or install an earlier torch."
    ) from error

decompositions: dict[Any, Callable[..., Any]]
try:
    from torch._decomp import decomposition_table as decompositions
except ImportError:  # Fewer models then compile, and the others train on a slower engine.
    decompositions = {}

_FLAG_LOCK = threading.RLock()


@cache
def without_overrides(function: Any) -> Callable[..., Any]:
    """Returns a copy of a Python function of torch's that does not call `__torch_function__`.

    A torch function mode can then stay active for the functions that the copy calls.
    """
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, function.__name__, function.__defaults__)


@contextmanager
def announced_tracing() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling` true, as `torch.export` does.

    Libraries such as transformers then skip the fast paths that need to read a tensor's values.
    """
    with _FLAG_LOCK:
        before, torch.compiler._is_compiling_flag = torch.compiler.is_compiling(), True
        try:
            yield
        finally:
            torch.compiler._is_compiling_flag = before
