"""Converts between a state dict in Flower's records and an algorithm's flat vector and buffers."""

from collections.abc import Container, Mapping

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from fewsync.core.buffers import is_placeholder, shared_buffers
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.core.state import State
from fewsync.flower.records import RecordError, check_names, check_shapes, from_record, to_array


class StateDictMap:
    """Knows which keys of a model's state dict are trainable, buffers, tied or frozen."""

    def __init__(self, model: nn.Module) -> None:
        self.layout = parameter_layout(model)
        self.new_buffers: list[str] = []
        """The buffers that the model lacks, since a forward pass makes them."""
        changing = {**trainable_parameters(model), **shared_buffers(model)}
        self._templates = {name: tensor.detach().to("meta") for name, tensor in changing.items()}
        names = {id(tensor): name for name, tensor in changing.items()}
        # Tied keys share one name, and frozen ones have none.
        self._names = {
            key: names.get(id(tensor)) for key, tensor in model.state_dict(keep_vars=True).items()
        }
        self._frozen = {
            name: parameter.dtype
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }

    def check_frozen(self, record: ArrayRecord, sent: ArrayRecord) -> None:
        """Refuses a state dict in which a frozen weight has changed by more than rounding."""
        for key, dtype in self._frozen.items():
            if key in record and key in sent and record[key].data != sent[key].data:
                new, old = (from_record({key: each[key]})[key] for each in (record, sent))
                if not new.to(dtype).equal(old.to(new.dtype).to(dtype)):
                    raise RecordError(
                        f"it trained {key}, which is frozen in the server's model. Freeze the same "
                        "parameters on both sides"
                    )

    def without(self, record: ArrayRecord, keys: Container[str]) -> ArrayRecord:
        """Returns `record` without these `keys`, except that frozen weights are kept."""
        return ArrayRecord({k: v for k, v in record.items() if k not in keys or k in self._frozen})

    def add_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            if name not in self._names:
                self.new_buffers.append(name)
                self._names[name], self._templates[name] = name, buffer.to("meta")
            elif name in self._templates and is_placeholder(self._templates[name], buffer):
                self._templates[name] = buffer.to("meta")

    def read(self, record: ArrayRecord) -> tuple[Tensor, State]:
        """Returns the flat trainable parameters and the buffers. Frozen weights are not decoded."""
        tensors = from_record(
            {name: array for key, array in record.items() if (name := self._names.get(key, key))}
        )
        check_names(tensors, self._templates.keys() - (set(self.new_buffers) - set(tensors)))
        parameters = {name: tensors.pop(name) for name in self.layout.names}
        check_shapes(parameters, self._templates)  # A forward pass may resize a buffer.
        x = self.layout.flatten(parameters.values())
        return x, {name: self._as_buffer(name, tensor) for name, tensor in tensors.items()}

    def write(self, x: Tensor, buffers: Mapping[str, Tensor], like: ArrayRecord) -> ArrayRecord:
        """Returns a record of `x` and `buffers`, including any new buffers.

        Its keys, dtypes and frozen weights are those of `like`.
        """
        tensors = {**dict(zip(self.layout.names, self.layout.views(x), strict=True)), **buffers}
        record = ArrayRecord()
        for key, array in like.items():
            if name := self._names[key]:
                # Round here, or a client's own rounding would come back as part of its delta.
                rounded = tensors[name].to(self._templates[name].dtype)
                was_empty = 0 in array.shape
                array = to_array(rounded if was_empty else rounded.to(getattr(torch, array.dtype)))
            record[key] = array
        for name in self.new_buffers:
            if name in buffers and name not in record:
                record[name] = to_array(buffers[name])
        return record

    def _as_buffer(self, name: str, tensor: Tensor) -> Tensor:
        template = self._templates[name]
        # A cast to an integer would hide NaN and infinity.
        if not template.is_floating_point() and not tensor.isfinite().all():
            raise RecordError(f"{name} is NaN or infinite")
        return tensor.to(template.dtype)
