"""The guard on torch's private modules, which any release may move. Import them only from here."""

from collections.abc import Callable
from typing import Any

import torch

__all__ = ["TorchDispatchMode", "decompositions", "pytree"]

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
