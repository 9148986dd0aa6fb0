"""The map between a state dict, as Flower carries it, and what an algorithm works on."""

from collections.abc import Mapping

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from fewsync.core.buffers import shared_buffers
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.core.state import State
from fewsync.flower.records import RecordError, check_shapes, from_record, to_array


class ModelMap:
    """Knows which keys of a model's state dict are trainable, buffers, tied or frozen."""

    def __init__(self, model: nn.Module) -> None:
        self.layout = parameter_layout(model)
        changing = {**trainable_parameters(model), **shared_buffers(model)}
        self._templates = {name: tensor.detach().to("meta") for name, tensor in changing.items()}
        names = {id(tensor): name for name, tensor in changing.items()}
        # Tied keys share one name, and frozen ones have none.
        self._names = {
            key: names.get(id(tensor)) for key, tensor in model.state_dict(keep_vars=True).items()
        }

    def read(self, record: ArrayRecord) -> tuple[Tensor, State]:
        """The flat trainable parameters, and the buffers. Frozen weights are not even decoded."""
        tensors = from_record(
            {name: array for key, array in record.items() if (name := self._names.get(key, key))}
        )
        check_shapes(tensors, self._templates)
        x = self.layout.flatten(tensors.pop(name) for name in self.layout.names)
        return x, {name: self._as_buffer(name, tensor) for name, tensor in tensors.items()}

    def write(self, x: Tensor, buffers: Mapping[str, Tensor], like: ArrayRecord) -> ArrayRecord:
        """A record with the keys, the dtypes and the frozen weights of `like`."""
        tensors = {**dict(zip(self.layout.names, self.layout.views(x), strict=True)), **buffers}
        record = ArrayRecord()
        for key, array in like.items():
            if name := self._names[key]:
                # Rounded here, or a client's own rounding would come back as part of its change.
                rounded = tensors[name].to(self._templates[name].dtype)
                array = to_array(rounded.to(getattr(torch, array.dtype)))
            record[key] = array
        return record

    def _as_buffer(self, name: str, tensor: Tensor) -> Tensor:
        template = self._templates[name]
        # A cast to an integer would hide these.
        if not template.is_floating_point() and not tensor.isfinite().all():
            raise RecordError(f"{name} is NaN or infinite")
        return tensor.to(template.dtype)
