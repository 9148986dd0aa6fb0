"""A client's side of a round, for any algorithm."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from torch import Tensor, nn

from fewsync.adapters.batch import Batch, as_batch
from fewsync.adapters.objective import Loss, Objective, start_training, warn_of_dropout_left_off
from fewsync.algorithms.interface import Algorithm, Round, has_client_models
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.core.seeding import GeneratorStates
from fewsync.core.settings import Count, Range, checked
from fewsync.core.state import State
from fewsync.flower.memory import NodeMemory, has_memory, is_lost, load_memory, save_memory
from fewsync.flower.protocol import (
    BROADCAST,
    CLIENT,
    INSTRUCTIONS,
    LOST,
    UPDATE,
    Instructions,
    check_same_trainable,
    describe,
    fingerprint,
    logger,
    needs_indices,
)
from fewsync.flower.records import from_record, to_record
from fewsync.rounds.aggregate import without_buffers
from fewsync.rounds.client import Client
from fewsync.rounds.facts import evaluated, facts_for, with_facts
from fewsync.rounds.gradient import ModuleForward, ModuleGradient
from fewsync.rounds.personal import (
    as_given,
    estimate_statistics,
    keeps_statistics,
    personalise,
    starting_weights,
)
from fewsync.rounds.server import Broadcast
from fewsync.rounds.weights import FlatWeights

_STATISTICS_BATCHES = 32
"""A node keeps this many of the round's last batches, to estimate its own BatchNorm statistics."""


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
    """Runs this node's part of a round, and returns the reply for a ClientApp's train function.

    This function works for every algorithm. It takes one step on each batch, on the model's device.
    The reply holds the algorithm's upload, uncompressed, and not a state dict. Flower mods that
    expect a state dict, such as `LocalDpMod`, therefore need a stock Flower client instead.

    A forward pass may assign to ``weight.data``, or create or resize a buffer. All nodes must end
    with the same buffers in the same shapes, so register a cache with ``persistent=False``.

    Args:
        message: This is the training message from a `fewsync.flower.Strategy`.
        context: The node's `context.state` keeps what the algorithm remembers between rounds. It
            holds the memory from both before and after the round, so that the node can go back if
            its update was late or left out. A "partition-id" in `context.node_config` is the node's
            `Worker.client`.
        algorithm: This must equal the server's algorithm, including its settings.
        model: This module is loaded with the server's weights, and ends as the node's local model.
            It computes in its own dtype, whereas `simulate` trains a half-precision model in
            float32.
        batches: This iterable, such as a `DataLoader`, yields one epoch of ``(inputs, targets)``
            pairs or of dicts. They go into the model as in `simulate`. If the algorithm asks for
            `Worker.full_loss`, one more pass computes it, and counts each batch by its rows.
        examples: The node reports this as its number of examples.
        local_epochs: The node makes this many passes over `batches`. The default is 1.
        local_steps: The node takes this many steps in all. Give this or `local_epochs`, but not
            both.
        loss: This function returns the mean loss over a batch, and is called as
            ``loss(output, target)`` or ``loss(output, target, model)``. The default is
            cross-entropy, or a Hugging Face model's own loss.

    Returns:
        The reply. Its metrics are the number of examples and "train_loss".

    Raises:
        InputError: If the server runs another algorithm, or trains other parameters, or if a
            parameter is frozen or unfrozen in the course of the round.

    Examples:
        >>> import torch, fewsync.flower
        >>> from flwr.clientapp import ClientApp
        >>> app = ClientApp()
        >>> @app.train()
        ... def train(message, context):
        ...     model, algorithm = torch.nn.Linear(4, 3), fewsync.LocalAdam()
        ...     batches = [(torch.randn(8, 4), torch.randint(3, (8,)))]
        ...     return fewsync.flower.train(message, context, algorithm, model, batches, examples=8)

        `Strategy` has an example that runs a whole round.
    """
    examples = checked("examples", examples, Annotated[int, Range(0)])
    steps = _batches_of_round(batches, local_epochs, local_steps)
    instructions = _instructions_in(message, algorithm, model)
    metrics = MetricRecord({instructions.examples_key: examples})
    content, index = RecordDict({"metrics": metrics}), instructions.client
    if needs_indices(algorithm) and (own := context.node_config.get("partition-id")) is not None:
        index = checked("partition-id", own, Annotated[int, Range(0)])
        content[CLIENT] = ConfigRecord({"index": index})
    if instructions.count_only or not examples:
        return Message(content, reply_to=message)

    records = message.content.array_records
    arrays = records[instructions.arrays_key]
    _load_weights(model, arrays, instructions.new_buffers)
    start_training(model)
    warn_of_dropout_left_off(model)
    weights = FlatWeights(trainable_parameters(model), share=False)
    x = weights.y.clone()
    buffers = {n: b.detach().clone() for n, b in shared_buffers(model).items() if n in arrays}
    received = {name: v.to(x) for name, v in from_record(records.get(BROADCAST) or {}).items()}
    algorithm, layout, personal, _ = personalise(algorithm, model, instructions.personal)
    round = Round(instructions.number, instructions.lr, algorithm.weight_decay, layout=layout)
    memory, _ = _restore_memory(context, instructions, algorithm, model, x)
    has_lost = bool(memory or _own_buffers(model, personal)) and is_lost(context, instructions)
    if has_lost:
        logger.warning("fewsync: this node has lost its memory of earlier rounds, and starts anew.")

    def full_loss() -> float:
        weights.y.copy_(starting_weights(algorithm, x, memory))
        weights.push()
        return evaluated(model, partial(_mean_loss, model, loss, batches, x.device), x.device)

    round = with_facts(round, facts_for(algorithm, x, index, examples, full_loss))
    client = Client.start(algorithm, Broadcast(x, buffers, received), weights.y, memory, round)
    steps = islice(steps, algorithm.step_limit(round))
    has_own = has_client_models(as_given(algorithm)) and any(map(keeps_statistics, model.modules()))
    recent = deque[Batch](maxlen=_STATISTICS_BATCHES if has_own else 0)
    metrics["train_loss"] = _take_steps(client, model, weights, loss, steps, recent)
    weights.push()
    update = without_buffers(client.finish(shared_buffers(model)), personal)
    for name, packing in algorithm.packings().items():
        if (key := f"upload/{name}") in update:
            update[key] = packing.pack(update[key])
    memory, statistics = client.worker.memory, {}
    if recent:
        statistics = _statistics_at(algorithm.client_weights(x, memory), model, loss, recent)
    kept = NodeMemory(memory, _own_buffers(model, personal), statistics, instructions.pool)
    save_memory(context, instructions, kept)
    content[UPDATE] = to_record(update)
    if has_lost:
        content[LOST] = ConfigRecord()
    return Message(content, reply_to=message)


