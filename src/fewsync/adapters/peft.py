"""Finds the LoRA layers of a `peft` model, and refuses those that are not W₀ + s·B·A."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError

_PLAIN = {
    f"peft.tuners.lora.layer.{name}"
    for name in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")
}
_OUTPUTS_FIRST = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


@dataclass(frozen=True)
class LoRALayer:
    """One layer with the weight W₀ + s·B·A. Its tensors are given by their names in the model.

    A is ``[rank, inputs]`` and B is ``[outputs, rank]``, once a convolution's are flattened.
    """

    path: str
    adapter: str
    a: str
    b: str
    base: str | None
    """The name of W₀, or None if W₀ is not a plain parameter of the layer."""
    rank: int
    inputs: int
    outputs: int
    is_transposed: bool
    """Whether W₀ is stored as ``[inputs, outputs]``, as in GPT-2's layers and in embeddings."""
    has_bias: bool
    rank_power: float
    """The p in s = alpha / rankᵖ, which is ½ for rsLoRA and otherwise 1."""

    def scale(self, model: nn.Module) -> float:
        """Returns s as it is now, since a callback may change it."""
        module: Any = model.get_submodule(self.path)
        return float(module.scaling[self.adapter])


def lora_layers(model: nn.Module) -> list[LoRALayer]:
    """Returns the layers of the active adapter in which a factor trains, or raises `InputError`."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    layers = []
    for path, module in model.named_modules():
        # Classes are compared by name, because peft is optional and takes seconds to import.
        if any(cls.__name__ == "LoraLayer" for cls in type(module).__mro__):
            layers += _layers_of(path, module, names)
    if len(adapters := sorted({layer.adapter for layer in layers})) > 1:
        raise InputError(
            f"lora= trains one adapter, but several adapters are active: {', '.join(adapters)}. "
            "Choose one with model.set_adapter."
        )
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if layers := [layer for layer in layers if layer.a in trained or layer.b in trained]:
        return layers
    raise InputError(
        "lora= needs a model with trainable LoRA layers from peft, such as "
        "peft.get_peft_model(base, peft.LoraConfig()). Load a saved adapter with is_trainable=True."
    )


def _layers_of(path: str, module: Any, names: dict[int, str]) -> list[LoRALayer]:
    """Describes a module once for each of its active adapters."""
    base, layers = module.get_base_layer(), []
    for adapter in (name for name in module.active_adapters if name in module.r):
        if (fault := _fault(module, adapter)) is not None:
            raise InputError(f"lora= needs layers of the form W₀ + s·B·A, but {path} {fault}.")
        if adapter in module.lora_embedding_A:
            a, b = module.lora_embedding_A[adapter], module.lora_embedding_B[adapter]
        else:
            a, b = module.lora_A[adapter].weight, module.lora_B[adapter].weight
        layer = LoRALayer(
            path,
            adapter,
            a=names[id(a)],
            b=names[id(b)],
            base=names.get(id(base._parameters.get("weight"))),
            rank=len(a),
            inputs=a[0].numel(),
            outputs=len(b),
            is_transposed=not isinstance(base, _OUTPUTS_FIRST),
            has_bias=module.lora_bias.get(adapter, False),
            rank_power=0.5 if module.use_rslora.get(adapter) else 1.0,
        )
        layers.append(layer)
    return layers


def _fault(module: Any, adapter: str) -> str | None:
    """Returns why the module's weight is not W₀ + s·B·A, or None if it is."""
    kind, base = f"{type(module).__module__}.{type(module).__name__}", module.get_base_layer()
    if kind not in _PLAIN:
        return (
            f"is a {kind}. Only linear layers, embeddings and convolutions are supported, and they "
            "must not be quantised"
        )
    if module.use_dora.get(adapter):
        return "uses DoRA"
    if adapter in module.lora_variant:
        return f"uses {type(module.lora_variant[adapter]).__name__}"
    if module.merged or module.disable_adapters:
        return "has its adapter merged or disabled"
    if getattr(base, "groups", 1) > 1:
        return "is a grouped convolution"
    if getattr(base, "max_norm", None) is not None:
        return "is an embedding with max_norm"
    return None


def tied_parameters(model: nn.Module) -> set[str]:
    """Returns the names of the parameters that two modules hold, or whose memory another has."""
    held = (p for module in model.modules() for p in module.parameters(recurse=False))
    holders = Counter(map(_address, held))
    return {name for name, p in model.named_parameters() if holders[_address(p)] > 1}


def _address(parameter: Tensor) -> int:
    is_plain = type(parameter.data) is Tensor and parameter.layout == torch.strided
    return parameter.data_ptr() if is_plain else id(parameter)
