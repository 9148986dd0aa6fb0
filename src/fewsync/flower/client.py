"""A client's side of a round, for any algorithm."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from torch import nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.buffers import buffer_changes, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout, parameter_layout, trainable_parameters
from fewsync.core.settings import Count, Range, checked
from fewsync.core.state import cloned
from fewsync.flower.gradient import Loss, ModelGradient
from fewsync.flower.memory import recall, remember
from fewsync.flower.protocol import BROADCAST, TASK, UPDATE, Task, as_update, describe, fingerprint
from fewsync.flower.records import from_record, to_record


def train(
    message: Message,
    context: Context,
    algorithm: Algorithm,
    model: nn.Module,
    batches: Iterable[Any],
    *,
    examples: int,
    local_epochs: int | None = None,
    local_steps: int | None = None,
    loss: Loss = F.cross_entropy,
) -> Message:
    """Run this node's part of a round, and return the reply for a ClientApp's train function.

    Args:
        message: From a `fewsync.flower.Strategy`.
        context: Its `state` keeps what the algorithm remembers between this node's rounds.
        algorithm: The same as the server's, settings included.
        model: It takes the server's weights, and ends as this node's local model.
        batches: One pass of ``(inputs, targets)`` pairs, such as a `DataLoader`, with one step on
            each. Inputs that are a tuple or a dict are unpacked into the model's arguments.
        examples: How many this node has.
        local_epochs: Passes over `batches`. By default, 1.
        local_steps: Steps in all, in place of `local_epochs`.
        loss: ``loss(output, target)``, the mean over a batch.

    Raises:
        InputError: If the server runs another algorithm, or trains other parameters.
    """
    examples = checked("examples", examples, Annotated[int, Range(0)])
    steps = _steps(batches, local_epochs, local_steps)
    layout = parameter_layout(model)
    task = _task_in(message, algorithm, layout)
    metrics = MetricRecord({task.examples_key: examples})
    if task.count_only or not examples:
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    records = message.content.array_records
    _load(model, records[task.arrays_key])
    parameters = list(trainable_parameters(model).values())
    x, buffers = layout.flatten(parameters), cloned(shared_buffers(model))
    received = {name: v.to(x) for name, v in from_record(records.get(BROADCAST) or {}).items()}
    round = Round(task.number, task.lr, algorithm.weight_decay)
    memory = recall(context, task, algorithm, x)

    worker = algorithm.start(torch.empty_like(x), x, received, memory, round)
    gradient = ModelGradient(model, loss)
    for inputs, targets in islice(steps, algorithm.step_limit(round)):
        gradient.advance(inputs, targets)
        algorithm.step(worker, gradient)
    layout.write(worker.y, parameters)
    update = as_update(algorithm.finish(worker), buffer_changes(shared_buffers(model), buffers))

    remember(context, task, worker.memory)
    metrics["train_loss"] = gradient.mean_loss()
    return Message(RecordDict({UPDATE: to_record(update), "metrics": metrics}), reply_to=message)


def _task_in(message: Message, algorithm: Algorithm, layout: Layout) -> Task:
    if TASK not in message.content:
        raise InputError("fewsync.flower.train answers only a fewsync.flower.Strategy's training.")
    fields: dict[str, Any] = dict(message.content.config_records[TASK])
    task = Task(**fields)
    if task.algorithm != describe(algorithm):
        raise InputError(f"The server runs {task.algorithm}, but this node {describe(algorithm)}.")
    if task.layout != fingerprint(layout):
        raise InputError("This node's trainable parameters are not those of the server's model.")
    return task


def _load(model: nn.Module, arrays: ArrayRecord) -> None:
    # Not strict, because a server may leave frozen weights out.
    if unknown := model.load_state_dict(from_record(arrays), strict=False).unexpected_keys:
        raise InputError(f"The server sent {unknown[0]}, which this node's model does not have.")
    # A layer that the user put in eval mode within a training model stays so.
    if not model.training:
        model.train()


def _steps(batches: Iterable[Any], epochs: int | None, steps: int | None) -> Iterator[Any]:
    """The batch for each step."""
    if steps is None:
        passes = 1 if epochs is None else checked("local_epochs", epochs, Count)
        return _passes(batches, range(passes))
    if epochs is not None:
        raise InputError("Give local_epochs or local_steps, not both.")
    return islice(_passes(batches, count()), checked("local_steps", steps, Count))


def _passes(batches: Iterable[Any], numbers: Iterable[int]) -> Iterator[Any]:
    for number in numbers:
        batch = None
        for batch in batches:
            yield batch
        if batch is None:
            raise InputError(
                f"Pass {number + 1} over batches gave none. Give a DataLoader or a list, which "
                "can be read again."
            )
