"""The map between a module's tensors and the flat vectors that algorithms work on."""

import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError, unknown_name
from fewsync.core.settings import Parsed


def _joined(name: str, patterns: Any) -> str:
    """Returns the patterns as one string, a form in which settings can be stored and compared."""
    if isinstance(patterns, str):
        return patterns
    if not isinstance(patterns, Sequence) or not all(isinstance(each, str) for each in patterns):
        raise InputError(f'{name} must be patterns, such as ["head.*"], not {patterns!r}.')
    return ",".join(patterns)


Patterns: TypeAlias = Annotated[str | Sequence[str], Parsed(_joined)]
"""Patterns of parameters' names, as a list or as one string with commas between them.

The word "auto" stands for the parameters that fewsync finds by itself.
"""


class Roles(NamedTuple):
    """What a model's parameters are for, as `Layout` describes."""

    matrices: frozenset[str]
    embeddings: frozenset[str]
    output: frozenset[str]
    aliases: Mapping[str, str | None]
    """Maps each name in the model to the parameter's first name, or to None if it is frozen."""


class Layout:
    """Says where each of a model's trainable parameters lies in a flat vector, and what it is for.

    A hook finds the layout in `round.layout`, and `model_layout(model)` makes one by hand. A tied
    parameter appears once, under its first name.

    The roles are read from the modules. Embeddings are the weights of `nn.Embedding` and
    `nn.EmbeddingBag`, and bare parameters with names such as `pos_embed` or `cls_token`. The output
    layer is the last layer of each module that is named `head`, `*_head`, `classifier`, `score` or
    `output_layer`. If there is no such module, it is the last layer that was added to the model. A
    peft adapter has the role of the layer that it adapts. `with_roles` corrects a wrong guess.

    Args:
        shapes: This maps each parameter's name to its shape, in order.
        dtype: This is the dtype of the flat vector.
        roles: This says what each tensor is for. By default, none has a role.

    Attributes:
        names: These are the parameters' names, in the order in which they lie in the vector.
        shapes: These are the parameters' shapes, in the same order.
        sizes: These are the parameters' numbers of elements, in the same order.
        size: This is the length of the vector.
        matrices: This set names the weights that have two or more axes, such as those of dense
            layers, convolutions and embeddings. Biases and gains are not among them.
        embeddings: This set names the embeddings.
        output: This set names the output layer's parameters. A weight that is tied to an embedding
            is in both sets.
        hidden: This set names the matrices that are in neither `embeddings` nor `output`.

    Examples:
        >>> import torch, fewsync
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
        >>> layout = fewsync.algorithms.model_layout(model)
        >>> layout.views(torch.zeros(5, layout.size))["0.weight"].shape
        torch.Size([5, 4, 3])
        >>> sorted(layout.hidden), sorted(layout.output)
        (['0.weight'], ['1.bias', '1.weight'])
    """

    def __init__(
        self, shapes: Mapping[str, torch.Size], dtype: torch.dtype, roles: Roles | None = None
    ) -> None:
        self.names = list(shapes)
        self.shapes = list(shapes.values())
        self.sizes = [shape.numel() for shape in self.shapes]
        self.size = sum(self.sizes)
        self.dtype = dtype
        none = frozenset[str]()
        self._roles = roles or Roles(none, none, none, {name: name for name in shapes})
        self.matrices, self.embeddings, self.output = (
            names.intersection(shapes) for names in self._roles[:3]
        )
        self.hidden = self.matrices - self.embeddings - self.output

    def views(self, vector: Tensor) -> dict[str, Tensor]:
        """Returns each parameter's part of `vector` by name, as a view of shape ``[..., *shape]``.

        `vector` has the shape ``[..., size]``. Changing a view in place changes the vector.
        """
        if vector.shape[-1:] != (self.size,):
            raise InputError(
                f"A tensor of shape {list(vector.shape)} does not fit this layout, whose vectors "
                f"have {self.size} values. Use the round.layout of the hook that got the tensor."
            )
        return dict(zip(self.names, self.split(vector), strict=True))

    def with_roles(self, embeddings: Patterns = "auto", output: Patterns = "auto") -> "Layout":
        """Returns a layout whose `embeddings` and `output` are those that these patterns match.

        A pattern such as ``"head.*"`` is matched against every name of a parameter, as for
        `personal`. "auto" leaves a role as it is, and ``[]`` gives it to no parameter.
        """
        roles = self._roles
        if (patterns := _joined("embeddings", embeddings)) != "auto":
            roles = roles._replace(embeddings=self._matching(patterns))
        if (patterns := _joined("output", output)) != "auto":
            roles = roles._replace(output=self._matching(patterns))
        return Layout(dict(zip(self.names, self.shapes, strict=True)), self.dtype, roles)

    def part(self, names: Container[str]) -> "Layout":
        """Returns the layout of a vector that holds only the parameters with these `names`."""
        shapes = zip(self.names, self.shapes, strict=True)
        return Layout({n: shape for n, shape in shapes if n in names}, self.dtype, self._roles)

    def flatten(self, tensors: Iterable[Tensor]) -> Tensor:
        """Returns a new vector that holds `tensors`, which must be in the order of `names`."""
        return torch.cat([tensor.detach().reshape(-1).to(self.dtype) for tensor in tensors])

    def split(self, flat: Tensor) -> list[Tensor]:
        """Returns the views of `flat` as a list, in the order of `names`."""
        parts = flat.split_with_sizes(self.sizes, dim=-1)
        leading = flat.shape[:-1]
        return [part.view(leading + shape) for part, shape in zip(parts, self.shapes, strict=True)]

    @torch.no_grad()
    def write(self, flat: Tensor, tensors: Sequence[Tensor]) -> None:
        """Copies `flat` into `tensors`, which keep their dtypes."""
        # Not `_foreach_copy_`, which corrupts mixed dtypes on CUDA in older releases of torch.
        for tensor, view in zip(tensors, self.split(flat), strict=True):
            tensor.copy_(view)

    def _matching(self, patterns: str) -> frozenset[str]:
        aliases, found = self._roles.aliases, set()
        for pattern in filter(None, map(str.strip, patterns.split(","))):
            if not (names := [name for name in aliases if fnmatchcase(name, pattern)]):
                layers = {f"{name.rpartition('.')[0]}.*" for name in aliases if "." in name}
                raise unknown_name("parameter", pattern, {*aliases, *layers})
            found |= {aliases[name] for name in names}
        return frozenset(filter(None, found))


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters that require gradients.

    A tied parameter appears once, under its first name.
    """
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise InputError("The model has no trainable parameters.")
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"{name} has no shape yet. Run the model once on a batch first.")
        if not parameter.is_floating_point():
            raise InputError(f"{name} is {parameter.dtype}; only real parameters can be trained.")
    return parameters


def parameter_layout(model: nn.Module) -> Layout:
    return layout_of(trainable_parameters(model))


def layout_of(parameters: Mapping[str, Tensor], roles: Roles | None = None) -> Layout:
    """Returns a layout in at least float32, so that small steps are not rounded away."""
    dtypes = (parameter.dtype for parameter in parameters.values())
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    return Layout(shapes, reduce(torch.promote_types, dtypes, torch.float32), roles)


def describe_tensors(model: nn.Module) -> dict[str, str]:
    """Describes each parameter and buffer, as in ``{"weight": "[2, 28] float32 (trained)"}``."""
    return {
        name: f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"
        + " (trained)" * tensor.requires_grad
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }


def structure_of(model: nn.Module) -> int:
    """Returns a checksum of the shape, dtype and `requires_grad` of each of a model's tensors."""
    tensors = (*model.parameters(), *model.buffers())
    return zlib.crc32(str([(tuple(t.shape), t.dtype, t.requires_grad) for t in tensors]).encode())
