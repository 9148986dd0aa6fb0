"""Works out what each of a model's parameters is for, and hands that to rules and algorithms.

The roles are read from the modules alone. A Flower server has no batch to run the model on, and
every driver must find the same roles.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from fewsync.core.errors import InputError
from fewsync.core.layout import Layout, Roles, layout_of, trainable_parameters
from fewsync.core.settings import Settings

_HEAD = re.compile(r"(\w+_)?head\d*|classifier|score|output_layer")
"""The usual names of a module that holds the output layer."""
_EMBEDDING = re.compile(r"embed|(^|_)(pos|position|positions|positional|token|tokens)(_|$)")
"""The usual names of a bare parameter that is an embedding, such as a ViT's `cls_token`."""


@dataclass(frozen=True, kw_only=True)
class WithLayout(Settings):
    """The base of rules and algorithms, which lets one of them ask for `self.layout`."""

    needs_layout: ClassVar[bool] = False
    """Whether the methods read `self.layout`. A subclass that does must set this to true."""

    @cached_property
    def layout(self) -> Layout:
        """The layout of the vectors that the methods are given, if `needs_layout` is true."""
        name = type(self).__name__
        if self.needs_layout:
            raise InputError(
                f"{name} works by layer, but has not been given a layout. To call its methods "
                "yourself, use the copy that with_layout(layout) returns."
            )
        raise InputError(f"{name} reads self.layout, so its class must set needs_layout = True.")

    def with_layout(self, layout: Layout) -> Self:
        """Returns a copy that has this `layout`, or the object itself if it needs no layout.

        fewsync calls this before training. Call it yourself only for a rule that your own hooks
        use, or to try out a method by hand.
        """
        if not self.needs_layout:
            return self
        fitted = copy.copy(self)
        for name in vars(self):  # A cached value may depend on another layout.
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(fitted)[name]
        vars(fitted)["layout"] = layout
        return fitted


class _Layer(NamedTuple):
    path: str
    parameters: list[Tensor]
    is_embedding: bool


def model_layout(model: nn.Module) -> Layout:
    """Returns the layout of the model's trainable parameters, together with their roles.

    The names are those of the model without DistributedDataParallel and `torch.compile`, so that
    they are the same in a simulation and in a real run.

    Args:
        model: This is the module whose parameters the layout describes.

    Examples:
        >>> import torch, fewsync
        >>> model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 2))
        >>> layout = fewsync.algorithms.model_layout(model)
        >>> layout.names, sorted(layout.embeddings)
        (['0.weight', '1.weight', '1.bias'], ['0.weight'])
    """
    while isinstance(getattr(model, "_orig_mod", model), nn.parallel.DistributedDataParallel):
        model = model.get_submodule("module")
    everything = dict(model.named_parameters(remove_duplicate=False))
    trained = {_plain(name): p for name, p in trainable_parameters(model).items()}
    names = {id(parameter): name for name, parameter in trained.items()}

    def names_in(layers: list[_Layer]) -> frozenset[str]:
        return frozenset(names[id(p)] for one in layers for p in one.parameters if id(p) in names)

    layers = list(_layers(model, ""))
    roles = Roles(
        matrices=frozenset(name for name in names_in(layers) if _is_matrix(name, trained[name])),
        embeddings=names_in([layer for layer in layers if layer.is_embedding]),
        output=names_in(_output_layers([layer for layer in layers if not layer.is_embedding])),
        aliases={_plain(name): names.get(id(p)) for name, p in everything.items()},
    )
    return layout_of(trained, roles)


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _is_matrix(name: str, parameter: Tensor) -> bool:
    """Returns whether the parameter is a matrix, and not a vector with extra axes of length 1."""
    if nn.parameter.is_lazy(parameter) or name.rpartition(".")[2] == "bias":
        return False
    return parameter.dim() == 2 or sum(length > 1 for length in parameter.shape) > 1


def _layers(module: nn.Module, path: str) -> Iterator[_Layer]:
    """Yields the layers that hold a matrix, in the order in which they were added to the model.

    Frozen layers count too, or a model with a frozen head would seem to end in a hidden layer.
    """
    # peft wraps a layer together with its adapters, which then have the layer's role.
    base = module.base_layer if "base_layer" in module._modules else module
    is_embedding = isinstance(base, nn.Embedding | nn.EmbeddingBag)
    if is_embedding or base is not module or isinstance(module, nn.Linear | _ConvNd):
        yield _Layer(path, list(module.parameters()), is_embedding)
        return
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):  # Their gains may have several axes.
        return
    for name, parameter in module.named_parameters(recurse=False):
        if _is_matrix(name, parameter) or _EMBEDDING.search(name):
            yield _Layer(f"{path}.{name}", [parameter], bool(_EMBEDDING.search(name)))
    for name, child in module._modules.items():
        if child is not None:
            yield from _layers(child, f"{path}.{name}")


def _output_layers(layers: list[_Layer]) -> list[_Layer]:
    """Returns the last layer of each module that is named like a head, or else the very last."""
    heads: dict[tuple[str, ...], _Layer] = {}
    for layer in layers:
        parts = layer.path.split(".")
        for depth, part in enumerate(parts):
            if part.isdigit():  # A "head" in one of several blocks is a head of attention.
                break
            if _HEAD.fullmatch(part):
                heads[tuple(parts[: depth + 1])] = layer
                break
    return list(heads.values()) or layers[-1:]