def client_model(
    message: Message, context: Context, algorithm: Algorithm, model: nn.Module
) -> nn.Module:
    """Loads this node's own weights into `model`, for a ClientApp's evaluate function.

    Usually these are the server's weights, together with this node's `personal` tensors. If the
    algorithm trains a separate model on each node, as Ditto does, they are that model's weights,
    with BatchNorm statistics that were estimated for it on this node's data.

    Args:
        message: This is an evaluation message from a `fewsync.flower.Strategy`.
        context: This is the node's context, in which `train` has kept the node's tensors.
        algorithm: This must equal the server's algorithm, including its settings.
        model: The weights are loaded into this module, in place.

    Returns:
        `model`.

    Raises:
        InputError: If this node has no trained `personal` tensors, as after a restart. Flower then
            reports the error, and the server leaves this node out of the scores.

    Examples:
        >>> import torch, fewsync.flower
        >>> from flwr.app import Message, MetricRecord, RecordDict
        >>> from flwr.clientapp import ClientApp
        >>> app = ClientApp()
        >>> @app.evaluate()
        ... def evaluate(message, context):
        ...     model = torch.nn.Linear(4, 1)
        ...     fewsync.flower.client_model(message, context, fewsync.Ditto(), model)
        ...     loss = model(torch.randn(8, 4)).square().mean().item()
        ...     metrics = MetricRecord({"loss": loss, "num-examples": 8})
        ...     return Message(RecordDict({"metrics": metrics}), reply_to=message)
    """
    if INSTRUCTIONS not in message.content:  # Every node uses the server's model.
        _load_weights(model, next(iter(message.content.array_records.values())), [])
        return model
    instructions = _instructions_in(message, algorithm, model)
    _load_weights(
        model, message.content.array_records[instructions.arrays_key], instructions.new_buffers
    )
    algorithm = personalise(algorithm, model, instructions.personal).algorithm
    layout, parameters = parameter_layout(model), list(trainable_parameters(model).values())
    x = layout.flatten(parameters)
    if instructions.personal and not has_memory(context, instructions):
        raise InputError("This node's personal tensors are not trained yet, so it has no model.")
    memory, statistics = _restore_memory(context, instructions, algorithm, model, x)
    layout.write(algorithm.client_weights(x, memory), parameters)
    set_buffers(model, statistics)
    return model


def _statistics_at(
    weights: Tensor, model: nn.Module, loss: Loss, batches: Iterable[Batch]
) -> State:
    """Returns BatchNorm's statistics for other `weights`, and leaves `model` as it was."""
    before = {name: value.clone() for name, value in shared_buffers(model).items()}
    layout, parameters = parameter_layout(model), list(trainable_parameters(model).values())
    local, objective = layout.flatten(parameters), Objective(loss)
    layout.write(weights, parameters)
    passes = ((b.rows, partial(objective, model, loss, b.to(weights.device))) for b in batches)
    statistics = estimate_statistics(model, passes)
    layout.write(local, parameters)
    set_buffers(model, before)
    return statistics


