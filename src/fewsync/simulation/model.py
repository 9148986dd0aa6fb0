"""The user's model in the course of a run. Callbacks and schedules may change its Python values."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from fewsync.core.buffers import set_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.engines.batch import Batch
from fewsync.engines.copying import copy_model
from fewsync.engines.objective import Objective
from fewsync.engines.probe import probe
from fewsync.engines.python_state import PythonState
from fewsync.engines.replica import Template
from fewsync.simulation.options import Options
from fewsync.simulation.state import Weights

logger = logging.getLogger("fewsync")


class RunModel:
    """`template.model` is the copy that callbacks see, and that the user gets back."""

    def __init__(self, original: nn.Module, options: Options) -> None:
        self._original, self._loss, self._layout = (
            original,
            options.loss,
            parameter_layout(original),
        )
        model, loss = copy_model(original, options.loss)
        objective = Objective(options.loss)
        self.template = Template(
            model, loss, objective, options.autocast, original, options.metrics
        )
        self._own, self._reached = self._own_state(), self._reached_state()
        self._gradients = [(p, p.grad, _version(p.grad)) for p in original.parameters()]
        self._has_warned = False

    def _own_state(self) -> PythonState:
        return PythonState(self._original, self._loss, with_code=False)

    def _reached_state(self) -> PythonState:
        return PythonState(self._original, self._loss, self.template.model)

    def has_changed(self) -> bool:
        """Whether replicas and graphs are out of date. If so, `probe` again."""
        if self.template.is_stateful:  # Its replicas are new for each client as it is.
            return self._own_state() != self._own
        return self._reached_state() != self._reached

    def probe(self, batch: Batch, device: torch.device) -> None:
        if self._own_state() != self._own:
            model, loss = copy_model(self._original, self._loss)
            self.template = replace(self.template, model=model, loss=loss)
        self.template = probe(self.template, batch, device)
        self.check_untouched()
        self._own, self._reached = self._own_state(), self._reached_state()

    def check_untouched(self) -> None:
        """For a way to the caller's model that no `Redirection` covers."""
        if any(p.grad is not grad or _version(grad) != was for p, grad, was in self._gradients):
            for parameter, grad, _ in self._gradients:
                parameter.grad = grad
            raise InputError(
                "The loss or a hook differentiates the parameters of the original model, while a "
                "copy is what trains. Write loss(output, target, model), which is given that copy."
            )

    def at(self, weights: Weights) -> nn.Module:
        model = self.template.model
        parameters = dict(model.named_parameters())
        self._layout.write(weights.x, [parameters[name] for name in self._layout.names])
        set_buffers(model, weights.buffers)
        return model

    @contextmanager
    def shown(self, weights: Weights) -> Iterator[nn.Module]:
        """For callbacks: in eval mode, so that scoring it is right, and changes nothing."""
        model = self.at(weights)
        modes = [(part, part.training) for part in model.modules()]
        tensors = [*trainable_parameters(model).values(), *model.buffers()]
        model.eval()
        versions = list(map(_version, tensors))
        try:
            yield model
        finally:
            is_changed = versions != list(map(_version, tensors))
            model.train(modes[0][1])  # A module may do more in `train` than set its flag.
            for part, mode in modes:
                if part.training != mode:
                    part.training = mode
        if is_changed and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "fewsync: a callback has changed the model's weights or buffers, which has no "
                "effect on training. A change to a Python attribute does."
            )


def _version(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor._version
