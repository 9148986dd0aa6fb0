"""A model's mean loss on a data set, as a function of its trainable weights."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError
from fewsync.core.layout import trainable_parameters
from fewsync.core.seeding import derive, preserved_generators, seed_globals
from fewsync.core.settings import Count, Seed, checked
from fewsync.geometry.streams import Stream
from fewsync.simulation.examples import CPU, Batch, Examples, as_examples
from fewsync.simulation.options import Loss
from fewsync.simulation.replica import Replica

BATCH_SIZE = 256


class Part(NamedTuple):
    """One batch of the data."""

    batch: Batch
    share: float
    """Of all the examples, and so of the mean loss."""
    seed: int


class Objective:
    """The loss in eval mode, so with buffers fixed and dropout off. It works on its own copy."""

    def __init__(self, replica: Replica, examples: Examples, batch_size: int, seed: int) -> None:
        replica.module.eval()
        self.replica, self.layout, self.seed = replica, replica.layout, seed
        self._examples, self._batch_size = examples, batch_size
        self.centre = self.layout.flatten(replica.parameters)
        """The weights that the model came with."""
        with torch.no_grad():
            self.centre_loss = sum(
                part.share * self.loss(part, self.centre.clone()).item() for part in self.parts()
            )
        if not math.isfinite(self.centre_loss):
            raise InputError(
                f"The loss is {self.centre_loss} at the model's own weights, so there is nothing "
                "to measure. Look for NaN in the weights and in the data."
            )

    def parts(self) -> Iterator[Part]:
        size = self._examples.size
        for start in range(0, size, self._batch_size):
            indices = torch.arange(start, min(start + self._batch_size, size))
            seed = derive(self.seed, Stream.BATCH, start)
            batch = self._examples.take(indices, seed).to(self.replica.device)
            yield Part(batch, len(indices) / size, seed)

    def loss(self, part: Part, weights: Tensor) -> Tensor:
        """The mean loss on `part`. The model may write to `weights`."""
        # A forward may draw noise, or change its buffers and inputs, even in eval mode. Every
        # call starts alike, so that the loss depends on the weights alone.
        replica, leaves = self.replica, part.batch.leaves
        replica.bind(weights)
        replica.load_buffers({})
        seed_globals(part.seed, replica.device)
        inputs, targets = part.batch.holding([leaf.clone() for leaf in leaves]).pair()
        try:
            loss = replica.loss(replica(inputs), replica.widen(targets))
        except Exception as error:
            shapes = ", ".join(str(list(leaf.shape)) for leaf in leaves)
            raise InputError(f"The model and loss fail on a batch ({shapes}): {error}") from error
        if not isinstance(loss, Tensor) or loss.dim():
            raise InputError("loss(output, target) must return the batch's mean, as one tensor.")
        return loss


@contextmanager
def objective_of(
    model: nn.Module, data: Any, loss: Loss, batch_size: int, seed: int
) -> Iterator[Objective]:
    """Leaves the caller's model and the global generators as they were."""
    batch_size, seed = checked("batch_size", batch_size, Count), checked("seed", seed, Seed)
    device = next(iter(weights_of(model).values())).device
    with preserved_generators(device), torch.inference_mode(False):
        examples = as_examples(data, "the data", CPU)
        if not examples.size:
            raise InputError("The data is empty.")
        replica = Replica(copy.deepcopy(model), loss, device, autocast=False)
        yield Objective(replica, examples, batch_size, seed)


def weights_of(model: nn.Module) -> dict[str, nn.Parameter]:
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    return trainable_parameters(model)