def _mean_loss(model: nn.Module, loss: Loss, batches: Iterable[Any], device: torch.device) -> float:
    """Returns the model's mean loss over one pass through `batches`."""
    if isinstance(batches, Iterator):
        raise InputError(
            "The algorithm asks for worker.full_loss, which takes a pass over batches. Give a "
            "DataLoader or a list, which can be read again."
        )
    objective, losses, sizes = Objective(loss), [], []
    for data in batches:
        batch = as_batch(data, "this node's data", model).to(device)
        losses.append(objective(model, loss, batch.map(torch.clone))[1])
        sizes.append(batch.rows)
    return _mean_by_rows(losses, sizes)


def _mean_by_rows(losses: list[Tensor], sizes: list[int]) -> float:
    values, counts = torch.tensor(losses, dtype=torch.float64), torch.tensor(sizes)
    # A batch whose labels are all ignored has a NaN loss, and a gradient of zero.
    return float((values * counts).nansum() / counts[~values.isnan()].sum())


def _own_buffers(model: nn.Module, personal: frozenset[str]) -> State:
    return {n: b for n, b in shared_buffers(model).items() if n in personal}


def _restore_memory(
    context: Context,
    instructions: Instructions,
    algorithm: Algorithm,
    model: nn.Module,
    x: Tensor,
) -> tuple[State, State]:
    """Returns the node's memory and BatchNorm statistics, and loads its personal buffers."""
    if (found := load_memory(context, instructions, x.device)) is None:
        return algorithm.init_memory(x), {}
    kept, buffers, statistics, pool = found
    set_buffers(model, buffers)
    # Restart the memory from the node's own weights, so that personal ones survive.
    if pool != instructions.pool:
        kept = algorithm.init_memory(algorithm.client_weights(x, kept))
    return kept, statistics


def _instructions_in(message: Message, algorithm: Algorithm, model: nn.Module) -> Instructions:
    instructions = Instructions.read(message.content)
    if instructions.algorithm != describe(algorithm):
        raise InputError(
            f"The server runs {instructions.algorithm}, but this node {describe(algorithm)}."
        )
    if instructions.layout != fingerprint(parameter_layout(model)):
        raise InputError(
            "This node's trainable parameters are not those of the server's model. Build both "
            "alike, with the same layers frozen."
        )
    return instructions


def _load_weights(model: nn.Module, arrays: ArrayRecord, new_buffers: list[str]) -> None:
    state, device = from_record(arrays), next(model.parameters()).device
    # `load_state_dict` neither makes nor resizes a buffer.
    names = [name for name in (*shared_buffers(model), *new_buffers) if name in state]
    set_buffers(model, {name: state[name].to(device) for name in names})
    # Not strict, because a server may leave frozen weights out.
    if unknown := model.load_state_dict(state, strict=False).unexpected_keys:
        raise InputError(f"The server sent {unknown[0]}, which this node's model does not have.")


def _take_steps(
    client: Client,
    model: nn.Module,
    weights: FlatWeights,
    loss: Loss,
    steps: Iterable[Any],
    seen: deque[Batch],
) -> float:
    """Trains on the batches in `steps`, appends each to `seen`, and returns the mean loss."""
    objective, device = Objective(loss), weights.y.device

    def output(batch: Batch, generators: GeneratorStates) -> Any:
        generators.restore()
        return objective(model, loss, batch)[0]

    def backward(batch: Batch, generators: GeneratorStates) -> Tensor:
        generators.restore()
        value = objective(model, loss, batch)[1]
        if value.requires_grad:  # A branch may bypass every trainable parameter.
            value.backward()
        return value

    losses, sizes = [], []
    parameters, trained = list(model.named_parameters()), set(weights.layout.names)
    for data in steps:
        seen.append(batch := as_batch(data, "this node's data", model))
        batch = batch.to(device)
        step = batch, GeneratorStates(device)
        forward = ModuleForward(model, weights, batch.pair(), partial(output, *step))
        gradient = ModuleGradient(model, weights, partial(backward, *step), forward=forward)
        client.step(gradient)
        check_same_trainable(parameters, trained)
        weights.add_up_aliased_steps()
        if gradient.first_loss is not None:
            losses.append(gradient.first_loss)
            sizes.append(batch.rows)
    return _mean_by_rows(losses, sizes)


def _batches_of_round(
    batches: Iterable[Any], epochs: int | None, steps: int | None
) -> Iterator[Any]:
    """Returns an iterator over the batches of the round's steps."""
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
