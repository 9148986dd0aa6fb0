"""Weight gradients of linear layers, kept as the two factors that they are a product of.

With small batches, a step's time goes into passes over the weights: autograd writes each weight's
gradient, which is then copied, and then read again for the update. Here one matrix product writes
it straight where it is wanted, and for plain SGD that place is the weight itself.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fewsync.simulation.engines.engine import Engine
from fewsync.simulation.engines.randomness import Randomness
from fewsync.simulation.replica import Replica


class LinearCall(NamedTuple):
    position: int
    """The weight's place in the layout."""
    inputs: Tensor
    outputs: Tensor


def plain_linears(module: nn.Module) -> list[nn.Linear]:
    """The trainable layers that are known to compute `F.linear` and nothing else."""
    return [
        part
        for part in module.modules()
        if type(part) is nn.Linear
        and "forward" not in vars(part)
        and isinstance(part.weight, nn.Parameter)
        and part.weight.requires_grad
    ]


def is_large(layer: nn.Linear) -> bool:
    """Passes over a small weight cost less than factoring its gradient does."""
    return layer.weight.numel() >= 1 << 13


class FactoredEngine(Engine):
    """Differentiates with respect to the outputs of large linear layers, in place of their weights.

    Such a layer reads an alias of its weight, whose gradient is never asked for. Any other use of
    the weight, as by a tied embedding, still reaches it through autograd, and the parts add up.
    """

    def __init__(self, replica: Replica, randomness: Randomness) -> None:
        super().__init__(replica, randomness)
        self._calls: list[LinearCall] = []
        self._aliases: dict[int, Tensor] = {}
        self._views: dict[str, tuple[Tensor, torch.Size, list[Tensor]]] = {}
        positions = {id(parameter): i for i, parameter in enumerate(replica.parameters)}
        layers = plain_linears(replica.module)
        self._factored = {positions[id(layer.weight)] for layer in layers if is_large(layer)}
        for layer in layers:
            layer.forward = partial(self._linear, layer, positions[id(layer.weight)])  # type: ignore[method-assign]

    @abstractmethod
    def _forward(self, at: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The losses, and the parameters that autograd follows."""

    @abstractmethod
    def _linear(self, layer: nn.Linear, position: int, input: Tensor) -> Tensor:
        """Stands in for `layer.forward`."""

    def _noted(self, position: int, inputs: Tensor, outputs: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return outputs
        self._calls.append(LinearCall(position, inputs, outputs))
        return outputs.clone()  # What follows may work in place.

    def _update(
        self, target: Tensor, call: LinearCall, delta: Tensor, keep: float, scale: float
    ) -> None:
        add_product(target, delta, call.inputs, keep, scale)

    def _write_gradient(self, at: Tensor, out: Tensor) -> Tensor:
        return self._accumulate(at, self._views_of("gradient", out), keep=0.0, scale=1.0)

    def _descend(self, y: Tensor, lr: float, weight_decay: float) -> None:
        views = self._views_of("weights", y)
        self._count(self._accumulate(y, views, keep=1 - lr * weight_decay, scale=-lr))

    def _views_of(self, role: str, flat: Tensor) -> list[Tensor]:
        """`layout.views(flat)`, remembered, since most steps ask for the same ones again."""
        known = self._views.get(role)
        if known is None or known[0] is not flat or known[1] != flat.shape:
            known = self._views[role] = flat, flat.shape, self.replica.layout.views(flat)
        return known[2]

    def _accumulate(self, at: Tensor, targets: list[Tensor], keep: float, scale: float) -> Tensor:
        """target = keep · target + scale · gradient, for every parameter. Returns the losses."""
        calls: list[LinearCall] = []
        self._calls = calls
        losses, parameters = self._forward(at)
        self._calls = []  # Activation checkpointing calls the layers again in the backward pass.
        wanted = [*parameters, *(call.outputs for call in calls)]
        gradients: Sequence[Tensor | None] = [None] * len(wanted)
        if losses.requires_grad:
            ones = torch.ones_like(losses)
            gradients = torch.autograd.grad(losses, wanted, ones, allow_unused=True)

        keeps = [keep] * len(targets)
        with torch.no_grad():
            for call, delta in zip(calls, gradients[len(parameters) :], strict=True):
                if delta is not None:
                    position = call.position
                    self._update(targets[position], call, delta, keeps[position], scale)
                    keeps[position] = 1
            for target, gradient, factor in zip(targets, gradients, keeps, strict=False):
                if factor == 0 and gradient is not None:
                    torch.mul(gradient, scale, out=target)
                    continue
                if factor != 1:
                    target.mul_(factor) if factor else target.zero_()
                if gradient is not None:
                    target.add_(gradient, alpha=scale)
        return losses


def add_product(
    target: Tensor, delta: Tensor, inputs: Tensor, keep: float = 1, scale: float = 1
) -> None:
    """target = keep · target + scale · deltaᵀ · inputs, for one worker or for a stack."""
    if delta.dim() != target.dim():
        delta, inputs = (t.reshape(-1, t.shape[-1]) for t in (delta, inputs))
    if delta.dtype != target.dtype or inputs.dtype != target.dtype:  # under autocast
        delta, inputs = delta.to(target.dtype), inputs.to(target.dtype)
    add = target.baddbmm_ if target.dim() == 3 else target.addmm_
    add(delta.mT, inputs, beta=keep, alpha=scale)
