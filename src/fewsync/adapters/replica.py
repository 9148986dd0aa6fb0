"""Makes the working copies of a user's model, so that no two threads or purposes share one."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fewsync.adapters.batch import Batch
from fewsync.adapters.copying import Redirection, copy_model
from fewsync.adapters.objective import Loss, Objective, start_training
from fewsync.adapters.python_state import PythonState
from fewsync.adapters.randomness import Randomness
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.layout import layout_of, trainable_parameters
from fewsync.core.state import State
from fewsync.rounds.weights import FlatWeights


@dataclass(frozen=True)
class Template:
    """The model and the loss that replicas are made from, and what `probe` found out about them."""

    model: nn.Module
    loss: Loss
    objective: Objective
    autocast: bool = False
    original: nn.Module | None = None
    """The caller's own model, which a loss or a module's hook may still refer to."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    """The lowest precision that replicas train in."""

    randomness: Randomness = Randomness.NONE
    is_stateful: bool = False
    """Whether a forward pass changes Python values, so that each client needs a new replica."""
    written: frozenset[str] = frozenset()
    """The frozen parameters that a forward pass writes to. They are exchanged like buffers."""
    activation_bytes: int = 0
    """The bytes that autograd saves for the backward pass, for each example."""
    score_bytes: int = 0
    """The bytes of attention scores for each example, which torch's fused kernel never stores."""
    frozen: dict[tuple[int, torch.device], Tensor] = field(default_factory=dict)
    """The frozen weights that replicas share, by `id` and device, so that a GPU holds one copy."""


class Replica:
    """A copy of the model with its own trainable weights and buffers. Frozen weights are shared."""

    def __init__(self, template: Template, device: torch.device, training: bool = True) -> None:
        self.template, self.device = template, device
        with Redirection.lock:  # This waits until no other thread is redirecting the model.
            self._build(template, training)

    def _build(self, template: Template, training: bool) -> None:
        model, trained = template.model, trainable_parameters(template.model)
        self._dtype = torch.promote_types(layout_of(trained).dtype, template.dtype)
        # A half-precision model trains as float32, in which small steps are not lost.
        self._widens = any(parameter.dtype != self._dtype for parameter in trained.values())
        own = trained.keys() | template.written
        frozen = {id(p) for name, p in model.named_parameters() if name not in own}

        def place(tensor: Tensor) -> Tensor:
            if id(tensor) not in frozen:
                return self._placed(tensor, copy=True)
            if (key := (id(tensor), self.device)) not in template.frozen:
                template.frozen[key] = self._placed(tensor)
            return template.frozen[key]

        self.module, self.loss = copy_model(model, template.loss, place)
        if training:
            start_training(self.module)
        else:
            self.module.eval()
        self.weights = FlatWeights(trainable_parameters(self.module), module=self.module)
        if isinstance(self.loss, nn.Module):
            for parameter in set(self.loss.parameters()) - set(self.weights.parameters):
                parameter.requires_grad_(False)
        self._has_buffers = any(len(part._buffers) for part in self.module.modules())
        shared = shared_buffers(self.module)
        self.local_buffers = {
            name: buffer.clone()
            for name, buffer in self.module.named_buffers()
            if name not in shared
        }
        """The initial values of the buffers that are not exchanged with the server."""

        self.python_state = PythonState(self.module, self.loss)
        # If a loss takes the model as an argument, its references to the caller's model are meant
        # for that model, and are not redirected.
        loss = None if template.objective.takes_model else self.loss
        reach = PythonState(self.module, loss, None if training else template.metrics)
        holders = template.original, model
        redirections = (Redirection(held, self.module) for held in holders if held is not None)
        self.redirections = [each for each in redirections if each.is_needed_by(reach)]

    def _placed(self, tensor: Tensor, copy: bool = False) -> Tensor:
        widen = self._widens and tensor.is_floating_point()
        return tensor.detach().to(self.device, self._dtype if widen else tensor.dtype, copy=copy)

    def has_changed(self) -> bool:
        """Returns whether any Python value that the replica reaches has changed since copying."""
        return PythonState(self.module, self.loss) != self.python_state

    def load(self, x: Tensor, buffers: Mapping[str, Tensor]) -> None:
        """Sets the trainable weights to the flat vector `x`, and loads `buffers`."""
        self.weights.pull()
        self.weights.y.copy_(x)
        self.weights.push()
        self.load_buffers(buffers)

    def load_buffers(self, shared: Mapping[str, Tensor]) -> None:
        """Copies in the server's buffers, and resets the other buffers to their initial values."""
        set_buffers(self.module, self.local_buffers | dict(shared))

    def buffers(self) -> State:
        """Returns the buffers that are exchanged with the server.

        They are looked up on every call, since a forward pass may create or replace one.
        """
        buffers: State = {}
        if self.template.written:
            parameters = dict(self.module.named_parameters())
            buffers = {name: parameters[name] for name in sorted(self.template.written)}
        if self._has_buffers or self.template.is_stateful:
            buffers |= shared_buffers(self.module)
        return buffers

    def take_reassigned(self) -> None:
        """Copies any parameter that a forward pass has replaced into the flat weights."""
        now = dict(self.module.named_parameters(remove_duplicate=False))
        weights = self.weights
        for name, old, view in zip(
            weights.layout.names, weights.parameters, weights.views, strict=True
        ):
            if now.get(name, old) is not old:
                view.copy_(now[name].detach())

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Redirects references to the original model to this replica.

        Any of the user's code that may reach the model must run in this context.
        """
        with ExitStack() as stack:
            for redirection in self.redirections:
                stack.enter_context(redirection.in_force())
            yield

    def widened(self, batch: Batch) -> Batch:
        """Returns `batch` with its floats in the replica's dtype, if the model was widened."""
        return batch.map(self._placed) if self._widens else batch

    def precision(self) -> AbstractContextManager[Any]:
        is_on = self.template.autocast
        return torch.autocast(self.device.type, torch.bfloat16) if is_on else nullcontext()

    def forward(self, batch: Batch) -> tuple[Any, Tensor]:
        """Returns the model's output on `batch`, and the loss."""
        with self.precision():
            return self.template.objective(self.module, self.loss, self.widened(batch))

    def backward(self, batch: Batch, draws: AbstractContextManager[Any]) -> Tensor:
        """Accumulates the gradient in the parameters' `grad`, and returns the loss.

        `draws` is the context for the forward pass, as `Randomness.of` returns it.
        """
        with self.acting():
            with draws:
                loss = self.forward(batch)[1]
            if loss.requires_grad:  # A branch may bypass every trainable parameter.
                torch.autograd.backward(loss)
        return loss
