"""Wraps the closure that a user passes to `step`, so that a step can take several gradients."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from fewsync.core.errors import InputError
from fewsync.core.seeding import GeneratorStates, preserved_generators


class Closure:
    """Runs `function` once on construction, and remembers the random state for `repeat`."""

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


def refuse_second_gradient() -> NoReturn:
    raise InputError(
        "This algorithm takes a second gradient on each batch, or one at other weights. Call "
        "optimizer.step(closure), with a closure that computes the loss and calls backward."
    )
