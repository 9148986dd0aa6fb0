"""Working copies of the user's model, whose parameters are views of a flat vector."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fewsync.core.buffers import shared_buffers
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.core.state import State
from fewsync.simulation.options import Loss


class Replica:
    """A copy of a model for one thread. It owns no weights, and only reads the frozen ones."""

    def __init__(self, model: nn.Module, loss: Loss, device: torch.device, autocast: bool) -> None:
        self.layout = parameter_layout(model)
        self.device = device
        self.loss = copy.deepcopy(loss).to(device) if isinstance(loss, nn.Module) else loss
        self._autocast = autocast
        trainable = trainable_parameters(model).values()
        # A half-precision model trains as float32, in which small steps are not lost.
        self._widened = any(parameter.dtype != self.layout.dtype for parameter in trainable)

        stand_ins: dict[int, Any] = {id(b): self._placed(b).clone() for b in model.buffers()}
        for parameter in model.parameters():
            stand_ins[id(parameter)] = nn.Parameter(
                self._placed(parameter), parameter.requires_grad
            )
        self.module = copy.deepcopy(model, stand_ins)
        # A layer that the user put in eval mode within a training model stays so.
        if not model.training:
            self.module.train()
        self.parameters = list(trainable_parameters(self.module).values())
        self.forward: Callable[..., Any] = self.module
        self._signature = inspect.signature(self.module.forward)
        self._unpacks: bool | None = None
        self._bound: Tensor | None = None

        self.shared_names = list(shared_buffers(self.module))
        self.initial_buffers = {name: b.clone() for name, b in self.module.named_buffers()}
        self._buffer_slots = {name: self.slots(b) for name, b in self.module.named_buffers()}

    def _placed(self, tensor: Tensor) -> Tensor:
        widen = self._widened and tensor.is_floating_point()
        return tensor.detach().to(self.device, self.layout.dtype if widen else tensor.dtype)

    def slots(self, tensor: Tensor) -> list[tuple[dict[str, Any], str]]:
        """Every place where the module holds `tensor`: several, if it is tied."""
        tables: Iterable[dict[str, Any]] = (
            table for part in self.module.modules() for table in (part._parameters, part._buffers)
        )
        return [(table, name) for table in tables for name, held in table.items() if held is tensor]

    def bind(self, flat: Tensor) -> None:
        """Make the trainable parameters views of `flat`."""
        if flat is not self._bound:
            for parameter, view in zip(self.parameters, self.layout.views(flat), strict=True):
                parameter.data = view
            self._bound = flat

    def buffers(self) -> State:
        """Read afresh each time, because a `forward` may replace a buffer."""
        return {name: slots[0][0][slots[0][1]] for name, slots in self._buffer_slots.items()}

    def set_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            for table, key in self._buffer_slots[name]:
                table[key] = buffer

    def load_buffers(self, shared: Mapping[str, Tensor]) -> None:
        """Take copies of the server's buffers, and reset those that do not travel."""
        self.set_buffers({n: b.clone() for n, b in (self.initial_buffers | dict(shared)).items()})

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._autocast else nullcontext()

    def widen(self, values: Any) -> Any:
        """Inputs or targets in the dtype that a widened model computes in."""
        return pytree.tree_map(self._placed, values) if self._widened else values

    def __call__(self, inputs: Any) -> Any:
        """The model's output. A tuple or dict is unpacked, if `forward` takes it that way."""
        inputs = self.widen(inputs)
        if isinstance(inputs, Tensor):
            return self.forward(inputs)
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
        if self._unpacks is None:
            try:
                self._signature.bind(*args, **kwargs)
                self._unpacks = True
            except TypeError:
                self._unpacks = False
        return self.forward(*args, **kwargs) if self._unpacks else self.forward(inputs)
