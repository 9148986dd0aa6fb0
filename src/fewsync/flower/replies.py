"""Reading the nodes' replies, from `train` or from a stock client, which returns a state dict."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from flwr.app import ArrayRecord, Message

from fewsync.algorithms.interface import Round
from fewsync.core.errors import InputError
from fewsync.core.state import State, prefixed, under
from fewsync.flower.global_model import GlobalModel
from fewsync.flower.protocol import UPDATE, describe, logger
from fewsync.flower.records import RecordError, check_names, check_shapes, from_record
from fewsync.rounds.aggregate import Update, is_finite, without_buffers
from fewsync.rounds.client import Client, blank_update
from fewsync.rounds.server import Server


def sender(reply: Message) -> int:
    return reply.metadata.src_node_id


@contextmanager
def skipped_if_faulty(reply: Message, round_number: int) -> Iterator[None]:
    """Turn a fault in `reply` into a line of the log."""
    try:
        yield
    except RecordError as fault:
        logger.warning(
            "fewsync: round %d: left out node %d: %s.", round_number, sender(reply), fault
        )


def examples_in(reply: Message, key: str) -> float:
    """How many examples the node says that it has."""
    if reply.has_error():
        raise RecordError(f"it failed: {reply.error.reason}")
    records = list(reply.content.metric_records.values())
    if len(records) != 1 or key not in records[0]:
        raise RecordError(f"it must send one MetricRecord, with {key!r}")
    examples = records[0][key]
    if isinstance(examples, list) or not 0 <= examples < math.inf:
        raise RecordError(f"its {key!r} is {examples}")
    return examples


def require_examples(examples: float) -> float:
    if not examples:
        raise RecordError("it has no examples")
    return examples


def suits_stock_clients(server: Server, round: Round) -> bool:
    """Whether the state dict after plain SGD steps is all that the algorithm needs of a client."""
    algorithm = server.algorithm
    return (
        algorithm.only_descends
        and not algorithm.weight_decay
        and algorithm.step_limit(round) is None
        and not algorithm.init_memory(server.x)
    )


class UpdateReader:
    """Decodes and checks one round's replies, one at a time."""

    def __init__(self, model: GlobalModel, round: Round, replies: Iterable[Message]) -> None:
        self._model, self._round, self._algorithm = model, round, model.server.algorithm
        self._broadcast = model.broadcast(round)
        contents = [reply.content for reply in replies if not reply.has_error()]
        self._records = [record for c in contents for record in c.array_records.values()]

    def update_in(self, reply: Message) -> Update:
        """The node's update. Raises a `RecordError` if it has none that can be used."""
        records = reply.content.array_records
        if UPDATE in records:
            update = self._from_train(records[UPDATE])
        elif len(records) == 1:
            update = self._from_stock(next(iter(records.values())), sender(reply))
        else:
            raise RecordError(f"it must send one ArrayRecord, not {len(records)}")
        if not is_finite(update.values()):
            raise RecordError("its update is NaN or infinite")
        return update

    def _from_train(self, record: ArrayRecord) -> Update:
        update, blank = from_record(record), self.blank
        # A forward pass may resize a buffer, or make one on every node.
        buffers = {
            key: value
            for key, value in prefixed("buffer", under("buffer", update)).items()
            if key in blank or self._is_new_buffer(key)
        }
        check_names(update, blank | buffers)
        for name, packing in self._algorithm.packings().items():
            if (key := f"upload/{name}") in update:
                packed, nbytes = update[key], packing.nbytes(blank[key])
                if (packed.dtype, packed.shape) != (torch.uint8, (nbytes,)):
                    raise RecordError(f"{key} is not packed in {nbytes} bytes")
                update[key] = packing.add(packed[None], torch.zeros_like(blank[key]))
        check_shapes(update, blank | buffers)
        return {name: value.to(blank.get(name, value).dtype) for name, value in update.items()}

    def _is_new_buffer(self, key: str) -> bool:
        is_new = key.removeprefix("buffer/") not in self._model.arrays
        return is_new and all(key in record for record in self._records)

    def _from_stock(self, record: ArrayRecord, node: int) -> Update:
        """The update of a client whose steps ended at the state dict in `record`."""
        if self._model.personal:
            raise InputError(
                f"Node {node} replied with a whole state dict, as a stock Flower client does, so "
                "it keeps nothing personal. Have the ClientApp return fewsync.flower.train(...)."
            )
        if not suits_stock_clients(self._model.server, self._round):
            raise InputError(
                f"Node {node} replied with a state dict, as a stock Flower client does, but "
                f"{describe(self._algorithm)} needs more of a client than plain SGD. Have the "
                "ClientApp return fewsync.flower.train(...)."
            )
        y, buffers = self._model.map.read(record)
        check_shapes(buffers, buffers | self._buffers_of_fixed_shape)
        client = Client.start(
            self._algorithm, self._broadcast, torch.empty_like(y), {}, self._round
        )
        client.worker.y.copy_(y)
        return client.finish(buffers)

    @cached_property
    def _buffers_of_fixed_shape(self) -> State:
        """If some node sends a buffer in its old shape, another shape is a fault, not a resize."""
        return {
            name: buffer
            for name, buffer in self._broadcast.buffers.items()
            if any(name in r and tuple(r[name].shape) == buffer.shape for r in self._records)
        }

    @cached_property
    def blank(self) -> Update:
        """Zeros in the names, shapes and dtypes that an update should have."""
        update = blank_update(self._algorithm, self._broadcast, self._round)
        return without_buffers(update, self._model.personal)
