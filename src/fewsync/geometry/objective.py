"""Evaluates a model's mean loss on a data set, as a function of its trainable weights.

Filter normalisation (Li et al. 2018) measures a move of the weights against their own size.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewsync.adapters.batch import Batch
from fewsync.adapters.copying import copy_model
from fewsync.adapters.examples import Examples, Reader
from fewsync.adapters.objective import Loss, Objective
from fewsync.adapters.replica import Replica, Template
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout, trainable_parameters
from fewsync.core.seeding import derive, preserved_generators, seed_globals
from fewsync.core.settings import Count, Seed, checked
from fewsync.core.state import cloned

BATCH_SIZE = 256


class Stream(IntEnum):
    """Independent random streams of one seed, numbered apart from those of training."""

    SAMPLE = 101
    BATCH = 102
    DIRECTIONS = 103
    LANCZOS = 104
    PROBES = 105


class Part(NamedTuple):
    """One batch of the data."""

    batch: Batch
    share: float
    """The batch's share of all the examples, which is its weight in the mean loss."""
    seed: int


class DataLoss:
    """The loss of a copy of the model in eval mode, with buffers fixed and dropout off."""

    def __init__(self, replica: Replica, examples: Examples, batch_size: int, seed: int) -> None:
        self.replica, self.layout, self.seed = replica, replica.weights.layout, seed
        self._buffers = cloned(replica.buffers())
        self._examples, self._batch_size = examples, batch_size
        self.centre = replica.weights.y.clone()
        """The weights that the model came with."""
        with torch.no_grad():
            self.centre_loss = sum(
                part.share * self.loss(part, self.centre).item() for part in self.parts()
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
        """Returns the mean loss on the batch `part`, at the given flat `weights`."""
        # A forward pass may draw noise, or change its buffers and inputs, even in eval mode.
        # Resetting them for every call makes the loss depend on the weights alone.
        replica = self.replica
        replica.load(weights, self._buffers)
        seed_globals(part.seed, replica.device)
        try:
            with replica.acting():
                return replica.forward(part.batch.map(torch.clone))[1]
        except InputError:
            raise
        except Exception as error:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in part.batch.tensors)
            raise InputError(f"The model and loss fail on a batch ({shapes}): {error}") from error


@contextmanager
def objective_of(
    model: nn.Module, data: Any, loss: Loss, batch_size: int, seed: int
) -> Iterator[DataLoss]:
    """Yields the model's `DataLoss`. The model and the global generators are left unchanged."""
    batch_size, seed = checked("batch_size", batch_size, Count), checked("seed", seed, Seed)
    device = next(iter(weights_of(model).values())).device
    with preserved_generators(device), torch.inference_mode(False):
        examples = Reader(model)(data, "the data", is_scored=True)
        if not examples.size:
            raise InputError("The data is empty.")
        replica = Replica(
            Template(*copy_model(model, loss), Objective(loss), original=model),
            device,
            training=False,
        )
        yield DataLoss(replica, examples, batch_size, seed)


def weights_of(model: nn.Module) -> dict[str, nn.Parameter]:
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    return trainable_parameters(model)


def filter_sizes(flat: Tensor, layout: Layout) -> Tensor:
    """Returns the root mean square of each weight's filter, or 0 for a weight in no filter.

    A filter is a slice along the first axis of a tensor with two or more dimensions.
    """
    sizes = torch.zeros_like(flat)
    for tensor, out in zip(layout.split(flat), layout.split(sizes), strict=True):
        if tensor.dim() > 1:
            out.copy_(tensor.square().mean(tuple(range(1, tensor.dim())), keepdim=True).sqrt())
    return sizes


def filter_normalised(direction: Tensor, weights: Tensor, layout: Layout) -> Tensor:
    """Rescales each filter of `direction` to the norm of the matching filter of `weights`.

    Entries that are in no filter, such as biases, become 0.
    """
    own = filter_sizes(direction, layout)
    return torch.where(own > 0, direction / own * filter_sizes(weights, layout), 0)
