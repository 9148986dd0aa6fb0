"""MOON (Li, He and Song)."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fewsync.algorithms.interface import Forward, Gradient, Worker, sgd_step
from fewsync.algorithms.local_steps import MeanChange
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.settings import NonNegative, Positive
from fewsync.core.state import State, cloned


@dataclass(frozen=True, kw_only=True)
class MOON(MeanChange):
    """Keeps a client's features near the server's with a contrastive loss (Li, He and Song).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    a = cosine(the features under y, those under x)
                     b = cosine(the features under y, those under the client's last y)
                     the loss gains μ·log(1 + exp((b − a) / T))
                     y −= lr·g
        each round   x += η·mean(y − x)

    MOON runs the model four times a step. It works on the `loop` and `tuned` engines, and on
    Flower. `LocalOptimizer` refuses MOON, because an optimizer never sees the batch.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        mu: μ is the weight of the contrastive loss.
        temperature: The lower the temperature T is, the more a gap between a and b counts.
        layer: The features are the output of this layer, named as in `named_modules()`. By default
            they are the input of the last layer that has weights.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.MOON(lr=0.1, layer="0")
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Linear(8, 3))
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Li, He and Song.
    """

    mu: NonNegative = 1.0
    temperature: Positive = 0.5
    layer: str | None = None

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"mu": (0.1, 10)}

    def init_memory(self, x: Tensor) -> State:
        return {"previous": x.clone()}

    def begin(self, worker: Worker) -> None:
        worker.state = cloned(worker.memory)

    def step(self, worker: Worker, gradient: Gradient) -> None:
        sgd_step(self, worker, gradient)
        worker.memory["previous"].copy_(worker.y)

    def added_loss(self, worker: Worker, forward: Forward) -> Tensor:
        servers = self._features(forward, worker.x)
        previous = self._features(forward, worker.state["previous"])
        own = self._features(forward, None)
        gap = F.cosine_similarity(own, previous) - F.cosine_similarity(own, servers)
        return -self.mu * F.logsigmoid(-gap / self.temperature).mean()

    def _features(self, forward: Forward, at: Tensor | None) -> Tensor:
        layers, seen = dict(forward.model.named_modules()), []
        if self.layer is not None and self.layer not in layers:
            raise unknown_name("layer", str(self.layer), filter(None, layers))
        weighted = [name for name, layer in layers.items() if list(layer.parameters(False))]
        name = weighted[-1] if self.layer is None else self.layer

        def note(_: Any, inputs: Any, output: Any) -> None:
            value = inputs if self.layer is None else output
            value = value[0] if isinstance(value, tuple) and value else value
            if isinstance(value, Tensor) and value.is_floating_point():
                seen.append(value.reshape(len(value), -1).clone())  # A ReLU may work in place.

        with layers[name].register_forward_hook(note):
            forward(at)
        if not seen:
            raise InputError(f"MOON finds no features at {name!r}. Give it another layer.")
        return seen[-1]
