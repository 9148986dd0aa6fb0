"""The values of a model and its loss that training leaves alone, and that a callback may change.

These values are each module's Python attributes, its frozen parameters, and any buffers that are
not sent to the server. Each value is named by its path, such as ``model.head.temperature``.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewsync.adapters.objective import Loss
from fewsync.adapters.python_state import PythonState
from fewsync.core.state import is_dense

KEEP_IN_THE_MODEL = (
    "Keep such a value in an attribute of the model or the loss, as a number or a tensor, and "
    "start a new run."
)


class Unsaveable(Exception):
    """Raised when a value cannot be stored as tensors and JSON. The message names the value."""


class Attributes:
    """Reads and writes the attributes of one model and its loss."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        self._roots = {"model": model} | ({"loss": loss} if isinstance(loss, nn.Module) else {})

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        seen: set[nn.Module] = set()
        for prefix, root in self._roots.items():
            yield from root.named_modules(seen, prefix)

    def unsent_buffers(self) -> dict[str, Tensor]:
        return {
            f"{path}.{name}": buffer
            for path, module in self._modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
            if path.startswith("loss") or name in module._non_persistent_buffers_set
        }

    def values(self) -> dict[str, Any]:
        found: dict[str, Any] = self.unsent_buffers()
        for path, module in self._modules():
            own = {n: v for n, v in vars(module).items() if n not in ("_buffers", "_parameters")}
            for name, parameter in module._parameters.items():
                if parameter is not None and not parameter.requires_grad:
                    own[name] = parameter
            found |= {f"{path}.{name}": value for name, value in own.items()}
        return found

    def snapshots(self) -> dict[str, PythonState]:
        modules = {id(module) for _, module in self._modules()}
        return {
            name: PythonState(value, stop_at=modules, with_code=False, with_contents=True)
            for name, value in self.values().items()
        }

    def assign(self, values: Mapping[str, Any]) -> None:
        modules = dict(self._modules())
        for key, value in values.items():
            path, _, name = key.rpartition(".")
            if isinstance(held := getattr(modules[path], name, None), Tensor):
                if isinstance(held, nn.Parameter):
                    held.data = value.detach().to(held.device)
                    continue
                value = value.to(held.device) if isinstance(value, Tensor) else value
            setattr(modules[path], name, value)


def encoded(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Returns `value` as JSON.

    Its tensors are added to `tensors`, and the JSON holds their keys.
    """
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if is_array or (isinstance(value, Tensor) and is_dense(value)):
        key = str(len(tensors))
        tensors[key] = torch.from_numpy(value.copy()) if is_array else value.detach()
        return {"array" if is_array else "tensor": key}
    if type(value) in (list, tuple):
        return {type(value).__name__: [encoded(each, name, tensors) for each in value]}
    if type(value) is dict:
        return {"dict": [encoded(pair, name, tensors) for pair in value.items()]}
    if _is_record(value):
        return {"object": {n: encoded(v, name, tensors) for n, v in vars(value).items()}}
    raise Unsaveable(name)


def _is_record(value: Any) -> bool:
    """Returns whether `value` is a plain object with only scalar attributes, like a config."""
    fields = getattr(value, "__dict__", {})
    is_plain = not (callable(value) or isinstance(value, Iterable | Enum))
    return is_plain and bool(fields) and all(np.isscalar(v) or v is None for v in fields.values())


def decoded(data: Any, held: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Reverses `encoded`. An object cannot be rebuilt, so its fields are written into `held`."""
    if not isinstance(data, dict):
        return data
    ((kind, contents),) = data.items()
    if kind in ("tensor", "array"):
        copy = tensors[contents].clone()
        return copy if kind == "tensor" else copy.cpu().numpy()
    if kind == "object":
        if not _is_record(held):
            raise Unsaveable("an object that the model did not have at first")
        vars(held).update(contents)
        return held
    return {"list": list, "tuple": tuple, "dict": dict}[kind](
        decoded(each, None, tensors) for each in contents
    )
