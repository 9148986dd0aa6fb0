"""The server's model in its two forms: Flower's arrays, and the flat vector that is stepped."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.buffers import is_placeholder, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.core.state import State, prefixed, under
from fewsync.flower.records import (
    RecordError,
    check_names,
    check_shapes,
    from_record,
    to_array,
    to_record,
)
from fewsync.rounds.personal import personalise
from fewsync.rounds.server import Broadcast, Server


class GlobalModel:
    """Keeps the server's flat vector and Flower's arrays of the same model in step."""

    def __init__(
        self, algorithm: Algorithm, model: nn.Module, patterns: Sequence[str] = ()
    ) -> None:
        algorithm, layout, self.personal, _ = personalise(algorithm, model, patterns)
        self.patterns = list(patterns)
        self.map = StateDictMap(model)
        self.arrays = to_record(model.state_dict())
        """The model as the clients get it."""
        self._sent, buffers = self.map.read(self.arrays)
        self.server = Server.start(algorithm, layout, self._sent, buffers)
        """The server's `x` is a master copy, which keeps steps too small for half precision."""
        self._just_loaded = False

    def broadcast(self, round: Round) -> Broadcast:
        """Returns the broadcast as the clients get it, rounded to the model's dtypes."""
        return self.server.broadcast(round)._replace(x=self._sent)

    def commit(self, server: Server) -> None:
        self.map.add_buffers(server.buffers)
        self._set_server(server, like=self.arrays)

    def set_arrays(self, arrays: ArrayRecord) -> None:
        """Continues from `arrays`, since in Flower the caller holds the model between rounds.

        A weight that the caller has not changed keeps its full precision.
        """
        try:
            x, buffers = self.map.read(arrays)
        except RecordError as error:
            raise InputError(f"The arrays are not the model's state dict: {error}.") from error
        if self._just_loaded and not x.equal(self._sent):
            raise InputError("To resume, start from the arrays that load() returned.")
        server = self.server
        x = server.x.where(x == self._sent, x)
        if not server.steps:  # Before the first step, the server's state may depend on the model.
            server = Server.start(server.algorithm, server.layout, x, buffers)
        self._set_server(replace(server, x=x, buffers=buffers), like=arrays)

    def is_still(self, arrays: ArrayRecord) -> bool:
        """Returns whether the weights and buffers equal those of `arrays`, bit for bit."""
        before, now = from_record(arrays), from_record(self.arrays)
        same = before.keys() == now.keys() and all(before[key].equal(now[key]) for key in now)
        return same and self.server.x.equal(self._sent)

    def checkpoint(self) -> tuple[State, dict[str, Any]]:
        server = self.server
        tensors = prefixed("arrays", from_record(self.arrays)) | prefixed("state", server.state)
        # The file sorts its tensors, and a client may rely on the order of the keys.
        fields = {"steps": server.steps, "keys": list(self.arrays)}
        return tensors | {"x": server.x}, fields | {"new_buffers": self.map.new_buffers}

    def resume(self, tensors: State, fields: Mapping[str, Any]) -> None:
        saved, state = under("arrays", tensors), under("state", tensors)
        names = [*fields["new_buffers"], *self.server.buffers.keys() & saved.keys()]
        self.map.add_buffers({name: saved[name] for name in names})
        arrays = to_record({key: saved[key] for key in fields["keys"]})
        buffers = self.map.read(arrays)[1]
        server = replace(
            self.server, x=tensors["x"], buffers=buffers, state=state, steps=fields["steps"]
        )
        self._set_server(server, like=arrays)
        self._just_loaded = True

    def _set_server(self, server: Server, like: ArrayRecord) -> None:
        self.arrays = self.map.write(server.x, server.buffers, like)
        self._sent, buffers = self.map.read(self.arrays)
        self.server, self._just_loaded = replace(server, buffers=buffers), False


class StateDictMap:
    """Converts between a state dict in Flower's records, and a flat vector with buffers.

    It knows which keys of the model's state dict are trainable, buffers, tied or frozen.
    """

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
        tensors = {**self.layout.views(x), **buffers}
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
