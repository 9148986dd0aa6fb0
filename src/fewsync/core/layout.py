"""The map between a module's tensors and the flat vectors that algorithms work on."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError


class Layout:
    """Records where each named tensor lies in a flat vector of shape ``[..., size]``."""

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self.names = list(tensors)
        self.shapes = [tensor.shape for tensor in tensors.values()]
        self.sizes = [tensor.numel() for tensor in tensors.values()]
        self.size = sum(self.sizes)
        self.dtype = dtype

    def flatten(self, tensors: Iterable[Tensor]) -> Tensor:
        """Returns a new vector that holds `tensors`, which must be in the order of `names`."""
        return torch.cat([tensor.detach().reshape(-1).to(self.dtype) for tensor in tensors])

    def views(self, flat: Tensor) -> list[Tensor]:
        """Returns each tensor as a view of `flat`, keeping any leading axes of `flat`."""
        parts = flat.split_with_sizes(self.sizes, dim=-1)
        leading = flat.shape[:-1]
        return [part.view(leading + shape) for part, shape in zip(parts, self.shapes, strict=True)]

    @torch.no_grad()
    def write(self, flat: Tensor, tensors: Sequence[Tensor]) -> None:
        """Copies `flat` into `tensors`, which keep their dtypes."""
        # Not `_foreach_copy_`, which corrupts mixed dtypes on CUDA in older releases of torch.
        for tensor, view in zip(tensors, self.views(flat), strict=True):
            tensor.copy_(view)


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


def layout_of(parameters: Mapping[str, Tensor]) -> Layout:
    """Returns a layout in at least float32, so that small steps are not rounded away."""
    dtypes = (parameter.dtype for parameter in parameters.values())
    return Layout(parameters, reduce(torch.promote_types, dtypes, torch.float32))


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
