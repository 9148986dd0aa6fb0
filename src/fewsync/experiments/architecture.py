"""Describes a model as plain data, from which it can be built again without the user's code.

A description is never taken on trust: it is kept only if the model that it builds is the same as
the original in every layer and setting.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from fewsync import models
from fewsync.core.seeding import preserved_generators
from fewsync.models.network import Network

Architecture = dict[str, Any]
"""A built-in model with its sizes, a container with its layers, or a layer with its settings."""

_CONTAINERS = {"Sequential": nn.Sequential, "Network": Network}
# The layers in these modules of torch are made from numbers and names alone.
_KINDS = (
    *("activation", "batchnorm", "conv", "dropout", "flatten", "instancenorm", "linear"),
    *("normalization", "padding", "pixelshuffle", "pooling", "sparse", "upsampling"),
)
_LAYERS = {
    name: layer
    for name, layer in vars(nn).items()
    if isinstance(layer, type) and layer.__module__.removeprefix("torch.nn.modules.") in _KINDS
}
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model inside any DistributedDataParallel and `torch.compile`."""
    while (name := _wrapped_as(model)) is not None:
        model = model.get_submodule(name)
    return model


def _wrapped_as(model: nn.Module) -> str | None:
    if isinstance(model, _WRAPPERS):
        return "module"
    return "_orig_mod" if "_orig_mod" in model._modules else None


def plain_name(model: nn.Module, name: str) -> str:
    """Returns the name that an entry of the model's state dict would have without any wrappers."""
    kept, owner = [], model
    for part in name.split("."):
        if part != _wrapped_as(owner):
            kept.append(part)
        if (inner := owner._modules.get(part)) is not None:
            owner = inner
    return ".".join(kept)


def architecture_of(model: nn.Module, shape: Sequence[int], outputs: int) -> Architecture | None:
    """Returns the model's architecture, or None if only the user's code can build the model.

    `shape` and `outputs` are the sizes that a built-in model would have been built for.
    """
    candidates = [_layers_of(model)]
    if any(type(part).__module__.startswith(models.__name__) for part in model.modules()):
        sizes = {"shape": list(shape), "outputs": outputs}
        candidates += [{"built_in": name, **sizes} for name in models.MODELS]
    for candidate in candidates:
        with suppress(KeyError, TypeError, ValueError, RuntimeError):
            if _is_same(model, build(candidate)):
                return candidate
    return None


def build(architecture: Architecture) -> nn.Module:
    """Builds a model whose tensors take no memory, and have yet to be assigned."""
    with preserved_generators(), torch.device("meta"):
        return _built(architecture)


def _built(entry: Architecture) -> nn.Module:
    if "built_in" in entry:
        return models.build(entry["built_in"], entry["shape"], entry["outputs"])
    if "layers" in entry:
        container = _CONTAINERS[entry["type"]]()
        for name, layer in entry["layers"]:
            container.add_module(name, _built(layer))
        return container
    settings = {name: _with_tuples(value) for name, value in dict(entry["settings"]).items()}
    layer = _LAYERS[entry["type"]]
    if unknown := settings.keys() - _arguments(layer).keys():
        raise ValueError(f"{entry['type']} has no setting {unknown.pop()!r}")
    return layer(**settings)  # type: ignore[no-any-return]


def _layers_of(model: nn.Module) -> Architecture:
    model = unwrapped(model)
    kind = type(model).__name__
    if isinstance(model, nn.Sequential):
        layers = [
            [name, _layers_of(layer)] for name, layer in model._modules.items() if layer is not None
        ]
        return {"type": kind, "layers": layers}
    settings = {}
    # torch's layers keep each argument in an attribute of the same name.
    for name, default in _arguments(_LAYERS[kind]).items() if kind in _LAYERS else ():
        value = getattr(model, name, default)
        value = value is not None if name == "bias" and not isinstance(value, bool) else value
        if _is_plain(value) and value != default:
            settings[name] = value
    return {"type": kind, "settings": settings}


def _arguments(layer: type) -> dict[str, Any]:
    """Returns the default of each argument that a description may give to the layer."""
    return {
        name: argument.default
        for name, argument in inspect.signature(layer).parameters.items()
        if name not in ("device", "dtype", "args", "kwargs")
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, tuple | list) else value


def _is_same(model: nn.Module, fresh: nn.Module) -> bool:
    """Returns whether `model` computes what `fresh` would compute with the same weights."""
    model = unwrapped(model)
    if type(model) is not type(fresh) or model._forward_hooks or model._forward_pre_hooks:
        return False
    own, expected = vars(model), vars(fresh)
    if any(callable(getattr(type(model), name, None)) for name in own):  # A replaced method.
        return False
    for name, value in expected.items():
        is_setting = not name.startswith("_") and name != "training"
        if is_setting and _with_tuples(own.get(name)) != _with_tuples(value):
            return False
    return (
        _shapes(model) == _shapes(fresh)
        and list(model._modules) == list(fresh._modules)
        and all(_is_same(model.get_submodule(n), fresh.get_submodule(n)) for n in fresh._modules)
    )


def _shapes(layer: nn.Module) -> list[Any]:
    return [
        {name: tensor.shape for name, tensor in tensors.items() if tensor is not None}
        for tensors in (layer._parameters, layer._buffers)
    ]
