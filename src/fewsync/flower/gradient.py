"""The gradient function that an algorithm's step is given on a Flower client."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fewsync.algorithms.interface import Gradient
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.core.seeding import preserved_generators, seed_globals
from fewsync.core.state import cloned

Loss: TypeAlias = Callable[[Any, Any], Tensor]


class ModelGradient(Gradient):
    """Computes in the user's own model, on its device and in its dtypes."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        self._model, self._loss = model, loss
        self._layout = parameter_layout(model)
        self._parameters = list(trainable_parameters(model).values())
        self._scratch = self._layout.flatten(self._parameters)
        self._loss_sum, self._examples = torch.zeros_like(self._scratch[0]), 0

    def advance(self, inputs: Any, targets: Any) -> None:
        """Move on to the next step's batch."""
        device = self._scratch.device
        self._batch = pytree.tree_map_only(Tensor, lambda t: t.to(device), (inputs, targets))
        self._seed = int(torch.randint(2**62, ()))
        self._is_first = True

    def __call__(self, at: Tensor) -> Tensor:
        self._layout.write(at, self._parameters)
        if self._is_first:
            size = len(pytree.tree_leaves(self._batch)[0])
            self._loss_sum.add_(self._backward(), alpha=size)
            self._examples += size
            self._is_first = False
        else:  # Only a step's first gradient may move the buffers.
            kept = cloned(dict(self._model.named_buffers()))
            self._backward()
            for name, buffer in self._model.named_buffers():
                buffer.copy_(kept[name])
        views = self._layout.views(self._scratch)
        for view, parameter in zip(views, self._parameters, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.to_dense())
        return self._scratch

    def mean_loss(self) -> float:
        """Over the examples of every step so far."""
        return float(self._loss_sum / self._examples)

    def _backward(self) -> Tensor:
        inputs, targets = self._batch
        self._model.zero_grad()
        # One seed a step, so that each of its gradients sees the same dropout masks.
        with preserved_generators(self._scratch.device):
            seed_globals(self._seed, self._scratch.device)
            loss = self._loss(self._forward(inputs), targets)
            if loss.requires_grad:  # A branch may bypass every trainable parameter.
                loss.backward()
        return loss.detach()

    def _forward(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            return self._model(**inputs)
        return self._model(*inputs) if isinstance(inputs, tuple | list) else self._model(inputs)
