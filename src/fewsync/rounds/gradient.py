"""Implements `Gradient` and `Forward` with a module's ordinary forward and backward passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fewsync.algorithms.interface import Forward, Gradient, Rate
from fewsync.core.buffers import set_buffers
from fewsync.core.errors import InputError
from fewsync.core.seeding import GeneratorStates, preserved_generators
from fewsync.rounds.weights import FlatWeights


@contextmanager
def _weights_at(weights: FlatWeights, at: Tensor) -> Iterator[None]:
    local = weights.y.clone()
    weights.y.copy_(at)
    weights.push()
    try:
        yield
    finally:
        weights.y.copy_(local)
        weights.push()


def _buffers_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.detach().clone() for name, buffer in module.named_buffers()}


@dataclass(frozen=True)
class ModuleForward:
    """A `Forward` that runs a module. Each call of `run` must repeat the batch and random draws."""

    model: nn.Module
    weights: FlatWeights
    batch: tuple[Any, Any]
    run: Callable[[], Any]

    def __call__(self, at: Tensor | None = None) -> Any:
        buffers = _buffers_of(self.model)
        if at is None:
            output = self.run()
        else:
            with _weights_at(self.weights, at), torch.no_grad():
                output = self.run()
        set_buffers(self.model, buffers)
        return output


class ModuleGradient(Gradient):
    """Computes the gradient on one step's batch, as often as the algorithm asks for it.

    Args:
        backward: This function fills the parameters' `grad` and returns the loss. Each call must
            see the same batch and make the same random draws.
        taken: If true, `grad` already holds the gradient at `weights.y`, as in a user's own loop.
        scale: A `GradScaler` has multiplied `grad` by this factor, which is divided out.
        forward: This runs the model for an algorithm that adds a term to the loss.
        loss: If the gradient is `taken`, this is the loss that came with it, if that is known.
        site_mean: If the gradient is a mean over several ranks, this takes that mean of a loss.
    """

    def __init__(
        self,
        module: nn.Module,
        weights: FlatWeights,
        backward: Callable[[], Tensor | None],
        taken: bool = False,
        scale: Tensor | None = None,
        forward: Forward | None = None,
        loss: Tensor | float | None = None,
        site_mean: Callable[[float], float] | None = None,
    ) -> None:
        self._forward = forward
        self._term: Callable[[Forward], Tensor] | None = None
        self._module, self._weights, self._backward = module, weights, backward
        self._buffers_moved, self._scale = taken, scale
        # A step may move `y` before asking for the gradient, which makes `grad` out of date.
        self._taken_at = weights.y._version if taken else None
        self.calls = 0
        self.first_loss: Tensor | None = None
        """The loss from the first call of `backward`."""
        self._latest_loss, self._site_mean = loss, site_mean

    def __call__(self, at: Tensor) -> Tensor:
        self._fill_grad(at)
        return self._weights.gradient(self._scale)[0]

    @property
    def loss(self) -> Tensor:
        if not self.calls:
            return super().loss
        if self._latest_loss is None:
            raise InputError(
                "This algorithm reads gradient.loss. Call optimizer.step(closure), with a closure "
                "that computes the loss, calls backward and returns the loss."
            )
        y, loss = self._weights.y, self._latest_loss
        if self._site_mean is not None:
            loss = self._site_mean(float(loss))
        return torch.as_tensor(loss, dtype=y.dtype, device=y.device).detach().reshape(1).clone()

    def descend(self, y: Tensor, lr: Rate, weight_decay: Rate) -> None:
        weights = self._weights
        scaled = self._scale is not None
        if (
            y is not weights.y
            or scaled
            or isinstance(lr, Tensor)
            or isinstance(weight_decay, Tensor)
        ):
            super().descend(y, lr, weight_decay)
            return
        self._fill_grad(y)
        if weight_decay:
            y.mul_(1 - lr * weight_decay)
        for parameter, view in zip(weights.parameters, weights.views, strict=True):
            if parameter.grad is not None and lr:
                view.add_(parameter.grad.detach().to(view.dtype), alpha=-lr)

    def add_to_loss(self, term: Callable[[Forward], Tensor]) -> None:
        if self._forward is None:
            super().add_to_loss(term)
        self._term = term

    def _fill_grad(self, at: Tensor) -> None:
        y = self._weights.y
        if at.data_ptr() != y.data_ptr():
            with _weights_at(self._weights, at):
                self._differentiate()
        elif self._taken_at is None or self._taken_at != y._version:
            self._differentiate()
        self._taken_at = None
        self.calls += 1

    def _differentiate(self) -> None:
        # Only a step's first gradient may update buffers, such as BatchNorm's statistics.
        kept = _buffers_of(self._module) if self._buffers_moved else {}
        self._weights.push()
        self._weights.clear_gradients()
        with torch.enable_grad():
            loss = self._backward()
        self._weights.pull()
        if self._term is not None and self._forward is not None:
            with torch.enable_grad():
                if (term := self._term(self._forward)).requires_grad:
                    torch.autograd.backward(term)
        set_buffers(self._module, kept)
        self._buffers_moved = True
        self._latest_loss = loss.detach() if isinstance(loss, Tensor) else loss
        if self.first_loss is None and isinstance(loss, Tensor):
            self.first_loss = loss.detach()


class Closure:
    """Wraps the closure that a user passes to `step`, so that a step can take several gradients.

    It runs `function` once on construction, and remembers the random state for `repeat`.
    """

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        self.function, self._device = function, device
        self._generators = GeneratorStates(device)
        with torch.enable_grad():
            self.loss = function()

    def repeat(self) -> Any:
        """Runs the function again, with the same dropout masks."""
        with preserved_generators(self._device):
            self._generators.restore()
            return self.function()
